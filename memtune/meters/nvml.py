"""The one gateway to NVML. Whatever the driver cannot tell is `None` or empty, never an error."""

import contextlib
import os
from collections.abc import Collection
from dataclasses import dataclass

import pynvml

# The binding raises the second on old drivers, and it does not derive from the first.
_ERRORS = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError)

_started_in_pid: int | None = None


@dataclass(frozen=True)
class Card:
    """An NVIDIA GPU, or one MIG instance of it.

    Attributes:
        is_integrated: Whether its memory is the host's, as on a Jetson or a GB10.
    """

    uuid: str
    name: str
    total_bytes: int | None
    is_integrated: bool = False


def _start() -> None:
    global _started_in_pid
    if _started_in_pid != os.getpid():  # NVML does not survive a fork.
        pynvml.nvmlInit()
        _started_in_pid = os.getpid()


def list_cards() -> list[Card]:
    """Returns the machine's cards in NVML's order, which is by PCI address."""
    try:
        _start()
        count = pynvml.nvmlDeviceGetCount()
    except _ERRORS:
        return []
    cards = []
    for index in range(count):
        with contextlib.suppress(*_ERRORS):  # A scheduler may forbid some of the cards.
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            uuid = pynvml.nvmlDeviceGetUUID(handle)
            memory = _memory(uuid)
            total = memory[0] if memory else None
            cards.append(Card(uuid, pynvml.nvmlDeviceGetName(handle), total))
    return cards


def driver_version() -> str | None:
    """Returns the version of NVIDIA's driver."""
    try:
        _start()
        return str(pynvml.nvmlSystemGetDriverVersion())
    except _ERRORS:
        return None


def free_bytes(card: Card) -> int | None:
    """Returns the memory on a card that no process holds."""
    memory = _memory(card.uuid)
    return memory[1] if memory else None


def _memory(uuid: str) -> tuple[int, int] | None:
    try:
        _start()
        info = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid))
    except _ERRORS:
        return None
    return (info.total, info.free) if info.total else None


def holders(card: Card) -> dict[int, int]:
    """Returns the bytes that each process holds on a card, where the driver knows.

    Inside a container the driver may use the host's process ids, or report zero.
    """
    try:
        _start()
        handle = pynvml.nvmlDeviceGetHandleByUUID(card.uuid)
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    except _ERRORS:
        return {}
    return {process.pid: process.usedGpuMemory for process in processes if process.usedGpuMemory}


def held_bytes(card: Card, pids: Collection[int]) -> int | None:
    """Returns what some processes hold on a card together, their CUDA contexts included."""
    return sum(held for pid, held in holders(card).items() if pid in pids) or None

"""Makes all calls to NVML, NVIDIA's management library.

If the driver cannot answer, the result is `None` or empty, and no error is raised.
"""

import contextlib
import os
from collections.abc import Collection

import pynvml

from memtune.meters.gpu import Gpu

# pynvml raises the second error on old drivers, and it does not derive from the first.
_ERRORS = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError)

_started_in_pid: int | None = None


def _start() -> None:
    global _started_in_pid
    if _started_in_pid != os.getpid():  # NVML does not survive a fork.
        pynvml.nvmlInit()
        _started_in_pid = os.getpid()


def list_gpus() -> list[Gpu]:
    """Returns the machine's GPUs in NVML's order, which is by PCI address."""
    try:
        _start()
        count = pynvml.nvmlDeviceGetCount()
    except _ERRORS:
        return []
    gpus = []
    for index in range(count):
        with contextlib.suppress(*_ERRORS):  # A scheduler may forbid some of the GPUs.
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            uuid = pynvml.nvmlDeviceGetUUID(handle)
            memory = _memory(uuid)
            total = memory[0] if memory else None
            gpus.append(Gpu(uuid, pynvml.nvmlDeviceGetName(handle), total))
    return gpus


def driver_version() -> str | None:
    """Returns the version of NVIDIA's driver."""
    try:
        _start()
        return str(pynvml.nvmlSystemGetDriverVersion())
    except _ERRORS:
        return None


def free_bytes(gpu: Gpu) -> int | None:
    """Returns the memory on a GPU that no process holds."""
    memory = _memory(gpu.uuid)
    return memory[1] if memory else None


def _memory(uuid: str) -> tuple[int, int] | None:
    try:
        _start()
        info = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid))
    except _ERRORS:
        return None
    return (info.total, info.free) if info.total else None


def holders(gpu: Gpu) -> dict[int, int]:
    """Returns the bytes that each process holds on a GPU, where the driver knows.

    Inside a container the driver may use the host's process ids, or report zero.
    """
    try:
        _start()
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    except _ERRORS:
        return {}
    return {process.pid: process.usedGpuMemory for process in processes if process.usedGpuMemory}


def held_bytes(gpu: Gpu, pids: Collection[int]) -> int | None:
    """Returns what some processes hold on a GPU together, their CUDA contexts included."""
    return sum(held for pid, held in holders(gpu).items() if pid in pids) or None

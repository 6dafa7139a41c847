"""Finds the GPUs that ``CUDA_VISIBLE_DEVICES`` leaves visible, without starting CUDA here."""

import ctypes
import json
import os
import subprocess
import sys
from collections.abc import Sequence

from memtune.meters import cuda_probe, nvml
from memtune.meters.gpu import Gpu

_PROBE_SECONDS = 60


def visible_gpus() -> list[Gpu]:
    """Returns the visible GPUs, in the order in which a backend numbers them.

    CUDA's numbering need not be NVML's, so the CUDA driver is asked first. If it does not answer,
    NVML's GPUs count as visible, so that the user gets an error if the backend cannot use them.
    """
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is not None and setting.strip() in ("", "-1"):
        return []
    return _ask_cuda() or _keep_visible(setting, nvml.list_gpus())


def smallest_size(count: int) -> int | None:
    """Returns the size of the smallest of the first `count` visible GPUs, if each one's is known.

    CUDA may show a process only one MIG instance, so each named instance is queried separately.
    """
    setting = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if "MIG-" in setting:
        found = []
        try:
            for entry in setting.split(",")[:count]:
                os.environ["CUDA_VISIBLE_DEVICES"] = entry
                found += visible_gpus()
        finally:
            os.environ["CUDA_VISIBLE_DEVICES"] = setting
    else:
        found = visible_gpus()[:count]
    sizes = [gpu.total_bytes for gpu in found if gpu.total_bytes]
    return min(sizes) if 0 < count == len(sizes) else None


def has_started_cuda() -> bool:
    """Tells whether any library has started the CUDA driver in this process. Does not start it."""
    try:
        driver = ctypes.CDLL(cuda_probe.LIBRARY, os.RTLD_NOLOAD)
    except (OSError, AttributeError):
        return False
    # The call returns the error "not initialized" until the driver has been started.
    return not driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))


def _ask_cuda() -> list[Gpu]:
    command = [sys.executable, "-I", "-S", cuda_probe.__file__]
    try:
        answer = subprocess.run(command, capture_output=True, check=True, timeout=_PROBE_SECONDS)
        return [Gpu(*fields) for fields in json.loads(answer.stdout)]
    except (OSError, ValueError, subprocess.SubprocessError):
        return []


def _keep_visible(setting: str | None, gpus: list[Gpu]) -> list[Gpu]:
    if setting is None:
        return gpus
    visible: list[Gpu] = []
    for entry in map(str.strip, setting.split(",")):
        gpu = find_gpu(int(entry) if entry.isdecimal() else entry, gpus)
        if gpu is None or gpu in visible:  # As in CUDA, a bad entry ends the list.
            break
        visible.append(gpu)
    return visible


def find_gpu(name: int | str, gpus: Sequence[Gpu]) -> Gpu | None:
    """Returns the GPU with an index, or the only one whose UUID starts with some text."""
    if isinstance(name, int):
        return gpus[name] if name < len(gpus) else None
    matches = [gpu for gpu in gpus if name and gpu.uuid.startswith(name)]
    return matches[0] if len(matches) == 1 else None

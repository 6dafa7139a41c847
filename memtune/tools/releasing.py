"""Giving memory back without ending the process."""

import os
import sys
from dataclasses import dataclass

from memtune import backends
from memtune.backends import cleanup
from memtune.backends.base import Backend
from memtune.core.units import to_mib
from memtune.meters import host, nvml
from memtune.process.launcher import shared_launcher

# An interactive session keeps its last exception here, and through it every frame's model.
_LAST_ERROR = ("last_exc", "last_type", "last_value", "last_traceback")


@dataclass(frozen=True, repr=False)
class Released:
    """What `release` achieved, in MiB. Figures of a GPU are `None` without one.

    Attributes:
        ram_mb: Host memory that went back to the system.
        gpu_mb: What tensors gave back to the backend's allocator, for this process's next model.
        held_ram_mb: The host memory that the process still has, its libraries' included.
        used_gpu_mb: What tensors that something still refers to have on the GPUs.
        held_gpu_mb: What the process still has of the GPUs, as `nvidia-smi` shows it.
    """

    ram_mb: float
    gpu_mb: float | None
    held_ram_mb: float
    used_gpu_mb: float | None
    held_gpu_mb: float | None

    def __repr__(self) -> str:
        lines = [f"Host: {self.ram_mb:.0f} MiB came back, and {self.held_ram_mb:.0f} MiB are held."]
        if self.gpu_mb is not None and self.used_gpu_mb is not None:
            lines.append(
                f"GPU: {self.gpu_mb:.0f} MiB are free again for this process, and "
                f"{self.used_gpu_mb:.0f} MiB are in tensors that something still refers to."
            )
            if self.held_gpu_mb is not None:
                lines[-1] += f" It holds {self.held_gpu_mb:.0f} MiB of the GPU."
        lines.append(
            "Delete your references to models and data first. What the backend's allocators and "
            "libraries keep returns only on exit, which memtune.run_isolated gives any function."
        )
        return "\n".join(lines)


def release() -> Released:
    """Frees all that can be freed in this process, and keeps Keras's dtype policy and settings.

    Example:
        ```python
        del model
        print(memtune.release())
        ```
    """
    backend = backends.current()
    ram_before, gpu_before = _in_use(backend)
    for name in _LAST_ERROR:
        vars(sys).pop(name, None)
    shared_launcher().stop_lingering()
    cleanup.clean(backend)
    ram, gpu = _in_use(backend)
    held = sum(nvml.held_bytes(one, [os.getpid()]) or 0 for one in nvml.list_gpus())
    return Released(
        ram_mb=to_mib(max(0, ram_before - ram)),
        gpu_mb=None if gpu is None else to_mib(max(0, (gpu_before or 0) - gpu)),
        held_ram_mb=to_mib(ram),
        used_gpu_mb=to_mib(gpu),
        held_gpu_mb=to_mib(held or None),
    )


def _in_use(backend: Backend) -> tuple[int, int | None]:
    reading, uses = host.read_process(os.getpid()), backend.gpu_use()
    assert reading is not None
    return reading.anonymous, sum(use.current for use in uses) if uses else None

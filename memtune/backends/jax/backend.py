"""Starting JAX under a limit, and reading its allocator."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax

from memtune.backends.base import Backend, Tracer
from memtune.backends.jax.autotuning import peaks_between_compilations
from memtune.budget.limits import Budget
from memtune.compat.jax import runtime
from memtune.core.importing import Around
from memtune.core.spelling import spelled
from memtune.errors import DeviceError
from memtune.meters.nesting import GpuPeaks, GpuUse

_FRACTION, _OLD_FRACTION = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
# These say where the caller computes. A trial is told that by its limits.
_OF_THE_CALLER = ("jax_cuda_visible_devices", "jax_default_device", "jax_platform_name")


class Jax(Backend):
    """See `Backend`."""

    name = "jax"
    title = "JAX"
    cuda_advice = 'pip install "jax[cuda13]", or "jax[cuda12]" for an older driver'
    can_reset_peaks = False
    rounds_peaks_up = True

    def has_started(self) -> bool:
        return runtime.has_started()

    def around_start(self, around: Around) -> None:
        runtime.around_start(around)

    def visible_gpus(self) -> list[int] | None:
        platforms = jax.config.values["jax_platforms"] or jax.config.values.get("jax_platform_name")
        if platforms and not {"cuda", "gpu"} & set(platforms.split(",")):
            return []
        chosen = jax.config.values.get("jax_cuda_visible_devices", "all")
        return None if chosen == "all" else [int(one) for one in chosen.split(",") if one]

    def settings(self, threads: int | None) -> dict[str, Any]:
        options = {
            name: value
            for name, value in jax.config.values.items()
            if isinstance(value, bool | int | float | str | None) and name not in _OF_THE_CALLER
        }
        return {"options": options, "threads": threads}

    def _take_over(self, settings: dict[str, Any], seed: int) -> None:
        present = jax.config.values
        for name, value in settings["options"].items():
            if present.get(name, value) != value:
                jax.config.update(name, value)
        if settings["threads"]:
            os.environ.setdefault("PJRT_NPROC", str(settings["threads"]))

    def limit(self, budget: Budget) -> None:
        if not budget.gpus:
            if budget.hides_gpus:
                jax.config.update("jax_platforms", "cpu")
            return
        if self.visible_gpus() == []:  # That was the choice of a caller on another machine.
            jax.config.update("jax_platforms", None)
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, budget.gpu_indices)))
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true" if budget.reserve else "false"
        if budget.gpu_limits:
            # The other allocators take a limit as a hint, or ignore it. Two fractions are an error.
            for name in ("XLA_PYTHON_CLIENT_ALLOCATOR", _OLD_FRACTION):
                os.environ.pop(name, None)
            os.environ[_FRACTION] = repr(min(_shares(budget)))  # There is one for all the GPUs.
        elif _OLD_FRACTION not in os.environ:
            # Or it would end at three quarters. The CUDA libraries need a part of what is left.
            os.environ.setdefault(_FRACTION, "0.9" if budget.reserve else "1.0")

    def _run_first_operation(self) -> int:
        [device] = (jax.numpy.zeros(1) + 1).block_until_ready().devices()
        return len(_gpus()) if device.platform == "gpu" else 0

    def _accelerator(self) -> str | None:
        [device] = jax.numpy.zeros(1).devices()
        return None if device.platform == "cpu" else str(device.device_kind)

    def gpu_use(self) -> list[GpuUse]:
        statistics = [gpu.memory_stats() for gpu in _gpus()] if self.has_started() else []
        return [GpuUse(one["bytes_in_use"], one["peak_bytes_in_use"]) for one in statistics if one]

    def gpu_limits(self) -> list[int | None]:
        return [(gpu.memory_stats() or {}).get("bytes_limit") for gpu in _gpus()]

    def reset_gpu_peaks(self) -> None:
        """Does nothing, since JAX has no way to."""

    def peaks_of_run(self, sharing: Any = None) -> AbstractContextManager[GpuPeaks]:
        return peaks_between_compilations(self)

    def drop_caches(self) -> None:
        jax.clear_caches()

    def tracer(self, before_allocating: Callable[[], None], need_values: bool) -> Tracer:
        from memtune.backends.jax.tracer import StepTracer

        return StepTracer(before_allocating, need_values)


def _shares(budget: Budget) -> list[float]:
    """Returns each limit as a share of its GPU."""
    sizes = [gpu.total_bytes for gpu in budget.gpus if gpu.total_bytes]
    if len(sizes) < len(budget.gpus):
        raise DeviceError(
            "JAX takes its limit as a share of the GPU, and the driver does not tell the GPU's "
            f"size. Leave {spelled('max_gpu_mb')} out."
        )
    return [min(1.0, limit / size) for limit, size in zip(budget.gpu_limits, sizes, strict=True)]


def _gpus() -> list[Any]:
    return [device for device in jax.local_devices() if device.platform == "gpu"]

"""Starting PyTorch under a limit, and reading its allocator."""

import operator
import os
from collections.abc import Callable
from typing import Any

import torch

from memtune.backends.base import Backend, Tracer
from memtune.budget.limits import Budget
from memtune.compat.torch import runtime
from memtune.core.importing import Around
from memtune.meters.nesting import GpuUse

_WITH_PRECISION = (
    "backends",
    "backends.cuda.matmul",
    "backends.cudnn",
    "backends.cudnn.conv",
    "backends.cudnn.rnn",
)
_CUDNN_FLAGS = ("enabled", "benchmark", "deterministic")

# PyTorch cannot hide a GPU once the driver has started, so a choice of GPUs is kept here.
_chosen: list[int] | None = None
_threads_at_first = torch.get_num_threads()


class Torch(Backend):
    """See `Backend`."""

    name = "torch"
    title = "PyTorch"
    cuda_advice = "install a build of PyTorch for the CUDA that this driver has"
    has_cuda_on_windows = True
    can_reserve = False

    def has_started(self) -> bool:
        return bool(torch.cuda.is_initialized())

    def around_start(self, around: Around) -> None:
        runtime.around_start(around)

    def visible_gpus(self) -> list[int] | None:
        kind, _, index = os.environ.get("KERAS_TORCH_DEVICE", "cuda").partition(":")
        if _chosen is not None:
            return _chosen
        return [] if kind != "cuda" else [int(index)] if index else None

    def settings(self, threads: int | None) -> dict[str, Any]:
        is_chosen = torch.get_num_threads() != _threads_at_first or "OMP_NUM_THREADS" in os.environ
        return {
            "threads": threads if threads and not is_chosen else torch.get_num_threads(),
            "is_on_cpu": runtime.default_device() == "cpu",
            "dtype": str(torch.get_default_dtype()).removeprefix("torch."),
            "precision": _read_precision(),
            "deterministic": torch.are_deterministic_algorithms_enabled(),
            "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
            "cudnn": {name: getattr(torch.backends.cudnn, name) for name in _CUDNN_FLAGS},
        }

    def _take_over(self, settings: dict[str, Any], seed: int) -> None:
        torch.set_num_threads(settings["threads"])
        if settings["is_on_cpu"]:
            runtime.set_default_device("cpu")
        torch.set_default_dtype(getattr(torch, settings["dtype"]))
        _set_precision(settings["precision"])
        if settings["deterministic"]:
            torch.use_deterministic_algorithms(True, warn_only=settings["warn_only"])
        for name, value in settings["cudnn"].items():
            setattr(torch.backends.cudnn, name, value)
        torch.manual_seed(seed)

    def limit(self, budget: Budget) -> None:
        global _chosen
        if not budget.gpus:
            if budget.hides_gpus and runtime.default_device() != "cpu":
                runtime.set_default_device("cpu")
                _chosen = []
            return
        self.check_usable(torch.cuda.device_count() if torch.cuda.is_available() else 0, budget)
        _chosen = list(budget.gpu_indices)
        runtime.set_default_device("cuda")
        torch.cuda.set_device(budget.gpu_indices[0])
        for index, cap in zip(budget.gpu_indices, budget.gpu_limits, strict=False):
            whole = torch.cuda.get_device_properties(index).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, cap / whole), index)

    def _run_first_operation(self) -> int:
        result = torch.zeros(1, device=runtime.default_device()) + 1
        result.item()
        return len(self._gpus()) if result.is_cuda else 0

    def _accelerator(self) -> str | None:
        device = runtime.default_device()
        return None if device == "cpu" else device

    def _gpus(self) -> list[int]:
        if not self.has_started():
            return []
        return list(range(torch.cuda.device_count())) if _chosen is None else _chosen

    def gpu_use(self) -> list[GpuUse]:
        statistics = (torch.cuda.memory_stats_as_nested_dict(gpu) for gpu in self._gpus())
        allocated = (one["allocated_bytes"]["all"] for one in statistics)
        return [GpuUse(one["current"], one["peak"]) for one in allocated]

    def gpu_limits(self) -> list[int | None]:
        shares = {gpu: torch.cuda.get_per_process_memory_fraction(gpu) for gpu in self._gpus()}
        sizes = (torch.cuda.get_device_properties(gpu).total_memory for gpu in shares)
        pairs = zip(shares.values(), sizes, strict=True)
        return [int(share * size) if share < 1 else None for share, size in pairs]

    def reset_gpu_peaks(self) -> None:
        for gpu in self._gpus():
            torch.cuda.reset_peak_memory_stats(gpu)

    def drop_caches(self) -> None:
        if self.has_started():
            torch.cuda.empty_cache()

    def tracer(self, before_allocating: Callable[[], None], need_values: bool) -> Tracer:
        from memtune.backends.torch.tracer import StepTracer

        return StepTracer(before_allocating, need_values)


def _read_precision() -> tuple[str, bool] | dict[str, str]:
    """Of PyTorch's two ways to choose it, the older cannot be read once the newer is used."""
    try:
        return torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    except RuntimeError:
        return {name: operator.attrgetter(name)(torch).fp32_precision for name in _WITH_PRECISION}


def _set_precision(precision: tuple[str, bool] | dict[str, str]) -> None:
    if isinstance(precision, dict):
        for name, value in precision.items():
            operator.attrgetter(name)(torch).fp32_precision = value
    elif precision != _read_precision():
        torch.set_float32_matmul_precision(precision[0])
        torch.backends.cudnn.allow_tf32 = precision[1]

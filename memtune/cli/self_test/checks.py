"""The checks of `memtune doctor --self-test`, on one backend. Each prints a line of JSON."""

import json
import os
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import psutil

from memtune import backends
from memtune.budget.request import BudgetRequest
from memtune.cli import FLAGS
from memtune.cli.self_test import MARK, Finding, training
from memtune.core import spelling
from memtune.core.result import Reason, TrialResult
from memtune.core.units import MIB
from memtune.meters import nvml
from memtune.process.task import Task
from memtune.tools import fresh_process
from memtune.tools.estimating import estimate

_KNOWN_MIB, _BUDGET_MIB, _TOLERANCE = 400, 300, 0.03
_BATCH = 4096


def _run(function: Callable[[Any], Any], argument: Any, **budget: Any) -> tuple[Any, TrialResult]:
    resolved = BudgetRequest.parse(**budget).resolve(backends.current())
    outcome = fresh_process.run(Task(function, {"size": argument}), resolved)
    if outcome.result.reason and not outcome.result.is_pruned:
        raise outcome.error or RuntimeError(outcome.result.message)
    return outcome.value, outcome.result


def _fill_host(size: int) -> int:
    np.ones(size * MIB, np.uint8)
    return os.getpid()


def _fill_gpu(size: int) -> int:
    tensors = [keras.ops.full((MIB // 2,), float(number)) for number in range(size // 2)]
    for tensor in tensors:
        keras.ops.convert_to_numpy(tensor[0])
    return os.getpid()


def _build() -> keras.Model:
    hidden = [keras.layers.Dense(2048, "relu") for _ in range(3)]
    model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return model


def _train(size: int) -> None:
    model = _build()
    model.fit(np.ones((size, 64), np.float32), np.ones(size), batch_size=_BATCH, verbose=0)
    model.get_weights()


def _reads_right(fill: Callable[[int], int], peak: str) -> Finding:
    small, large = (getattr(_run(fill, size)[1], peak) for size in (10, 10 + _KNOWN_MIB))
    seen = (large - small) / MIB
    return abs(seen / _KNOWN_MIB - 1) <= _TOLERANCE, f"{_KNOWN_MIB} MiB read as {seen:.0f}"


def _limit_holds(fill: Callable[[int], int], **budget: Any) -> Finding:
    under, over = (_run(fill, int(share * _BUDGET_MIB), **budget)[1] for share in (0.8, 1.2))
    seen = f"80% of it: {under.reason or 'ran'}; 120%: {over.reason or 'ran'}"
    return (under.reason, over.reason) == (None, Reason.OVER_BUDGET), seen


def _host_memory_returns() -> Finding:
    pid, _ = _run(_fill_host, _KNOWN_MIB)
    after = (_run(_fill_host, 1)[1].peak_ram_bytes or 0) / MIB
    is_gone = not psutil.pid_exists(pid)
    seen = (
        f"its process {'has ended' if is_gone else 'lives on'}, and the next read {after:.0f} MiB"
    )
    return is_gone and after < _KNOWN_MIB / 10, seen


def _gpu_memory_returns() -> Finding:
    pid, record = _run(_fill_gpu, _KNOWN_MIB)
    if record.gpu_process_bytes is None:
        return None, "the driver does not tell what a process holds"
    deadline = time.monotonic() + 5  # The driver takes a moment to notice an exit.
    while (left := _held_by(pid)) and time.monotonic() < deadline:
        time.sleep(0.1)
    seen = f"{record.gpu_process_bytes / MIB:.0f} MiB with its context, then {left / MIB:.0f}"
    return not left, seen


def _held_by(pid: int) -> int:
    return sum(nvml.held_bytes(gpu, [pid]) or 0 for gpu in nvml.list_gpus())


def _reserving_takes_the_limit() -> Finding:
    if not backends.current().can_reserve:
        return None, "this backend cannot"
    growth, reserve = (
        _run(_fill_gpu, 2, max_gpu_mb=_BUDGET_MIB, allocation=mode)[1].gpu_process_bytes
        for mode in ("growth", "reserve")
    )
    if growth is None or reserve is None:
        return None, "the driver does not tell what a process holds"
    more = (reserve - growth) / MIB
    return abs(more / _BUDGET_MIB - 1) < 0.1, f"{more:.0f} MiB more than growth, of {_BUDGET_MIB}"


def _estimate_is_safe() -> Finding:
    result = estimate(_build, batch_size=_BATCH)
    peak = (_run(_train, 2 * _BATCH)[1].model_peak_bytes or 0) / MIB
    if result.peak_mb is None or result.lower_bound_mb is None:
        return False, f"unknown, because {result.reason}"
    seen = f"at least {result.lower_bound_mb:.0f}, about {result.peak_mb:.0f}, measured {peak:.0f}"
    return result.lower_bound_mb <= peak, f"{seen} MiB"


_ON_HOST: dict[str, Callable[[], Finding]] = {
    "host peaks are right": lambda: _reads_right(_fill_host, "peak_ram_bytes"),
    "the host limit holds": lambda: _limit_holds(_fill_host, max_ram_mb=_BUDGET_MIB),
    "host memory returns": _host_memory_returns,
    "a model stays above its bound": _estimate_is_safe,
}
_ON_GPU: dict[str, Callable[[], Finding]] = {
    "GPU peaks are right": lambda: _reads_right(_fill_gpu, "peak_gpu_bytes"),
    "the GPU limit holds": lambda: _limit_holds(_fill_gpu, max_gpu_mb=_BUDGET_MIB),
    "reserving takes the limit": _reserving_takes_the_limit,
    "GPU memory returns": _gpu_memory_returns,
    "a parallel search keeps to its budget": training.search_keeps_to_its_budget,
    "the compiler's plan is what a run takes": training.plan_matches_the_peak,
    "autotuning prunes nothing that fits": training.scratch_prunes_nothing,
    "a model that is too large trains": training.too_large_a_model_trains,
    "stages are recomputed": training.stages_are_recomputed,
    "the optimizer is offloaded": training.the_optimizer_is_offloaded,
    "logits run in chunks": training.logits_run_in_chunks,
}


def main() -> None:
    """Makes every check that this machine allows."""
    has_gpu = bool(BudgetRequest().resolve(backends.current()).gpus)
    for name, check in (_ON_HOST | _ON_GPU).items():
        try:
            with spelling.using(FLAGS):
                passed, seen = check() if has_gpu or name in _ON_HOST else (None, "no GPU")
        except Exception as error:
            passed, seen = False, f"{type(error).__name__}: {error}"
        print(MARK + json.dumps({"check": name, "passed": passed, "seen": seen}), flush=True)

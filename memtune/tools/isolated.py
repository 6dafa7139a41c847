"""Any function in a fresh process, under a budget."""

import dataclasses
import math
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from memtune import backends
from memtune.budget import preflight
from memtune.budget.request import BudgetRequest
from memtune.core.arguments import parse_choice, parse_seconds
from memtune.core.clock import TimeLimit
from memtune.core.result import Reason
from memtune.core.units import MIB, Size, format_size, to_mib
from memtune.errors import ArgumentError, BudgetError, MemtuneError, TimeLimitError, TransferError
from memtune.executors.diagnosis import Outcome
from memtune.process import plain
from memtune.process.task import Task
from memtune.tools import fresh_process, size_search
from memtune.tools.progress import OutOfTime, Progress

T = TypeVar("T")

# Budgets are searched by how many times they go into this, since more must mean harder.
_WHOLE_MIB = 2**30


@dataclass(frozen=True)
class Result(Generic[T]):
    """What a function returned, with its peaks in MiB and its time. Unknown figures are `None`."""

    value: T
    peak_gpu_mb: float | None
    peak_ram_mb: float | None
    seconds: float | None


def run_isolated(
    fn: Callable[..., T],
    /,
    *args: Any,
    max_gpu_mb: float | str | None = None,
    max_ram_mb: float | str | None = None,
    gpus: Sequence[int | str] | None = None,
    timeout: float | str | None = None,
) -> Result[T]:
    """Runs `fn(*args)` in a fresh process, whose memory all comes back when it returns.

    Example:
        ```python
        result = memtune.run_isolated(train, x, y, max_gpu_mb="4GB")
        result.value, result.peak_gpu_mb
        ```

    Args:
        fn: It may return whatever pickles, but for the backend's objects. Tensors become arrays.
        max_gpu_mb, max_ram_mb, gpus: As for `Tuner`.
        timeout: Seconds, or text such as "90m", after which it is stopped.

    Raises:
        BudgetError: If it needs more than the budget, or than the GPU or machine has.
        TimeoutError: If it is too slow. That is a `MemtuneError` too, as a crash is.
        Exception: Whatever `fn` raises.
    """
    time = TimeLimit(parse_seconds("timeout", timeout))
    request = BudgetRequest.parse(max_gpu_mb=max_gpu_mb, max_ram_mb=max_ram_mb, gpus=gpus)
    task, budget = _task(fn, args, returns=True), request.resolve(backends.current())
    preflight.check_gpus(budget)
    preflight.say_if_ram_is_limited(request, budget)
    outcome = fresh_process.run(task, budget, time)
    _raise_unless_completed(outcome)
    record = outcome.result
    peaks = to_mib(record.peak_gpu_bytes), to_mib(record.peak_ram_bytes)
    return Result(pickle.loads(outcome.value), *peaks, record.seconds)


def min_budget(
    fn: Callable[..., object],
    /,
    *args: Any,
    memory: Literal["gpu", "ram"] = "gpu",
    gpus: Sequence[int | str] | None = None,
    timeout: float | str | None = None,
    search_timeout: float | str | None = None,
    verbose: int | Literal["auto"] = "auto",
) -> int:
    """Finds, to within 4%, the smallest budget in MiB under which `fn(*args)` still works.

    It runs the function several times, each in a fresh process, so keep that short: a few steps
    need as much as many. On a GPU the answer can be below the peak, since a limit makes
    convolutions choose leaner algorithms.

    Example:
        ```python
        budget = memtune.min_budget(train, x, y)
        ```

    Args:
        memory: "gpu" for `max_gpu_mb`, which without a GPU is host memory; "ram" for `max_ram_mb`.
        gpus: As for `Tuner`.
        timeout: Seconds for each run, or text such as "5m".
        search_timeout: The same for all runs together. It then stops, warns, and returns the
            smallest budget that has worked so far.
        verbose: 0 to print no progress.

    Raises:
        BudgetError: If it does not work even with all that is free.
        TimeoutError: If no budget has worked by `search_timeout`. It is a `MemtuneError` too.
        Exception: As for `run_isolated`.
    """
    progress = Progress("min_budget", verbose, search_timeout)
    is_gpu = parse_choice("memory", memory, ("gpu", "ram")) == "gpu"
    request, seconds = BudgetRequest.parse(gpus=gpus), parse_seconds("timeout", timeout)
    task = _task(fn, args, returns=False)
    worked: list[int] = []

    def run_under(size: Size | None) -> Outcome:
        limit: dict[str, Any] = {"max_gpu" if is_gpu else "max_ram": size}
        budget = dataclasses.replace(request, **limit).resolve(backends.current())
        preflight.check_gpus(budget)
        return progress.probe(task, budget, seconds)

    def works(times: int) -> float | None:
        if times > _WHOLE_MIB:
            return None
        mib = _WHOLE_MIB // times
        progress.say(f"Running it under {mib} MiB.")
        outcome = run_under(Size(mib))
        if outcome.result.is_pruned:
            progress.say(f"{mib} MiB is too little.")
            return None
        _raise_unless_completed(outcome)
        progress.say(f"{mib} MiB is enough.")
        worked.append(mib)
        return 1.0

    try:
        progress.say("Running the function without a budget.")
        unlimited = run_under(None)
    except OutOfTime:
        shorter = ", or make the function shorter: a few steps need as much memory as many"
        raise progress.no_answer("the function had finished once", shorter) from None
    _raise_unless_completed(unlimited)
    record = unlimited.result
    peak = (record.model_peak_bytes if is_gpu else record.peak_ram_bytes) or 0
    progress.say(f"Its peak was {format_size(peak)}.")
    guess = int((1 + size_search.PRECISION / 2) * peak / MIB) + 1
    try:
        least = _WHOLE_MIB // max(1, size_search.find_largest(works, _WHOLE_MIB // guess, slope=0))
    except OutOfTime:
        if not (is_gpu and record.on_gpu):  # A GPU's allocator works differently under a limit.
            worked.append(max(1, math.ceil(peak / MIB)))
        if not worked:
            before = f"any budget had worked; without one, the peak was {format_size(peak)}"
            raise progress.no_answer(before) from None
        least = min(worked)
        progress.warn_of_early_end(
            f"{least} MiB is the least that has been enough so far, and less may do."
        )
        return least
    progress.say(f"The smallest budget is {least} MiB.")
    return least


def _task(fn: object, args: tuple[Any, ...], returns: bool) -> Task:
    if not callable(fn):
        raise ArgumentError(
            f"fn takes a function, and its arguments follow it; got a {type(fn).__name__}. "
            "Write run_isolated(train, x), and not run_isolated(train(x))."
        )
    return Task(_call, {"fn": fn, "args": args, "returns": returns})


def _call(fn: Callable[..., object], args: tuple[Any, ...], returns: bool) -> bytes:
    value = fn(*args)
    try:
        return plain.dumps(value if returns else None, plain.ValuePickler)
    except pickle.PicklingError as error:
        raise TransferError(
            f"What the function returned cannot come back from its process: {error}. Return "
            "numbers, arrays or containers of them (for a History, its .history), and save a "
            "model to a file."
        ) from None


def _raise_unless_completed(outcome: Outcome) -> None:
    record = outcome.result
    if record.is_pruned:
        raise BudgetError(f"{record.message}") from outcome.error
    if record.reason is Reason.TIMEOUT:
        raise TimeLimitError(record.message)
    if record.reason is not None:
        raise outcome.error or MemtuneError(record.message)

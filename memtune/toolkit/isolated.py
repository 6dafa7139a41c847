"""Any function in a fresh process, under a budget."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from memtune import backends
from memtune.arguments import parse_choice, parse_seconds
from memtune.budget import MIB, Size, to_mib
from memtune.errors import ArgumentError, BudgetError, MemtuneError, TimeLimitError, TransferError
from memtune.isolation import plain, preflight
from memtune.isolation.limits import Limits, Request
from memtune.isolation.payload import Task
from memtune.isolation.verdict import Outcome
from memtune.records import Reason
from memtune.toolkit import bracket, elsewhere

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
    timeout: float | None = None,
) -> Result[T]:
    """Runs `fn(*args)` in a fresh process, whose memory all comes back when it returns.

    Example:
        ```python
        result = memtune.run_isolated(train, x, y, max_gpu_mb="4GB")
        result.value, result.peak_gpu_mb
        ```

    Args:
        fn: It may return whatever pickles, but for the back end's objects. Tensors become arrays.
        max_gpu_mb, max_ram_mb: As for `Tuner`.
        timeout: Seconds after which it is stopped.

    Raises:
        BudgetError: If it needs more than the budget, or than the card or machine has.
        TimeoutError: If it is too slow. That is a `MemtuneError` too, as a crash is.
        Exception: Whatever `fn` raises.
    """
    seconds = parse_seconds("timeout", timeout)
    request = Request.parse(max_gpu_mb=max_gpu_mb, max_ram_mb=max_ram_mb, seconds=seconds)
    task, limits = _task(fn, args, returns=True), _limits(request)
    preflight.say_if_held_against_host(request, limits)
    outcome = elsewhere.run(task, limits)
    _raise_unless_completed(outcome)
    record = outcome.record
    peaks = to_mib(record.peak_gpu_bytes), to_mib(record.peak_ram_bytes)
    return Result(pickle.loads(outcome.value), *peaks, record.seconds)


def min_budget(
    fn: Callable[..., object],
    /,
    *args: Any,
    memory: Literal["gpu", "ram"] = "gpu",
    timeout: float | None = None,
) -> int:
    """Finds, to within 4%, the smallest budget in MiB under which `fn(*args)` still works.

    It runs the function several times, each in a fresh process, so keep that short: a few steps
    need as much as many. On a GPU the answer can be far below the peak, since autotuning borrows
    whatever is free.

    Example:
        ```python
        budget = memtune.min_budget(train, x, y)
        ```

    Args:
        memory: "gpu" for `max_gpu_mb`, which without a GPU is host memory; "ram" for `max_ram_mb`.
        timeout: Seconds for each run.

    Raises:
        BudgetError: If it does not work even with all that is free.
        Exception: As for `run_isolated`.
    """
    is_gpu = parse_choice("memory", memory, ("gpu", "ram")) == "gpu"
    seconds = parse_seconds("timeout", timeout)
    task = _task(fn, args, returns=False)
    unlimited = elsewhere.probe(task, _limits(Request(seconds=seconds)))
    _raise_unless_completed(unlimited)
    record = unlimited.record
    peak = (record.model_peak_bytes if is_gpu else record.peak_ram_bytes) or 0

    def works(times: int) -> float | None:
        if times > _WHOLE_MIB:
            return None
        size = Size(_WHOLE_MIB // times)
        request = Request(size if is_gpu else None, None if is_gpu else size, seconds=seconds)
        outcome = elsewhere.probe(task, _limits(request))
        if outcome.record.is_pruned:
            return None
        _raise_unless_completed(outcome)
        return 1.0

    guess = int((1 + bracket.PRECISION / 2) * peak / MIB) + 1
    return _WHOLE_MIB // max(1, bracket.find_largest(works, _WHOLE_MIB // guess, slope=0))


def _limits(request: Request) -> Limits:
    limits = request.resolve(backends.current())
    preflight.check_cards(limits, all_cards=False, in_caller=False)
    return limits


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
    record = outcome.record
    if record.is_pruned:
        raise BudgetError(f"{record.message}") from outcome.error
    if record.reason is Reason.TIMEOUT:
        raise TimeLimitError(record.message)
    if record.reason is not None:
        raise outcome.error or MemtuneError(record.message)

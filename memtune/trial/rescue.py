"""Has each `fit`, `evaluate` and `predict` in a trial follow a plan, as `memtune.fit` does."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from memtune import backends
from memtune.backends.steps import Mode
from memtune.budget.limits import Budget
from memtune.compat import keras_fit, tuner_files
from memtune.core.result import PrunedBeforeTraining
from memtune.errors import NoPlanError
from memtune.estimation.checks import MemoryChecks
from memtune.process.channel import Handle
from memtune.training import functions
from memtune.training.plan import AIM, Plan

# The budget is enforced here, so a plan that is over it by less than a usual error is tried.
_MOST_SHARE = 1.15


@dataclass(frozen=True)
class Rescue:
    """How a trial plans. See `functions.Request`."""

    approximate: bool
    aim: float = AIM


@contextlib.contextmanager
def planning(
    rescue: Rescue,
    budget: Budget,
    checks: MemoryChecks,
    caller: Handle,
    wait_for_memory: Callable[[], None],
) -> Iterator[None]:
    """Covers a trial's own code. A model for which no plan fits is pruned before it trains."""
    backend = backends.current()

    def on_plan(mode: Mode, plan: Plan) -> None:
        share = budget.share_used(model=plan.estimate.peak_bytes, ram=plan.estimate.host_bytes)
        summary = (
            plan.summary if mode is Mode.TRAIN or not plan.summary else f"{mode}: {plan.summary}"
        )
        caller.call("note_plan", summary, share if share <= rescue.aim else None)
        checks.report(plan.estimate)
        wait_for_memory()

    request = functions.Request(
        budget,
        rescue.approximate,
        rescue.aim,
        _MOST_SHARE,
        retries=False,  # The whole trial runs again instead, in a fresh process.
        savers=tuner_files.checkpoint_callbacks(),
        on_plan=on_plan,
        on_no_plan=checks.say_why_not,
    )

    def call(
        name: str, method: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if reason := functions.why_not(backend.steps(), model):
            warnings.warn(f"rescue= has no effect on this model, because {reason}.", stacklevel=2)
            return method(model, *args, **kwargs)
        try:
            return functions.call(backend, request, name, method, model, args, kwargs)
        except NoPlanError as error:
            checks.report(error.estimate)
            message = str(error).replace("approximate=True", 'rescue="approximate"')
            raise PrunedBeforeTraining(message) from None

    with contextlib.ExitStack() as stack:
        for name in ("fit", "evaluate", "predict"):
            stack.enter_context(keras_fit.around_fit(functools.partial(call, name), name))
        yield

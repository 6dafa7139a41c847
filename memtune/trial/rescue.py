"""Has each `fit`, `evaluate` and `predict` in a trial follow a plan, as `memtune.fit` does."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from memtune import backends
from memtune.backends.steps import Mode
from memtune.budget.limits import AIM, Budget
from memtune.compat import keras_fit, tuner_files
from memtune.compat.keras_fit import Call
from memtune.core import spelling
from memtune.core.result import PrunedBeforeTraining
from memtune.errors import NoPlanError
from memtune.estimation.checks import MemoryChecks
from memtune.process.channel import Handle
from memtune.training import calls
from memtune.training.plan import Plan

_SPELLINGS = {"approximate=True": 'rescue="approximate"'}


@dataclass(frozen=True)
class Rescue:
    """How a trial plans. See `calls.Request`."""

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

    request = calls.Request(
        dataclasses.replace(budget, is_enforced=True),
        rescue.approximate,
        rescue.aim,
        retries=False,  # The whole trial runs again instead, in a fresh process.
        savers=tuner_files.SAVERS,
        on_plan=on_plan,
        on_no_plan=checks.say_why_not,
    )

    @contextlib.contextmanager
    def on_call(call: Call) -> Iterator[None]:
        if reason := calls.why_not(backend.steps(), call.model):
            warnings.warn(f"rescue= has no effect on this model, because {reason}.", stacklevel=1)
            yield
            return
        try:
            with (
                spelling.using(_SPELLINGS),
                calls.planned(backend, request, call),
                calls.gathering(backend.steps(), call),
            ):
                yield
        except NoPlanError as error:
            if error.estimate:  # With its lower bound, that would give a message of its own.
                checks.report(dataclasses.replace(error.estimate, least_bytes=None))
            raise PrunedBeforeTraining(str(error)) from None

    with contextlib.ExitStack() as stack:
        for name in ("fit", "evaluate", "predict"):
            stack.enter_context(keras_fit.listening(on_call, name))
        yield

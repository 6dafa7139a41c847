"""Turning a model away before it trains, from inside the user's own code as it runs.

There are two gates, since weights are created before `fit` reveals the batch size. The first is
passed whenever weights are about to take memory, and the second between the tracing of `fit`'s step
and its first run. Keras would trace that step anyway, so nothing runs twice.
"""

import contextlib
import dataclasses
import functools
import gc
import logging
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras

from memtune.backends.base import Backend
from memtune.backends.dataflow import Step, Untraceable
from memtune.core.budget import Budget
from memtune.core.patching import patched
from memtune.estimation import forecast
from memtune.estimation.inputs import Inputs, as_symbolic, batch_bytes
from memtune.estimation.result import Estimate

_log = logging.getLogger("memtune")

CUSTOM_LOOP = "Model.fit is not called, and a custom training loop cannot be traced"

_MOST_CHARACTERS = 400


class _TurnedAway(BaseException):
    """Unwinds the user's code. As with Ctrl-C, `except Exception` does not catch it."""


class MemoryChecks:
    """Guards one run.

    Args:
        report: Takes each estimate, and why `budget` refuses it if it does. The run then ends.
            Where there is no prediction, it takes an estimate with a `reason` and no peak.
        savers: See `Inputs.of_fit`.
        wait_for_room: Called before a model that has passed takes its memory.
    """

    def __init__(
        self,
        backend: Backend,
        budget: Budget,
        report: Callable[[Estimate, str | None], None],
        savers: tuple[type, ...] = (),
        wait_for_room: Callable[[], None] = lambda: None,
    ) -> None:
        self._budget = budget
        self._savers = savers
        self._wait_for_room = wait_for_room
        self._report = report
        self._tracer = backend.tracer(self._before_allocating, need_values=True)
        self._has_reported = self._has_seen_fit = False
        # Each model's last two training steps.
        self._steps: weakref.WeakKeyDictionary[Any, list[Step]] = weakref.WeakKeyDictionary()

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Runs a block, and leaves it early if it comes to a model that cannot fit."""
        fit = keras.Model.fit

        @functools.wraps(fit)
        def guarded_fit(model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
            self._has_seen_fit = True
            self.check_weights()
            with self._watching(model, Inputs.of_fit(args, kwargs, self._savers)):
                return fit(model, *args, **kwargs)

        with (
            contextlib.suppress(_TurnedAway),
            self._tracer.deferring(),
            patched(keras.Model, "fit", guarded_fit),
        ):
            yield
            if not self._has_reported:
                self._say_why_not(
                    "its call of Model.fit came to no training step that could be traced"
                    if self._has_seen_fit
                    else CUSTOM_LOOP
                )

    def check_weights(self) -> None:
        """The first gate: every variable that exists by now."""
        if not self._budget.fits(model=forecast.least_for(self._tracer.alive())):
            gc.collect()  # Those of a model that has been dropped do not count.
            estimate = forecast.of_weights(self._tracer.alive(), self._budget.device)
            if estimate.why_too_large(self._budget):
                self._pass(estimate)

    def _before_allocating(self) -> None:
        self.check_weights()
        self._wait_for_room()

    def settle(self) -> None:
        """Allocates the weights that nothing has used, so that they count as they would have."""
        self._tracer.allocate()

    @contextlib.contextmanager
    def _watching(self, model: keras.Model, inputs: Inputs) -> Iterator[None]:
        """The second gate: the training step, and then the validation step."""
        own_test_step, is_validation_due = model.test_step, False

        def check_training(describe: Callable[[], Step]) -> None:
            nonlocal is_validation_due
            self._check_step(model, inputs, describe)
            if inputs.validation_batch is not None:
                is_validation_due = False
                self._check_validation(model, inputs, inputs.validation_batch)
            self._wait_for_room()

        def test_step(*args: Any) -> Any:
            """Reading a dataset's first batch early could change it, so this waits for Keras to."""
            nonlocal is_validation_due
            if is_validation_due:
                is_validation_due = False
                self._check_validation(model, inputs, args[-1])
                self._wait_for_room()
            return own_test_step(*args)

        with contextlib.ExitStack() as stack:
            with self._never_failing():
                stack.enter_context(self._tracer.watching(model, inputs.rows, check_training))
                if inputs.validation_batch is None:
                    stack.enter_context(patched(model, "test_step", test_step))
                is_validation_due = True
            if not is_validation_due:
                self._wait_for_room()
            try:
                yield
            finally:
                is_validation_due = False

    def _check_step(self, model: keras.Model, inputs: Inputs, describe: Callable[[], Step]) -> None:
        estimate = None
        earlier = self._steps.setdefault(model, [])
        with self._never_failing():
            step = describe()
            alive = self._tracer.alive()
            estimate = forecast.of_step(
                model, alive, step, inputs, self._budget.device, self._budget, earlier
            )
            if step.is_training:  # The compiler would keep the model alive.
                earlier[:] = [*earlier[-1:], dataclasses.replace(step, ask_compiler=None)]
        if estimate is not None:
            self._pass(estimate)

    def _check_validation(self, model: keras.Model, inputs: Inputs, batch: Any) -> None:
        """Tracing takes time, and a batch that is no larger than the training step's needs less."""
        steps, shapes = self._steps.get(model), as_symbolic(batch)
        if steps and batch_bytes(shapes) > steps[-1].batch_bytes:
            self._check_step(model, inputs, lambda: self._tracer.trace_validation(model, shapes))

    def _pass(self, estimate: Estimate) -> None:
        self._has_reported = True
        self._report(estimate, refusal := estimate.why_too_large(self._budget))
        if refusal:
            raise _TurnedAway

    def _say_why_not(self, reason: str) -> None:
        self._pass(Estimate(self._budget.device, reason=reason))

    @contextlib.contextmanager
    def _never_failing(self) -> Iterator[None]:
        """A model of which nothing is known runs under the enforced budget."""
        try:
            yield
        except Untraceable as reason:
            _log.info("No estimate for this model: %s.", reason)
            self._say_why_not(str(reason))
        except Exception as error:
            _log.info("No estimate for this model.", exc_info=True)
            text = " ".join(re.sub(r"\x1b\[\d*m", "", str(error)).split())[:_MOST_CHARACTERS]
            self._say_why_not(f"tracing its step raised {type(error).__name__}: {text.rstrip('.')}")

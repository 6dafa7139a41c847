"""Pruning a model before it trains, from inside the user's own code as it runs.

There are two checks, since weights are created before `fit` reveals the batch size. The first is
made whenever weights are about to take memory, and the second between the tracing of `fit`'s step
and its first run. Keras would trace that step anyway, so nothing runs twice.
"""

import contextlib
import dataclasses
import gc
import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import keras

from memtune.backends.base import Backend
from memtune.backends.dataflow import Step, Untraceable
from memtune.backends.steps import as_symbolic
from memtune.budget.limits import Budget
from memtune.compat import keras_fit, keras_steps, versions
from memtune.compat.keras_fit import Call
from memtune.core.result import PrunedBeforeTraining
from memtune.core.text import describe_error
from memtune.estimation import forecast
from memtune.estimation.inputs import Inputs, batch_bytes
from memtune.estimation.result import Estimate

_log = logging.getLogger("memtune")

CUSTOM_LOOP = "Model.fit is not called, and a custom training loop cannot be traced"


class MemoryChecks:
    """Checks the models of one run.

    Args:
        judge: Takes each estimate, and says why the model is too large if it is. Where there is no
            prediction, it takes an estimate with a `reason` and no peak.
        savers: See `Inputs.of_fit`.
        wait_for_memory: Called before a model that has passed takes its memory.
    """

    def __init__(
        self,
        backend: Backend,
        budget: Budget,
        judge: Callable[[Estimate], str | None],
        savers: tuple[type, ...] = (),
        wait_for_memory: Callable[[], None] = lambda: None,
    ) -> None:
        self._budget = budget
        self._savers = savers
        self._wait_for_memory = wait_for_memory
        self._judge = judge
        self._tracer = backend.tracer(self._before_allocating, need_values=True)
        self._has_reported = self._has_seen_fit = False
        self._too_large: str | None = None
        # Each model's last two training steps.
        self._steps: weakref.WeakKeyDictionary[Any, list[Step]] = weakref.WeakKeyDictionary()

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Checks each model that a block builds or fits.

        Raises:
            PrunedBeforeTraining: If the last of them cannot fit, even if the block caught that.
        """
        try:
            with self._tracer.deferring(), keras_fit.listening(self._on_fit):
                yield
        except Exception:
            if self._too_large is None:
                raise
        if self._too_large is not None:
            raise PrunedBeforeTraining(self._too_large)
        if not self._has_reported:
            untraced = "its call of Model.fit came to no training step that could be traced"
            self.say_why_not(untraced if self._has_seen_fit else CUSTOM_LOOP)

    def _on_fit(self, call: Call) -> AbstractContextManager[None]:
        self._has_seen_fit = True
        self.check_weights()
        if keras_steps.has_replaced_functions(call.model):  # A plan runs instead of the plain step.
            return contextlib.nullcontext()
        return self._watching(call.model, Inputs.of_fit(call.args, call.kwargs, self._savers))

    def check_weights(self) -> None:
        """The first check, of every variable that exists by now."""
        device = self._budget.device
        if not self._budget.fits(model=forecast.least_for(self._tracer.alive(), device)):
            gc.collect()  # Those of a model that has been dropped do not count.
            estimate = forecast.of_weights(self._tracer.alive(), device)
            if estimate.why_too_large(self._budget):
                self.report(estimate)

    def _before_allocating(self) -> None:
        self.check_weights()
        self._wait_for_memory()

    def allocate_weights(self) -> None:
        """Allocates the weights that nothing has used, so that they count as they would have."""
        self._tracer.allocate()

    @contextlib.contextmanager
    def _watching(self, model: keras.Model, inputs: Inputs) -> Iterator[None]:
        """The second check, of the training step, and then the validation step."""
        is_validation_due = False

        def check_training(describe: Callable[[], Step]) -> None:
            nonlocal is_validation_due
            self._check_step(model, inputs, describe)
            if inputs.validation_batch is not None:
                is_validation_due = False
                self._check_validation(model, inputs, inputs.validation_batch)
            self._wait_for_memory()

        def check_validation(batch: Any) -> None:
            """Reading a dataset's first batch early could change it, so this waits for Keras to."""
            nonlocal is_validation_due
            if is_validation_due:
                is_validation_due = False
                self._check_validation(model, inputs, batch)
                self._wait_for_memory()

        with contextlib.ExitStack() as stack:
            with self._never_failing():
                stack.enter_context(self._tracer.watching(model, inputs.rows, check_training))
                if inputs.validation_batch is None:
                    stack.enter_context(keras_fit.before_test_step(model, check_validation))
                is_validation_due = True
            if not is_validation_due:
                self._wait_for_memory()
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
            self.report(estimate)

    def _check_validation(self, model: keras.Model, inputs: Inputs, batch: Any) -> None:
        """Tracing takes time, and a batch that is no larger than the training step's needs less."""
        steps, shapes = self._steps.get(model), as_symbolic(batch)
        if steps and batch_bytes(shapes) > steps[-1].batch_bytes:
            self._check_step(model, inputs, lambda: self._tracer.trace_validation(model, shapes))

    def report(self, estimate: Estimate) -> None:
        """Passes an estimate to the judge, and ends the run if the model is too large."""
        self._has_reported = True
        self._too_large = self._judge(estimate)
        if self._too_large is not None:
            raise PrunedBeforeTraining(self._too_large)

    def say_why_not(self, reason: str) -> None:
        """Tells the judge, as a clause, why there is no estimate."""
        self.report(Estimate(self._budget.device, reason=reason))

    @contextlib.contextmanager
    def _never_failing(self) -> Iterator[None]:
        """A model of which nothing is known runs under the enforced budget."""
        try:
            with versions.needed_to(versions.ESTIMATING):
                yield
        except Untraceable as reason:
            _log.info("No estimate for this model: %s.", reason)
            self.say_why_not(str(reason))
        except Exception as error:
            _log.info("No estimate for this model.", exc_info=True)
            self.say_why_not(f"tracing its step raised {describe_error(error)}")

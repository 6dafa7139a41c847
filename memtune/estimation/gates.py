"""Turning a model away before it trains, from inside the user's own code as it runs.

There are two gates, since weights are created before `fit` reveals the batch size. The first is
passed whenever weights are about to take memory, and the second between the tracing of `fit`'s step
and its first run. Keras would trace that step anyway, so nothing runs twice.
"""

import contextlib
import functools
import gc
import logging
from collections.abc import Callable, Iterator
from typing import Any

import keras

from memtune.backends.base import Backend
from memtune.backends.dataflow import Step, Untraceable
from memtune.estimation import forecast
from memtune.estimation.inputs import Inputs
from memtune.estimation.result import Estimate, Room
from memtune.patching import patched

_log = logging.getLogger("memtune")


class _TurnedAway(BaseException):
    """Unwinds the user's code. As with Ctrl-C, `except Exception` does not catch it."""


class Gates:
    """Guards one run.

    Args:
        report: Takes each estimate, and why `room` refuses it if it does. The run then ends.
        savers: See `Inputs.of_fit`.
        wait_for_room: Called before a model that has passed takes its memory.
    """

    def __init__(
        self,
        backend: Backend,
        room: Room,
        report: Callable[[Estimate, str | None], None],
        savers: tuple[type, ...] = (),
        wait_for_room: Callable[[], None] = lambda: None,
    ) -> None:
        self._room = room
        self._savers = savers
        self._wait_for_room = wait_for_room
        self._report = report
        self._tracer = backend.tracer(self._before_allocating, need_values=True)

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Runs a block, and leaves it early if it comes to a model that cannot fit."""
        fit = keras.Model.fit

        @functools.wraps(fit)
        def guarded_fit(model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
            self.check_weights()
            with self._watching(model, Inputs.of_fit(args, kwargs, self._savers)):
                return fit(model, *args, **kwargs)

        with (
            contextlib.suppress(_TurnedAway),
            self._tracer.deferring(),
            patched(keras.Model, "fit", guarded_fit),
        ):
            yield

    def check_weights(self) -> None:
        """The first gate: every variable that exists by now."""
        if forecast.least_for(self._tracer.alive()) > self._room.model_bytes:
            gc.collect()  # Those of a model that has been dropped do not count.
            estimate = forecast.of_weights(self._tracer.alive(), self._room.device)
            if self._room.refusal(estimate):
                self._pass(estimate)

    def _before_allocating(self) -> None:
        self.check_weights()
        self._wait_for_room()

    def settle(self) -> None:
        """Allocates the weights that nothing has used, so that they count as they would have."""
        self._tracer.allocate()

    @contextlib.contextmanager
    def _watching(self, model: keras.Model, inputs: Inputs) -> Iterator[None]:
        def check_step(describe: Callable[[], Step]) -> None:
            estimate = None
            with _never_failing():
                step = describe()
                estimate = forecast.of_step(model, self._tracer.alive(), step, inputs, self._room)
            if estimate is not None:
                self._pass(estimate)
            self._wait_for_room()

        with contextlib.ExitStack() as stack:
            is_watched = False
            with _never_failing():
                stack.enter_context(self._tracer.watching(model, inputs.rows, check_step))
                is_watched = True
            if not is_watched:
                self._wait_for_room()
            yield

    def _pass(self, estimate: Estimate) -> None:
        self._report(estimate, refusal := self._room.refusal(estimate))
        if refusal:
            raise _TurnedAway


@contextlib.contextmanager
def _never_failing() -> Iterator[None]:
    """A model of which nothing is known runs under the enforced budget."""
    try:
        yield
    except Untraceable as reason:
        _log.info("No estimate for this model: %s.", reason)
    except Exception:
        _log.info("No estimate for this model.", exc_info=True)

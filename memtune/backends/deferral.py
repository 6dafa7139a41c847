"""Keras variables whose memory is not taken until something needs their values.

Building a model and tracing its step need only a placeholder, which each backend supplies. Any
other use gives every deferred variable the value that it would have had from the start, so the
user's code cannot tell the difference, and never has to run twice.
"""

import abc
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras

from memtune.backends.base import Tracer
from memtune.backends.keras_weights import (
    Copies,
    Weight,
    naming_from_the_start,
    outer_layers,
)
from memtune.compat import keras_tracing
from memtune.compat.keras_tracing import Deferred

# Smaller ones are counters, seeds and statistics, which a build may well read or set.
DEFERRED_FROM_BYTES = 64 * 1024


class DeferredWeights(Tracer):
    """The half of a `Tracer` that deals with variables.

    Attributes:
        drawing: The temporary copies of a variable that its random initializer makes.
        enters_other_code: Whether a trace may run the user's own code, although it will run again.
    """

    deferred_class: type[Deferred]
    drawing = Copies(certain=0, likely=2)
    enters_other_code = False

    def __init__(self, before_allocating: Callable[[], None], need_values: bool) -> None:
        self.need_values = need_values
        self._before_allocating = before_allocating
        self._created: list[tuple[weakref.ref[Any], Weight]] = []
        self._deferred: list[weakref.ref[Any]] = []
        self._lock = threading.RLock()

    def _labels(self, model: Any) -> dict[int, str]:
        """Returns what buffers call each layer, by its `id`."""
        return {id(layer): layer.name for layer in outer_layers(model)}

    @abc.abstractmethod
    def allows_placeholders(self) -> bool:
        """Tells whether the code that is running can do without the values."""

    @abc.abstractmethod
    def _is_on_the_models_device(self) -> bool:
        """Tells whether a variable that is created now is certain to go where the model does."""

    @abc.abstractmethod
    def _can_place_later(self) -> bool:
        """Tells whether a variable that is created now would go to the same place later."""

    def _is_worth_deferring(self, weight: Weight) -> bool:
        return weight.size >= DEFERRED_FROM_BYTES

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        try:
            with (
                keras_tracing.deferring(self._defer_if_possible),
                # A model that will never train is built only to be described to the user.
                contextlib.nullcontext() if self.need_values else naming_from_the_start(),
            ):
                yield
        finally:
            self._before_allocating = lambda: None  # What is still deferred outlives the budget.

    def _defer_if_possible(self, variable: Any, initializer: Any) -> bool:
        copies = self.drawing if keras_tracing.is_random(initializer) else Copies()
        weight = Weight.of(variable, copies)
        if self._is_on_the_models_device():
            self._created.append((weakref.ref(variable), weight))
        if self._is_worth_deferring(weight) and self._can_wait(variable, initializer):
            self.defer(variable, initializer)
            return True
        if weight.size >= DEFERRED_FROM_BYTES:
            self._before_allocating()
        return False

    def defer(self, variable: Any, initializer: Any) -> None:
        """Has a variable that holds no memory take its values from an initializer when needed."""
        self.deferred_class.defer(variable, initializer, self)
        self._deferred.append(weakref.ref(variable))

    def _can_wait(self, variable: Any, initializer: Any) -> bool:
        if type(variable) is not keras.Variable or not self._can_place_later():
            return False
        # Keras's own initializers give the same values whenever they run, unless they share a
        # generator or an array.
        arguments = (getattr(initializer, name, None) for name in ("seed", "value"))
        is_pure = type(initializer).__module__.startswith("keras.") and all(
            isinstance(argument, int | float | None) for argument in arguments
        )
        return is_pure or not self.need_values

    def waiting(self) -> list[Any]:
        """Returns the variables that have yet to take their memory."""
        variables = (reference() for reference in self._deferred)
        return [variable for variable in variables if isinstance(variable, Deferred)]

    def alive(self) -> list[Weight]:
        self._created = [entry for entry in self._created if entry[0]() is not None]
        return [weight for _, weight in self._created]

    def allocate(self) -> None:
        with self._lock:
            if waiting := self.waiting():
                self._before_allocating()
            for variable in waiting:
                if isinstance(variable, Deferred):
                    variable.fill()
            self._deferred.clear()

"""Keras variables whose memory is not taken until something needs their values.

Building a model and tracing its step need only a hollow stand-in, which each backend supplies. Any
other use gives every deferred variable the value that it would have had from the start, so the
user's code cannot tell the difference, and never has to run twice.

This leans on how a Keras variable creates and keeps its `_value`.
"""

import abc
import contextlib
import copy
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras

from memtune.backends.base import Tracer
from memtune.backends.keras_weights import Copies, Weight, naming_from_the_start
from memtune.core.patching import patched

# Smaller ones are counters, seeds and statistics, which a build may well read or set.
_DEFERRED_FROM_BYTES = 64 * 1024


class DeferredWeights(Tracer):
    """The half of a `Tracer` that deals with variables.

    Attributes:
        drawing: The passing copies of a variable that its first random numbers take.
    """

    deferred_class: type["Deferred"]
    drawing = Copies(certain=0, likely=2)

    def __init__(self, before_allocating: Callable[[], None], need_values: bool) -> None:
        self.need_values = need_values
        self._before_allocating = before_allocating
        self._created: list[tuple[weakref.ref[Any], Weight]] = []
        self._deferred: list[weakref.ref[Any]] = []
        self._turn = threading.RLock()

    @abc.abstractmethod
    def allows_hollow(self) -> bool:
        """Tells whether the code that is running can do without the values."""

    @abc.abstractmethod
    def _is_on_the_models_device(self) -> bool:
        """Tells whether a variable that is created now is certain to go where the model does."""

    @abc.abstractmethod
    def _can_place_later(self) -> bool:
        """Tells whether a variable that is created now would go to the same place later."""

    def _is_worth_deferring(self, weight: Weight) -> bool:
        return weight.size >= _DEFERRED_FROM_BYTES

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        initialize = keras.Variable._initialize_with_initializer

        def create(variable: Any, initializer: Any) -> None:
            is_drawn = type(initializer).__module__.endswith("initializers.random_initializers")
            weight = Weight.of(variable, self.drawing if is_drawn else Copies())
            if self._is_on_the_models_device():
                self._created.append((weakref.ref(variable), weight))
            if self._is_worth_deferring(weight) and self._can_wait(variable, initializer):
                self._defer(variable, initializer)
                return
            if weight.size >= _DEFERRED_FROM_BYTES:
                self._before_allocating()
            initialize(variable, initializer)

        try:
            with (
                patched(keras.Variable, "_initialize_with_initializer", create),
                # A model that will never train is built only to be described to the user.
                contextlib.nullcontext() if self.need_values else naming_from_the_start(),
            ):
                yield
        finally:
            self._before_allocating = lambda: None  # What is still deferred outlives the budget.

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

    def _defer(self, variable: Any, initializer: Any) -> None:
        variable.__class__ = self.deferred_class
        variable._waiting = copy.copy(initializer), self  # The user may change theirs.
        self._deferred.append(weakref.ref(variable))

    def waiting(self) -> list[Any]:
        """Returns the variables that have yet to take their memory."""
        variables = (reference() for reference in self._deferred)
        return [variable for variable in variables if isinstance(variable, Deferred)]

    def alive(self) -> list[Weight]:
        self._created = [entry for entry in self._created if entry[0]() is not None]
        return [weight for _, weight in self._created]

    def allocate(self) -> None:
        with self._turn:
            if waiting := self.waiting():
                self._before_allocating()
            for variable in waiting:
                if isinstance(variable, Deferred):
                    variable.fill()
            self._deferred.clear()


class Deferred(keras.Variable):
    """The class of a variable for as long as it is deferred."""

    _waiting: tuple[Any, DeferredWeights]

    def hollow(self) -> Any:
        """Returns what stands in for the value."""
        raise NotImplementedError

    def store(self, make: Callable[[], Any] | None) -> None:
        """Gives the variable its memory: with the values from `make`, or else with any."""
        raise NotImplementedError

    @property
    def _value(self) -> Any:
        owner = self._waiting[1]
        if owner.allows_hollow():
            return self.hollow()
        owner.allocate()
        return vars(self)["_value"]

    def _direct_assign(self, value: Any) -> None:
        owner = self._waiting[1]
        if not owner.allows_hollow():
            if not owner.need_values:
                return
            owner.allocate()
        keras.Variable._direct_assign(self, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._waiting[1].allocate()
        return self.__reduce_ex__(protocol)

    def fill(self) -> None:
        """Makes it an ordinary variable."""
        initializer, owner = self._waiting

        def make() -> Any:
            return initializer(self._shape, dtype=self._dtype)

        self.store(make if owner.need_values else None)
        del self._waiting
        self.__class__ = keras.Variable


def build_for(model: Any, batch: Any, training: bool) -> None:
    """Creates the variables that a first step would, from a batch of `KerasTensor`s."""
    if training:
        model._symbolic_build(data_batch=batch)
    elif not all(layer.built for layer in model._flatten_layers()):
        model(batch[0])

"""Keras variables whose memory is not taken until something needs their values.

A deferred variable has a real handle with nothing behind it. Building a model and tracing its step
need no more than that. Any other use gives every deferred variable the value that it would have had
from the start, so the user's code cannot tell the difference, and never has to run twice.

This leans on how a Keras variable creates and keeps its `_value`.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from memtune.backends.keras_weights import Weight
from memtune.backends.tensorflow import upstream
from memtune.patching import patched

# Smaller ones are counters, seeds and statistics, which a build may well read or set.
_DEFERRED_FROM_BYTES = 64 * 1024


class DeferredWeights:
    """The half of a `Tracer` that deals with variables.

    Attributes:
        steps: The graphs that may refer to deferred variables, since whoever put one here will
            call `allocate` before it runs.
    """

    def __init__(self, before_allocating: Callable[[], None], need_values: bool) -> None:
        self.steps: list[Any] = []
        self.need_values = need_values
        self._before_allocating = before_allocating
        self._created: list[tuple[weakref.ref[Any], Weight]] = []
        self._deferred: list[weakref.ref[_Deferred]] = []
        self._turn = threading.RLock()

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        initialize = keras.Variable._initialize_with_initializer

        def create(variable: Any, initializer: Any) -> None:
            weight = Weight.of(variable, initializer)
            if not upstream.is_kept_off_the_card():
                self._created.append((weakref.ref(variable), weight))
            is_large = weight.size >= _DEFERRED_FROM_BYTES
            is_never_read = self.steps and not self.need_values
            if (is_large or is_never_read) and self._can_wait(variable, initializer):
                self._defer(variable, initializer)
                return
            if is_large:
                self._before_allocating()
            initialize(variable, initializer)

        try:
            with patched(keras.Variable, "_initialize_with_initializer", create):
                yield
        finally:
            self._before_allocating = lambda: None  # What is still deferred outlives the budget.

    def _can_wait(self, variable: Any, initializer: Any) -> bool:
        if type(variable) is not keras.Variable or tf.distribute.has_strategy():
            return False
        # Keras's own initializers give the same values whenever they run, unless they share a
        # generator or an array.
        arguments = (getattr(initializer, name, None) for name in ("seed", "value"))
        is_pure = type(initializer).__module__.startswith("keras.") and all(
            isinstance(argument, int | float | None) for argument in arguments
        )
        return is_pure or not self.need_values

    def _defer(self, variable: Any, initializer: Any) -> None:
        if self.need_values:
            # TensorFlow discards a trace that creates a variable, and with it whatever a layer's
            # `build` did there. It must do so now too, or that would be done in every step.
            tf.Variable(0, trainable=False)
        _Deferred.make(variable, initializer, self)
        self._deferred.append(weakref.ref(variable))

    def alive(self) -> list[Weight]:
        self._created = [entry for entry in self._created if entry[0]() is not None]
        return [weight for _, weight in self._created]

    def allocate(self) -> None:
        with self._turn:
            if waiting := _living(self._deferred):
                self._before_allocating()
            for variable in waiting:
                if isinstance(variable, _Deferred):
                    variable.fill()
            self._deferred.clear()

    def allows_hollow(self) -> bool:
        """Tells whether the graph that is being traced can do without the values."""
        if tf.executing_eagerly():
            return False
        graph = upstream.enclosing_function()
        # A user's own `tf.function` is kept, and may run later with no one asking for a value.
        is_scratch = in_symbolic_scope() and graph.name.startswith("scratch_graph")
        return is_scratch or graph in self.steps

    @contextlib.contextmanager
    def backed_by_junk(self) -> Iterator[None]:
        """Puts memory that nothing has touched behind the deferred variables, for a while."""
        waiting = [one for one in _living(self._deferred) if isinstance(one, _Deferred)]
        try:
            for variable in waiting:
                variable.back_with_junk(variable.shape)
            yield
        finally:
            for variable in waiting:
                variable.back_with_junk([0])


def _living(references: list[weakref.ref[Any]]) -> list[Any]:
    return [variable for reference in references if (variable := reference()) is not None]


class _Deferred(keras.Variable):
    """The class of a variable for as long as it is deferred."""

    _waiting: tuple[Any, DeferredWeights]

    @classmethod
    def make(cls, variable: Any, initializer: Any, owner: DeferredWeights) -> None:
        variable.__class__ = cls
        variable._waiting = initializer, owner
        vars(variable)["_value"] = upstream.variable_without_value(
            shape=variable._shape,
            dtype=variable._dtype,
            trainable=variable.trainable,
            name=variable.name,
            aggregation=variable._map_aggregation(variable.aggregation),
        )

    @property
    def _value(self) -> Any:
        owner = self._waiting[1]
        if not owner.allows_hollow():
            owner.allocate()
        return vars(self)["_value"]

    def _direct_assign(self, value: Any) -> None:
        if self._waiting[1].need_values or not tf.executing_eagerly():
            keras.Variable._direct_assign(self, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._waiting[1].allocate()
        return self.__reduce_ex__(protocol)

    def fill(self) -> None:
        initializer, owner = self._waiting
        if owner.need_values:
            self._store(lambda: initializer(self._shape, dtype=self._dtype), self._shape)
        else:
            self.back_with_junk(self._shape)
        del self._waiting
        self.__class__ = keras.Variable

    def back_with_junk(self, shape: Any) -> None:
        self._store(lambda: tf.raw_ops.Empty(shape=shape, dtype=self._dtype), shape)

    def _store(self, make: Callable[[], Any], shape: Any) -> None:
        handle = vars(self)["_value"].handle
        with tf.init_scope(), tf.device(handle.device):
            value = tf.convert_to_tensor(make(), self._dtype)
            value.shape.assert_is_compatible_with(shape)
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)

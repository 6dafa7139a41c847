"""Deferred variables on TensorFlow, where each has a real handle with nothing behind it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from memtune.backends.deferral import Deferred, DeferredWeights
from memtune.backends.keras_weights import Copies, Weight
from memtune.compat import tf_hooks


class _Handle(Deferred):
    def hollow(self) -> Any:
        return vars(self)["_value"]

    def _direct_assign(self, value: Any) -> None:
        if self._waiting[1].need_values or not tf.executing_eagerly():
            keras.Variable._direct_assign(self, value)

    def store(self, make: Callable[[], Any] | None) -> None:
        if make is None:
            self.back_with_junk(self._shape)
        else:
            self._assign(make, self._shape)

    def back_with_junk(self, shape: Any) -> None:
        self._assign(lambda: tf.raw_ops.Empty(shape=shape, dtype=self._dtype), shape)

    def _assign(self, make: Callable[[], Any], shape: Any) -> None:
        handle = self.hollow().handle
        with tf.init_scope(), tf.device(handle.device):
            value = tf.convert_to_tensor(make(), self._dtype)
            value.shape.assert_is_compatible_with(shape)
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)


class Handles(DeferredWeights):
    """See `DeferredWeights`.

    Attributes:
        steps: The graphs that may refer to deferred variables, since whoever put one here will
            call `allocate` before it runs.
    """

    deferred_class = _Handle
    # Random numbers are drawn, scaled and shifted, each time into a new tensor.
    drawing = Copies(certain=1, likely=2)

    def __init__(self, before_allocating: Callable[[], None], need_values: bool) -> None:
        super().__init__(before_allocating, need_values)
        self.steps: list[Any] = []

    def _is_on_the_models_device(self) -> bool:
        return not tf_hooks.is_kept_off_the_gpu()

    def _can_place_later(self) -> bool:
        return not tf.distribute.has_strategy()

    def _is_worth_deferring(self, weight: Weight) -> bool:
        is_never_read = bool(self.steps) and not self.need_values
        return is_never_read or super()._is_worth_deferring(weight)

    def _defer(self, variable: Any, initializer: Any) -> None:
        if self.need_values:
            # TensorFlow discards a trace that creates a variable, and with it whatever a layer's
            # `build` did there. It must do so now too, or that would be done in every step.
            tf.Variable(0, trainable=False)
        super()._defer(variable, initializer)
        vars(variable)["_value"] = tf_hooks.variable_without_value(
            shape=variable._shape,
            dtype=variable._dtype,
            trainable=variable.trainable,
            name=variable.name,
            aggregation=variable._map_aggregation(variable.aggregation),
        )

    def allows_hollow(self) -> bool:
        if tf.executing_eagerly():
            return False
        graph = tf_hooks.enclosing_function()
        # A user's own `tf.function` is kept, and may run later with no one asking for a value.
        is_scratch = in_symbolic_scope() and graph.name.startswith("scratch_graph")
        return is_scratch or graph in self.steps

    @contextlib.contextmanager
    def backed_by_junk(self) -> Iterator[None]:
        """Puts memory that nothing has touched behind the deferred variables, for a while."""
        waiting = self.waiting()
        try:
            for variable in waiting:
                variable.back_with_junk(variable.shape)
            yield
        finally:
            for variable in waiting:
                variable.back_with_junk([0])

"""Deferred variables on TensorFlow, where each has a real handle with nothing behind it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from memtune.backends.deferral import DeferredWeights
from memtune.backends.keras_weights import Copies, Weight
from memtune.compat.tensorflow import tracing


class TensorFlowWeights(DeferredWeights):
    """See `DeferredWeights`.

    Attributes:
        steps: The graphs that may refer to deferred variables, since whoever put one here will
            call `allocate` before it runs.
    """

    deferred_class = tracing.DeferredVariable
    # Random numbers are drawn, scaled and shifted, each time into a new tensor.
    drawing = Copies(certain=1, likely=2)

    def __init__(self, before_allocating: Callable[[], None], need_values: bool) -> None:
        super().__init__(before_allocating, need_values)
        self.steps: list[Any] = []

    def _is_on_the_models_device(self) -> bool:
        return not tracing.is_kept_off_the_gpu()

    def _can_place_later(self) -> bool:
        return not tf.distribute.has_strategy()

    def _is_worth_deferring(self, weight: Weight) -> bool:
        is_never_read = bool(self.steps) and not self.need_values
        return is_never_read or super()._is_worth_deferring(weight)

    def allows_placeholders(self) -> bool:
        if tf.executing_eagerly():
            return False
        graph = tracing.enclosing_function()
        # A user's own `tf.function` is kept, and may run later with no one asking for a value.
        return tracing.is_for_shapes_only(graph) or graph in self.steps

    @contextlib.contextmanager
    def with_untouched_memory(self) -> Iterator[None]:
        """Gives the deferred variables memory inside a block. Untouched, it takes no RAM."""
        waiting = self.waiting()
        try:
            for variable in waiting:
                variable.store_uninitialized(variable.shape)
            yield
        finally:
            for variable in waiting:
                variable.store_uninitialized([0])

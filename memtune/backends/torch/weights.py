"""Deferred variables on PyTorch, where a layer also lists them as a module's parameters."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras

from memtune.backends.deferral import DeferredWeights
from memtune.compat.torch import runtime, tracing


class TorchWeights(DeferredWeights):
    """See `DeferredWeights`.

    Attributes:
        fakes: While a step runs without storage, the placeholder of each variable, by its `id`.
    """

    deferred_class = tracing.DeferredVariable

    def __init__(self, before_allocating: Callable[[], None], need_values: bool) -> None:
        super().__init__(before_allocating, need_values)
        self.fakes: dict[int, Any] | None = None
        self._unlisted: weakref.WeakSet[Any] = weakref.WeakSet()

    def allows_placeholders(self) -> bool:
        return self.fakes is not None or tracing.present_device() == "meta"

    def _is_on_the_models_device(self) -> bool:
        is_distributed = keras.distribution.distribution() is not None
        return tracing.present_device() == runtime.default_device() and not is_distributed

    def _can_place_later(self) -> bool:
        return self._is_on_the_models_device()

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        """Also puts off listing a layer's parameters, which would read them."""

        def before_reading() -> None:
            if not self.allows_placeholders():
                self.allocate()

        with tracing.listing_later(self._unlisted, before_reading), super().deferring():
            yield

    def allocate(self) -> None:
        super().allocate()
        tracing.list_parameters(self._unlisted)

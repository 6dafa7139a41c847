"""Deferred variables on PyTorch, where a layer also lists them as a module's parameters."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import torch
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.backend.torch.layer import TorchLayer

from memtune.backends.deferral import Deferred, DeferredWeights
from memtune.compat import torch_hooks
from memtune.core.patching import patched

# Every way from a module to its parameters leads through one of these.
_WAYS_TO_PARAMETERS = ("named_modules", "state_dict", "_load_from_state_dict", "_apply")


class _Unlisted(Deferred):
    def _empty(self, device: str) -> Any:
        tensor = torch.empty(self._shape, dtype=torch_dtype(self._dtype), device=device)
        return torch.nn.Parameter(tensor, self._trainable)

    def hollow(self) -> Any:
        owner: Any = self._waiting[1]
        if owner.fakes is None:
            return self._empty("meta")
        if id(self) not in owner.fakes:
            owner.fakes[id(self)] = self._empty(torch_hooks.default_device())
        return owner.fakes[id(self)]

    def store(self, make: Callable[[], Any] | None) -> None:
        with keras.device(torch_hooks.default_device()), torch.inference_mode(False):
            value = self._empty(torch_hooks.default_device()) if make is None else make()
            tensor = self._convert_to_tensor(value, self._dtype).detach()
            self.__dict__["_value"] = torch.nn.Parameter(tensor, self._trainable)

    @property
    def trainable(self) -> bool:
        return self._trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        self._trainable = value


def torch_dtype(name: str) -> Any:
    """Returns the type in which Keras holds one of its own."""
    with keras.device("meta"):
        return keras.ops.zeros((), name).dtype


class Parameters(DeferredWeights):
    """See `DeferredWeights`.

    Attributes:
        fakes: While a step runs without storage, what stands in for each variable, by its `id`.
    """

    deferred_class = _Unlisted

    def __init__(self, before_allocating: Callable[[], None], need_values: bool) -> None:
        super().__init__(before_allocating, need_values)
        self.fakes: dict[int, Any] | None = None
        self._unlisted: weakref.WeakSet[Any] = weakref.WeakSet()

    def allows_hollow(self) -> bool:
        return self.fakes is not None or torch_hooks.present_device() == "meta"

    def _is_on_the_models_device(self) -> bool:
        is_distributed = keras.distribution.distribution() is not None
        return torch_hooks.present_device() == torch_hooks.default_device() and not is_distributed

    def _can_place_later(self) -> bool:
        return self._is_on_the_models_device()

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        """Also puts off listing a layer's parameters, which would read them."""

        def unless_deferred(method: Callable[..., None]) -> Callable[..., None]:
            def list_now_or_later(layer: Any, *args: Any) -> None:
                if any(isinstance(one, Deferred) for one in args or layer.variables):
                    self._unlisted.add(layer)
                else:
                    method(layer, *args)

            return list_now_or_later

        def with_values(method: Callable[..., Any]) -> Callable[..., Any]:
            def allocate_first(*args: Any, **kwargs: Any) -> Any:
                if not self.allows_hollow():
                    self.allocate()
                return method(*args, **kwargs)

            return allocate_first

        wrappers = dict.fromkeys(_WAYS_TO_PARAMETERS, with_values)
        wrappers |= dict.fromkeys(("_post_build", "_post_track_variable"), unless_deferred)
        with contextlib.ExitStack() as hooks:
            for name, wrap in wrappers.items():
                hooks.enter_context(patched(TorchLayer, name, wrap(getattr(TorchLayer, name))))
            with super().deferring():
                yield

    def allocate(self) -> None:
        super().allocate()
        if not in_stateless_scope():  # There, a variable's value may be a stand-in.
            while self._unlisted:
                self._unlisted.pop()._track_variables()

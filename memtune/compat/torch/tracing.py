"""What estimating memory needs of PyTorch, and of Keras on it: a step that runs without storage."""

import contextlib
import logging
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import keras
import torch
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.backend.torch import random
from keras.src.backend.torch.layer import TorchLayer
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode

from memtune.compat import keras_tracing
from memtune.compat.torch import runtime
from memtune.core.patching import patched

# Every way from a module to its parameters leads through one of these.
_READ_PARAMETERS = ("named_modules", "state_dict", "_load_from_state_dict", "_apply")
_LIST_PARAMETERS = ("_post_build", "_post_track_variable")

# They are used in the user's own `build`, so one that is gone must raise here already.
operator.attrgetter(*_READ_PARAMETERS, *_LIST_PARAMETERS, "_track_variables")(TorchLayer)
_get_device = runtime.keras_module("core").get_device


class DeferredVariable(keras_tracing.Deferred):
    """A variable that reads as a tensor without storage, and is not yet a module's parameter."""

    def _empty(self, device: str) -> Any:
        tensor = torch.empty(self.shape, dtype=torch_dtype(self._dtype), device=device)
        return torch.nn.Parameter(tensor, self._trainable)

    def placeholder(self) -> Any:
        fakes = self.owner.fakes
        if fakes is None:
            return self._empty("meta")
        if id(self) not in fakes:
            fakes[id(self)] = self._empty(runtime.default_device())
        return fakes[id(self)]

    def store(self, make: Callable[[], Any] | None) -> None:
        with keras.device(runtime.default_device()), torch.inference_mode(False):
            value = self._empty(runtime.default_device()) if make is None else make()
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


def parameter_of(variable: Any) -> Any:
    """Returns the tensor that holds a variable's gradient. `value` may be a cast of it."""
    return variable._value


def version_of(tensor: Any) -> int:
    """Returns how often a tensor has been written to."""
    return int(tensor._version)


def present_device() -> str:
    """Returns where Keras puts tensors now."""
    return str(_get_device())


@contextlib.contextmanager
def listing_later(unlisted: Any, before_reading: Callable[[], None]) -> Iterator[None]:
    """Keeps layers from listing deferred variables as their parameters, which would read them.

    Args:
        unlisted: The set that such layers are added to, for `list_parameters`.
        before_reading: Called whenever PyTorch is about to read a layer's parameters.
    """

    def unless_deferred(method: Callable[..., None]) -> Callable[..., None]:
        def list_now_or_later(layer: Any, *args: Any) -> None:
            if any(isinstance(one, DeferredVariable) for one in args or layer.variables):
                unlisted.add(layer)
            else:
                method(layer, *args)

        return list_now_or_later

    def announced(method: Callable[..., Any]) -> Callable[..., Any]:
        def notify_and_read(*args: Any, **kwargs: Any) -> Any:
            before_reading()
            return method(*args, **kwargs)

        return notify_and_read

    wrappers = dict.fromkeys(_READ_PARAMETERS, announced)
    wrappers |= dict.fromkeys(_LIST_PARAMETERS, unless_deferred)
    with contextlib.ExitStack() as patches:
        for name, wrap in wrappers.items():
            patches.enter_context(patched(TorchLayer, name, wrap(getattr(TorchLayer, name))))
        yield


def list_parameters(unlisted: Any) -> None:
    """Has the layers that `listing_later` has collected list their parameters, if they can now."""
    while unlisted and not in_stateless_scope():  # There, a value may not be the variable's own.
        unlisted.pop()._track_variables()


@contextlib.contextmanager
def before_first_step(model: Any, notify: Callable[[Any], None]) -> Iterator[None]:
    """Has `fit` call `notify(batch)` before its first step."""
    make = model.make_train_function

    def make_and_pause(*args: Any, **kwargs: Any) -> None:
        make(*args, **kwargs)
        patches.enter_context(patched(model, "train_function", first_call))

    def first_call(batches: list[Any]) -> Any:
        patches.close()
        notify(batches[0])
        return model.train_function(batches)

    with contextlib.ExitStack() as patches:
        patches.enter_context(patched(model, "make_train_function", make_and_pause))
        yield


@contextlib.contextmanager
def without_values(
    model: Any, parameters: list[Any], as_array: Callable[[Any], Any]
) -> Iterator[None]:
    """Replaces the parts of a step that read values, which tensors without storage do not have.

    Args:
        parameters: Those whose gradients the step clears.
        as_array: Takes the place of `Tensor.numpy`.
    """

    def zero_grad(set_to_none: bool = True) -> None:
        for parameter in parameters:
            parameter.grad = None

    with (
        patched(random, "torch_seed_generator", lambda seed: None),
        patched(torch.Tensor, "numpy", lambda tensor, force=False: as_array(tensor)),
        patched(model, "zero_grad", zero_grad),
        # Metrics take little, and some have shapes that depend on the data.
        patched(model, "compute_metrics", lambda *args, **kwargs: {}),
    ):
        yield


def before_creating_variables(refuse: Callable[[], None]) -> AbstractContextManager[object]:
    """Calls `refuse`, which must raise, in place of creating any variable."""
    return patched(keras.Variable, "__init__", lambda *args, **kwargs: refuse())


def dispatch_mode() -> Any:
    """Returns the base class of modes that see every kernel."""
    return TorchDispatchMode


def fake_mode() -> Any:
    """Returns a mode in which tensors have shapes, types and devices, but no storage."""
    # It logs what it is about to raise; and its way out for unknown operators is to run them.
    logging.getLogger(fake_tensor.__name__).setLevel(logging.CRITICAL)
    return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


def as_fakes(tree: Any, mode: Any) -> Any:
    """Returns a structure in which each real tensor is replaced by one of a `fake_mode`."""

    def as_fake(tensor: Any) -> Any:
        is_fake = isinstance(tensor, torch._subclasses.fake_tensor.FakeTensor)
        return tensor if is_fake else mode.from_tensor(tensor)

    return torch.utils._pytree.tree_map_only(torch.Tensor, as_fake, tree)


def tensors_in(tree: Any) -> list[Any]:
    """Returns the tensors in a structure."""
    return [one for one in torch.utils._pytree.tree_leaves(tree) if isinstance(one, torch.Tensor)]


def needs_values(error: Exception) -> bool:
    """Tells whether a kernel has failed in a `fake_mode` because its inputs have no values."""
    kinds = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException
    return isinstance(error, kinds)


def reads_a_number(kernel: Any) -> bool:
    """Tells whether a kernel is the one behind `Tensor.item`."""
    return kernel is torch.ops.aten._local_scalar_dense.default


def autograd_node() -> Any:
    """Returns the node whose gradient is being worked out; `None` outside the backward pass."""
    return torch._C._current_autograd_node()

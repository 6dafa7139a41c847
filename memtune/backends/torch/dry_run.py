"""Keeping a step that runs without storage from changing the real run that follows it.

A tensor without storage that outlived the step would turn real work into none, and raise no error.
What Keras and PyTorch keep on their layers can be undone. What other code does cannot, since it may
fill a cache, draw random numbers or step a schedule. So that code is never entered.
"""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import keras

from memtune.backends.dataflow import Untraceable
from memtune.compat import keras_copying
from memtune.compat.torch import tracing

_LIBRARIES = frozenset(
    {"keras", "memtune", "ml_dtypes", "numpy", "optree", "sympy", "torch", "typing_extensions"}
    | {"tensorflow"}  # Once it is imported, Keras's preprocessing layers ask it if it is tracing.
    | sys.stdlib_module_names
)


class _OtherCode(BaseException):
    """Stops the step. It is no `Exception`, since Keras catches those around its fast kernels."""


def package_of(frame: FrameType) -> str:
    """Returns the name of the package whose code a frame runs."""
    return str(frame.f_globals.get("__name__")).partition(".")[0]


@contextlib.contextmanager
def watching_calls(libraries_only: bool, on_refusal: Callable[[], None]) -> Iterator[None]:
    """Runs a block, and calls `on_refusal` whenever one of PyTorch's own functions raises.

    Raises:
        Untraceable: With `libraries_only`, instead of entering any other code.
    """

    def watch(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_exception" and str(function.__module__).startswith("torch"):
            on_refusal()
        elif event == "call" and libraries_only and package_of(frame) not in _LIBRARIES:
            callers = {package_of(one) for one, _ in traceback.walk_stack(frame)}
            if "importlib" not in callers and not package_of(frame).startswith("namedtuple_"):
                raise _OtherCode(frame.f_code.co_qualname)

    if sys.getprofile() is not None:
        raise Untraceable("a profiler is running")
    sys.setprofile(watch)
    try:
        yield
    except _OtherCode as other:
        raise Untraceable(f"its step calls {other}, which must not run twice") from None
    finally:
        sys.setprofile(None)


def modules_of(model: Any) -> list[Any]:
    """Returns a model, its layers, and the modules of PyTorch's own that those wrap."""
    layers = keras_copying.all_layers(model)
    wrappers = [one for one in layers if isinstance(one, keras.layers.TorchModuleWrapper)]
    return [*layers, *(module for one in wrappers for module in one.module.modules())]


def holders_of(model: Any) -> list[Any]:
    """Returns those and its metrics: all that Python code may keep its state on."""
    metrics = (each for one in model.metrics for each in (one, *getattr(one, "metrics", ())))
    return [*modules_of(model), *metrics]


def saving_attributes(model: Any) -> Callable[[], None]:
    """Returns a function that undoes what Python code keeps on the model's layers."""
    held = [vars(owner) for owner in holders_of(model)]
    held += [one for each in held for one in each.values() if isinstance(one, list | dict)]
    copies = [(one, dict(one) if isinstance(one, dict) else list(one)) for one in held]

    def restore() -> None:
        for container, contents in copies:
            _put_back(container, contents)

    return restore


@contextlib.contextmanager
def left_as_found(model: Any) -> Iterator[None]:
    """Undoes what a step keeps on the model's layers, and lets it create no variable."""
    restore_attributes = saving_attributes(model)
    real = [one for one in model.weights if not isinstance(one, tracing.DeferredVariable)]
    gradients = [(weight, weight.grad) for weight in map(tracing.parameter_of, real)]

    def refuse() -> None:
        raise Untraceable("its step creates variables")

    try:
        with tracing.before_creating_variables(refuse):
            yield
    finally:
        restore_attributes()
        for weight, gradient in gradients:
            weight.grad = gradient


def _put_back(container: Any, contents: Any) -> None:
    if isinstance(container, list):
        list.__setitem__(container, slice(None), contents)
        return
    for key in container.keys() - contents.keys():
        del container[key]
    for key, value in contents.items():
        if key not in container or container[key] is not value:
            container[key] = value

"""Acting where Keras's callbacks get their model, and where models are saved and loaded."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras

from memtune.compat import versions
from memtune.core.patching import patched

_given: dict[tuple[int, str], object] = {}


@contextlib.contextmanager
def around_hook(kind: type, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Turns each call of a class's public method into `wrapper(method, instance, *args)`."""
    method = getattr(kind, name)

    @functools.wraps(method)
    def wrapped(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(method, instance, *args, **kwargs)

    with patched(kind, name, wrapped):
        yield


@contextlib.contextmanager
def around_saving(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Turns `save` and `save_weights` into `wrapper(save, model, path)`, with `save(path)`."""

    def with_path(method: Any, model: Any, /, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(lambda path: method(model, path, *args, **kwargs), model, filepath)

    with (
        around_hook(keras.Model, "save", with_path),
        around_hook(keras.Model, "save_weights", with_path),
    ):
        yield


@contextlib.contextmanager
def loading_from(choose: Callable[[Any], Any]) -> Iterator[None]:
    """Has `load_weights` and `load_model` read the path that `choose` returns for theirs."""

    def load_weights(method: Any, model: Any, /, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        return method(model, choose(filepath), *args, **kwargs)

    def load_model(load: Any, /, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        return load(choose(filepath), *args, **kwargs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(around_hook(keras.Model, "load_weights", load_weights))
        for module, name, loader in _loaders():
            stack.enter_context(patched(module, name, functools.partial(load_model, loader)))
        yield


@versions.needed_to(versions.RUNNING)
def _loaders() -> list[tuple[Any, str, Any]]:
    """Programs import `load_model` by name, so only what it calls can be replaced."""
    from keras.src.legacy.saving import legacy_h5_format as h5
    from keras.src.saving import saving_lib

    places = (saving_lib, "load_model"), (h5, "load_model_from_hdf5")
    return [(module, name, getattr(module, name)) for module, name in places]


@contextlib.contextmanager
def setting(callback: Any, name: str, value: object) -> Iterator[None]:
    """Gives one of a callback's attributes another value within a block."""
    key = id(callback), name
    with contextlib.ExitStack() as stack:
        if key not in _given:
            _given[key] = getattr(callback, name)
            stack.callback(_given.pop, key)
        stack.enter_context(patched(callback, name, value))
        yield


def as_given(callback: Any, name: str, value: object) -> object:
    """Returns an attribute's value, or the user's own if `setting` has replaced that for now."""
    return _given.get((id(callback), name), value)

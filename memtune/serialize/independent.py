"""Building a model in the caller's process that shares nothing with the objects it was built on.

A trial builds on copies of the layers that were made outside `build`, such as a pretrained base.
Here `build` gets the user's own. So the model is copied as it would be for a trial, and whatever
`build` did to the user's layers, such as freezing some, is undone.
"""

import collections
import gc
import io
import pickle
import sys
import types
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import keras
import numpy as np

from memtune.backends import cleanup
from memtune.errors import TransferError
from memtune.process import plain
from memtune.serialize import keras_objects, object_paths, pickling, shared_arrays
from memtune.serialize.pickling import Workarounds

T = TypeVar("T")

_WITH_WEIGHTS = (keras.Layer, keras.Optimizer, keras.Variable)


def build(make: Callable[[], T]) -> T:
    """Returns what `make` does, or a copy if that is a model with parts that existed before."""
    cleanup.unfreeze()
    earlier = {id(one): one for one in gc.get_objects() if issubclass(type(one), _WITH_WEIGHTS)}
    put_back = _snapshot(earlier.values())
    model = make()
    parts = keras_objects.parts_of(model) if isinstance(model, keras.Model) else []
    if not any(id(part) in earlier for part in parts):
        return model
    new = [one for one in parts if isinstance(one, keras.Variable) and id(one) not in earlier]
    try:
        copy: T = _copy(model, [one.value for one in new])
    except TransferError as error:
        names = [part.name for part in parts if id(part) in earlier]
        warnings.warn(
            f"This model shares {names[0]} with your own objects and with the other trials' "
            f"models, and loading one changes them all, because {error}. Create {names[0]} inside "
            "build, or load one model at a time.",
            stacklevel=2,
        )
        return model
    put_back()
    return copy


def _snapshot(roots: Iterable[object]) -> Callable[[], None]:
    """Returns a function that gives Keras's objects their present attributes again."""
    held: dict[int, tuple[Any, Any]] = {}
    flags = []
    stack: list[Any] = list(roots)
    while stack:
        value = stack.pop()
        kind = type(value)
        if id(value) in held:
            continue
        if issubclass(kind, dict):
            held[id(value)] = value, dict(value)
            stack += held[id(value)][1].values()
        elif issubclass(kind, list | set | tuple):
            held[id(value)] = value, list(value)
            stack += held[id(value)][1]
        elif "keras" in plain.packages_of(kind) or _is_torch_module(kind):
            stack.append(getattr(value, "__dict__", None))
            if issubclass(kind, keras.Variable) and id(vars(value)) not in held:
                flags.append((value, getattr(value, "trainable", None)))

    def put_back() -> None:
        for variable, was_trainable in flags:  # The setter updates the backend's variable too.
            if variable.trainable != was_trainable:
                variable.trainable = was_trainable
        for container, contents in held.values():
            _refill(container, contents)

    return put_back


def _is_torch_module(kind: type) -> bool:
    return "torch" in sys.modules and issubclass(kind, sys.modules["torch"].nn.Module)


def _refill(container: Any, contents: Any) -> None:
    """Bypasses the methods of Keras's own containers, which refuse once a layer is built."""
    if isinstance(container, list):
        list.__setitem__(container, slice(None), contents)
    elif isinstance(container, dict | set):
        kinds: tuple[Any, ...] = (collections.OrderedDict, dict, set)
        base = next(one for one in kinds if isinstance(container, one))
        base.clear(container)
        base.update(container, contents)


def _copy(model: object, moved: list[object]) -> Any:
    """Copies a model, but for the objects in `moved`, which the copy takes over.

    Raises:
        TransferError: With a clause that names what cannot be copied.
    """
    workarounds, kept = Workarounds(), {id(one): one for one in moved}
    while True:
        copier = _Copier(workarounds, kept)
        try:
            copier.add(model)
            unpickler = _Loader(io.BytesIO(copier.finish()[0]))
            unpickler.kept = kept
            return pickling.load(unpickler)[0]
        except Exception as error:
            found = object_paths.find({"model": model}, copier.recent)
            if found and found.value is copier.recent[-1] and not _is_of_backend(found.value):
                kept[id(found.value)] = found.value  # Such as a lock or a file.
            elif not workarounds.add_layer(found):
                raise TransferError(
                    f"{found.path if found else 'it'} cannot be copied ({error})"
                ) from error


def _is_of_backend(value: object) -> bool:
    return bool(plain.packages_of(type(value)) & plain.BACKEND_PACKAGES)


class _Copier(pickling.Pickler):
    """Leaves code, data and the tuner's objects shared, and copies the rest."""

    def __init__(self, workarounds: Workarounds, kept: dict[int, object]) -> None:
        super().__init__(workarounds)
        self._kept = kept

    def persistent_id(self, value: Any) -> int | None:
        is_plain_function = isinstance(value, types.FunctionType) and not value.__closure__
        if (
            is_plain_function
            or isinstance(value, type | types.ModuleType | types.CodeType | types.GeneratorType)
            or shared_arrays.is_large_array(value)
            or "keras_tuner" in plain.packages_of(type(value))
            or type(value).__name__.endswith("Strategy")
        ):
            self._kept[id(value)] = value
        return id(value) if id(value) in self._kept else None

    def once(self, source: object, make: Callable[[], T], version: object = None) -> T:
        result: Any = make()
        own: T = np.array(result) if isinstance(result, np.ndarray) else result  # type: ignore[assignment]
        return own

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType):  # Its closure may refer to the model's layers.
            self._kept[id(value.__globals__)] = value.__globals__
            parts = value.__code__, value.__globals__, value.__name__, value.__defaults__
            more = {
                name: getattr(value, name)
                for name in ("__kwdefaults__", "__qualname__", "__module__")
            }
            return types.FunctionType, (*parts, value.__closure__), (vars(value), more)
        if isinstance(value, types.CellType):
            return types.CellType, (), (None, _contents_of(value))
        return super().reducer_override(value)


def _contents_of(cell: Any) -> dict[str, object]:
    try:
        return {"cell_contents": cell.cell_contents}
    except ValueError:  # It is not assigned yet.
        return {}


class _Loader(pickle.Unpickler):
    kept: dict[int, object]

    def persistent_load(self, key: int) -> object:
        return self.kept[key]

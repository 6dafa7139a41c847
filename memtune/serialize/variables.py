"""The places where the user's code keeps values: how each is read in a trial, and written here.

An object has some `Part`s, each one level deep. What is in them may have parts of its own. An
object without any is only ever compared as a whole, by its `digest`.
"""

import argparse
import collections
import contextlib
import datetime
import enum
import functools
import itertools
import numbers
import operator
import pathlib
import pickle
import types
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import xxhash

from memtune.compat import keras_copying, keras_files
from memtune.process import plain
from memtune.serialize import generators, keras_objects, own_code, shared_arrays
from memtune.serialize.per_class import per_class

_CONSTANTS = (
    *(types.NoneType, numbers.Number, str, bytes, range, np.number, np.bool_, np.dtype, enum.Enum),
    *(datetime.date, datetime.time, datetime.timedelta, np.datetime64, pathlib.PurePath, uuid.UUID),
)
_SIMPLE = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
# Models, datasets and their like change whenever they are used.
_NOT_LOOKED_INTO = plain.BACKEND_PACKAGES | {"keras_tuner", "memtune"}
_SET_FOR_EACH_RUN = ("oracle", "directory", "project_name")
_SET_BY_KERAS = ("params", "validation_data")


class Part(enum.Enum):
    """One way in which an object holds values. All but the last two are read as a dict."""

    GLOBALS = enum.auto()
    ATTRIBUTES = enum.auto()
    CLOSURE = enum.auto()
    ITEMS = enum.auto()
    ELEMENTS = enum.auto()
    STATE = enum.auto()


class Absent(enum.Enum):
    """Stands for the value of a name that has none."""

    ABSENT = enum.auto()


ABSENT = Absent.ABSENT


@per_class
def is_constant(kind: type) -> bool:
    """Tells whether the objects of a class cannot change."""
    return issubclass(kind, _CONSTANTS)


@per_class
def is_searcher(kind: type) -> bool:
    """Tells the class of a tuner or a hypermodel."""
    names = {one.__name__ for one in kind.__mro__ if str(one.__module__).startswith("keras_tuner.")}
    return bool(names & {"BaseTuner", "HyperModel"})


@per_class
def parts_of(kind: type) -> tuple[Part, ...]:
    """Returns the parts that the objects of a class have, unless they are code."""
    is_own, packages = own_code.is_sent(kind), plain.packages_of(kind)
    is_callback = issubclass(kind, keras.callbacks.Callback)
    if is_searcher(kind) or kind is keras.callbacks.History or (is_callback and is_own):
        return (Part.ATTRIBUTES,)
    if packages & {*_NOT_LOOKED_INTO, "numpy", "pandas", "random"} or issubclass(kind, _CODE):
        return ()
    parts = (Part.ATTRIBUTES,) if is_own or issubclass(kind, _SIMPLE) else ()
    if issubclass(kind, dict):
        return (Part.ITEMS, *parts)
    is_collection = issubclass(kind, list | set | collections.deque | bytearray)
    return (Part.ELEMENTS, *parts) if is_collection else parts


def fixed_contents(value: Any) -> Any:
    """Returns what is in a value that holds others, but cannot itself change; or else `None`."""
    if isinstance(value, tuple | frozenset):
        return value
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    is_method = isinstance(value, types.MethodType | types.BuiltinMethodType)
    return [value.__self__] if is_method else None


def read(owner: Any, part: Part) -> Any:
    """Returns a shallow copy of one part of an object."""
    if part is Part.ELEMENTS:
        return list(owner)
    if part is Part.ITEMS:
        return dict(owner.items())
    if part is Part.CLOSURE:
        found = {"__defaults__": owner.__defaults__, "__kwdefaults__": owner.__kwdefaults__}
        for name, cell in zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It is not assigned yet.
                found[name] = cell.cell_contents
        return found
    found = dict(owner) if part is Part.GLOBALS else _attributes(owner)
    return {
        name: value
        for name, value in found.items()
        if not own_code.is_special(name) and not issubclass(type(value), types.ModuleType)
    }


def _attributes(owner: Any) -> dict[str, Any]:
    kind: type = type(owner)
    found = dict(vars(owner)) if kind.__dictoffset__ else {}
    for name, slot in _slots(kind).items():
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(owner)
    if issubclass(kind, keras.callbacks.Callback):
        names = (name for name in found if _is_users_in_callback(kind, name))
        return {name: keras_files.as_given(owner, name, found[name]) for name in names}
    if "oracle" in found and is_searcher(kind):
        return {name: value for name, value in found.items() if name not in _SET_FOR_EACH_RUN}
    return found


@functools.cache
def _is_users_in_callback(kind: type, name: str) -> bool:
    """What Keras's own callbacks keep, other than a `History`, belongs to one `fit`."""
    own = [base for base in kind.__mro__ if own_code.is_sent(base)]
    others = set(kind.__mro__) - {*own, *keras.callbacks.History.__mro__}
    if not others and name[0] != "_" and name not in _SET_BY_KERAS:
        return True
    members = (member for base in own for member in vars(base).values())
    return name in own_code.names_stored(members, "STORE_ATTR")


@per_class
def _slots(kind: type) -> dict[str, Any]:
    members = (vars(base).items() for base in kind.__mro__ if "__slots__" in vars(base))
    found = itertools.chain.from_iterable(members)
    return {name: one for name, one in found if isinstance(one, types.MemberDescriptorType)}


def write(owner: Any, part: Part, key: Any, value: Any) -> None:
    """Changes one of the caller's objects in place.

    Args:
        key: For `ELEMENTS`, whether `value` is added to them. For `ITEMS`, `ABSENT` replaces all.
    """
    if part is Part.STATE:
        _restore(owner, value)
    elif part is Part.ELEMENTS:
        if not key:
            owner.clear()
        (owner.update if isinstance(owner, set) else owner.extend)(value)
    elif key is ABSENT:
        owner.clear()
        for name, item in value.items():
            owner[name] = item
    elif part is Part.CLOSURE and not own_code.is_special(key):
        cell = owner.__closure__[owner.__code__.co_freevars.index(key)]
        _set_attribute(cell, "cell_contents", value)
    elif part in (Part.CLOSURE, Part.ATTRIBUTES):
        _set_attribute(owner, key, value)
    elif value is ABSENT:
        owner.pop(key, None)
    else:
        owner[key] = value


def _set_attribute(owner: Any, name: str, value: Any) -> None:
    """The class's own `__setattr__` has already run, in the trial."""
    base: Any = type if isinstance(owner, type) else object
    if value is not ABSENT:
        base.__setattr__(owner, name, value)
    else:
        with contextlib.suppress(AttributeError):
            base.__delattr__(owner, name)


def state_of(value: Any) -> Any:
    """Returns what `write` needs to make the original of an object without parts like this copy.

    Raises:
        pickle.PicklingError: If there is no way to.
    """
    if isinstance(value, np.ndarray):
        return value[...]
    if isinstance(value, itertools.count):
        return repr(value)
    if isinstance(value, Iterator) and operator.length_hint(value, -1) >= 0:
        return operator.length_hint(value)
    if hasattr(value, "__setstate__") and not isinstance(value, Iterator):
        return value.__getstate__()
    raise pickle.PicklingError(f"{type(value).__name__} is not plain data")


def _restore(value: Any, state: Any) -> None:
    if isinstance(value, np.ndarray):
        value[...] = state
    elif isinstance(value, Iterator):
        for _ in range(_steps_to(value, state)):
            next(value)
    else:
        value.__setstate__(state)


def _steps_to(iterator: Iterator[Any], state: Any) -> int:
    if not isinstance(iterator, itertools.count):
        return operator.length_hint(iterator) - int(state)
    # Only its text, such as "count(3, 2)", tells where it is.
    (start, *step), (end, *_) = (one[6:-1].split(",") for one in (repr(iterator), state))
    return round((float(end) - float(start)) / float(step[0] if step else 1))


def is_data(value: object) -> bool:
    """Tells an array or a table."""
    return not is_constant(type(value)) and bool(
        plain.packages_of(type(value)) & {"numpy", "pandas"}
    )


class _Digester(pickle.Pickler):
    """Pickles only for comparison, so code and models can be reduced to their `id`."""

    def __init__(self, write: Callable[[bytes], None], is_untouched: bool) -> None:
        super().__init__(types.SimpleNamespace(write=write), pickle.HIGHEST_PROTOCOL)
        self._is_untouched = is_untouched

    def reducer_override(self, value: Any) -> Any:
        if value is int or value is tuple:  # The reductions below are made of these.
            return NotImplemented
        if shared_arrays.is_large_array(value):
            return tuple, ([shared_arrays.describe(value, self._is_untouched)],)
        if isinstance(value, itertools.count):
            return tuple, (repr(value),)
        if has_digest(type(value)):
            with contextlib.suppress(Exception):
                if not isinstance(parts := value.__reduce_ex__(pickle.HIGHEST_PROTOCOL), str):
                    return tuple, parts[1], *parts[2:5]
        return int, (id(value),)


@per_class
def has_digest(kind: type) -> bool:
    """Tells whether a change to an object of this class shows in its `digest`."""
    is_opaque = issubclass(kind, _CODE) or generators.are_generators(kind)
    return not is_opaque and not plain.packages_of(kind) & _NOT_LOOKED_INTO


def digest(value: object, is_untouched: bool = False) -> bytes | None:
    """Returns a checksum of all that is in a value.

    Args:
        is_untouched: See `shared_arrays.describe`.
    """
    total = xxhash.xxh3_128()
    try:
        _Digester(total.update, is_untouched).dump(value)
    except (pickle.PicklingError, RecursionError, RuntimeError):  # Too deep, or in another thread.
        return None
    return total.digest()


def can_learn(value: object) -> bool:
    """Tells a backend's object that training or adapting changes."""
    if not plain.packages_of(type(value)) & plain.BACKEND_PACKAGES or plain.is_tensor(value):
        return False
    names = ("weights", "assign", "parameters", "fit", "fit_on_texts")
    return any(hasattr(type(value), name) for name in names)


def learned_by(value: Any) -> list[Any]:
    """Returns what such an object has learned, in a form that another process can compare."""
    if hasattr(value, "assign"):
        return keras_objects.checksums([value])
    if not isinstance(value, keras.Layer):
        if hasattr(value, "parameters"):
            return keras_objects.checksums(value.parameters())
        return [repr(getattr(value, name, None)) for name in ("document_count", "mean", "std")]
    layers = keras_copying.all_layers(value)
    sizes = [int(one.vocabulary_size()) for one in layers if hasattr(one, "vocabulary_size")]
    bins = [repr(getattr(one, "bin_boundaries", None)) for one in layers]
    return [*keras_objects.checksums(value.weights), *sizes, *bins]

"""Noticing what a task has changed in its copies of the caller's objects."""

import contextlib
import pickle
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import keras
import xxhash

from memtune.process import measured, plain
from memtune.serialize import generators, own_code, shared_arrays

Key = TypeVar("Key")

# Models, datasets and their like change whenever they are used.
_NOT_LOOKED_INTO = plain.BACKEND_PACKAGES | {"keras_tuner", "memtune"}
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_SET_BY_KERAS = ("params", "validation_data")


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
        if _collects_results(value):
            own = {name: one for name, one in vars(value).items() if name not in _SET_BY_KERAS}
            return tuple, ((),), {name: one for name, one in own.items() if name[0] != "_"}
        is_opaque = isinstance(value, _CODE) or generators.is_generator(value)
        if not is_opaque and not plain.packages_of(type(value)) & _NOT_LOOKED_INTO:
            with contextlib.suppress(Exception):
                if not isinstance(parts := value.__reduce_ex__(pickle.HIGHEST_PROTOCOL), str):
                    return tuple, parts[1], *parts[2:5]
        return int, (id(value),)


def _collects_results(value: object) -> bool:
    is_own = isinstance(value, keras.callbacks.Callback) and own_code.is_sent(type(value))
    return is_own or isinstance(value, keras.callbacks.History)


def _digest(value: object, is_untouched: bool) -> bytes | None:
    total = xxhash.xxh3_128()
    try:
        _Digester(total.update, is_untouched).dump(value)
    except (pickle.PicklingError, RecursionError, RuntimeError):  # Too deep, or in another thread.
        return None
    return total.digest()


class Watch(Generic[Key]):
    """Remembers a checksum of some variables, to tell later which have changed.

    Args:
        read: Returns their present values.
    """

    def __init__(self, read: Callable[[], Mapping[Key, Any]]) -> None:
        self._read = read
        self._digests: dict[Key, bytes | None] = {}
        self.add_new()

    def add_new(self) -> None:
        """Starts to watch the variables that it does not know yet."""
        with measured.uncounted():
            new = {name: one for name, one in self._read().items() if name not in self._digests}
            self._digests |= _digests(new, is_untouched=True)

    def changed(self) -> dict[Key, Any]:
        """Returns the present values of the watched variables that have changed."""
        values = {name: one for name, one in self._read().items() if name in self._digests}
        now = _digests(values, is_untouched=False)
        return {name: one for name, one in values.items() if now[name] != self._digests[name]}


def _digests(values: Mapping[Key, Any], is_untouched: bool) -> dict[Key, bytes | None]:
    distinct = {id(value): value for value in values.values()}
    by_id = {key: _digest(value, is_untouched) for key, value in distinct.items()}
    return {name: by_id[id(value)] for name, value in values.items()}


def variables_of(code: list[Any], arguments: Mapping[str, Any]) -> dict[tuple[str, int], Any]:
    """Returns the user's globals, what the user's functions and classes hold, and the arguments.

    Each key is a name that the user would know, and what tells two of one name apart.
    """
    owners = (*own_code.stand_ins(), *code)
    found = {(name, id(owner)): value for owner in owners for name, value in _held_by(owner)}
    for name, value in arguments.items():
        if isinstance(value, tuple | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            found |= {(f"{name}[{key!r}]", 0): item for key, item in items}
        else:
            found[name, 0] = value
    return found


def _held_by(owner: Any) -> Iterator[tuple[str, Any]]:
    title = "" if owner.__name__ == "__main__" else f"{owner.__name__}."
    for name, value in list(vars(owner).items()):
        if not own_code.is_special(name):
            yield title + name, value
    if isinstance(owner, types.FunctionType):
        yield from own_code.closure_of(owner).items()
        defaults = owner.__defaults__, owner.__kwdefaults__
        yield f"a default argument of {owner.__qualname__}", defaults

"""Finding the path to an object that cannot be pickled, so that an error can name it."""

import collections
import dataclasses
import functools
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from memtune.serialize import keras_objects, own_code

_MOST_OBJECTS = 200_000


@dataclass(frozen=True)
class ObjectPath:
    """The path to an object.

    Attributes:
        path: As a user would write it, such as ``kwargs['callbacks'][0].file``.
        module: The last of the user's importable modules whose globals the path leads through.
        layer: The last Keras layer that it leads through.
    """

    value: Any
    path: str
    module: str | None = None
    layer: Any = None


def find(
    roots: Mapping[str, object], suspects: Sequence[object], skipped: type = types.NoneType
) -> ObjectPath | None:
    """Returns the shortest path to the last of `suspects` that can be reached from `roots`.

    Args:
        skipped: The path leads through no instance of this class.
    """
    paths = {id(value): ObjectPath(value, name) for name, value in roots.items()}
    queue = collections.deque(paths.values())
    while queue and id(suspects[-1]) not in paths and len(paths) < _MOST_OBJECTS:
        here = queue.popleft()
        layer = here.value if keras_objects.is_layer(here.value) else here.layer
        for step in _steps(here):
            if id(step.value) not in paths and not isinstance(
                step.value, (str, int, float, skipped)
            ):
                paths[id(step.value)] = dataclasses.replace(step, layer=layer)
                queue.append(paths[id(step.value)])
    return next((paths[id(value)] for value in reversed(suspects) if id(value) in paths), None)


def _steps(start: ObjectPath) -> Iterator[ObjectPath]:
    value, path, module = start.value, start.path, start.module
    if isinstance(value, dict):
        yield from (ObjectPath(item, f"{path}[{key!r}]", module) for key, item in value.items())
    elif isinstance(value, list | tuple | set | collections.deque):
        yield from (
            ObjectPath(item, f"{path}[{index}]", module) for index, item in enumerate(value)
        )
    elif isinstance(value, types.FunctionType):
        yield from _function_steps(value, module)
    elif isinstance(value, types.MethodType):
        yield from (ObjectPath(part, path, module) for part in (value.__self__, value.__func__))
    elif isinstance(value, functools.partial):
        for name in ("func", "args", "keywords"):
            yield ObjectPath(getattr(value, name), f"{path}.{name}", module)
    elif isinstance(value, types.ModuleType):
        if own_code.is_own(value):
            yield from _attributes(value, value.__name__, _importable(value.__name__) or module)
    elif isinstance(value, type):
        if _is_pickled_by_value(value):
            owner = _importable(value.__module__) if "<locals>" not in value.__qualname__ else None
            yield from _attributes(value, value.__name__, owner or module)
            yield from (ObjectPath(base, path, module) for base in value.__bases__)
    else:
        yield ObjectPath(type(value), path, module)
        yield from _attributes(value, path, module)


def _attributes(owner: object, path: str, module: str | None) -> Iterator[ObjectPath]:
    for name, item in getattr(owner, "__dict__", {}).items():
        if isinstance(item, types.FunctionType) or not own_code.is_special(name):
            yield ObjectPath(item, f"{path}.{name}", module)


def _function_steps(function: types.FunctionType, module: str | None) -> Iterator[ObjectPath]:
    if not _is_pickled_by_value(function):
        return
    user = f"(used by {function.__qualname__})"
    for name, value in own_code.closure_of(function).items():
        yield ObjectPath(value, f"{name} {user}", module)
    yield ObjectPath(function.__defaults__, f"{function.__qualname__}.__defaults__", module)
    owner = _importable(function.__globals__.get("__name__", "")) or module
    for name in own_code.names_in(function.__code__) & function.__globals__.keys():
        yield ObjectPath(function.__globals__[name], f"{name} {user}", owner)
    for home, name in own_code.looked_up_by(function):
        yield ObjectPath(vars(home)[name], f"{name} {user}", _importable(home.__name__) or owner)


def _is_pickled_by_value(value: type | types.FunctionType) -> bool:
    module = sys.modules.get(value.__module__)
    return module is None or own_code.is_own(module) or "<" in value.__qualname__


def _importable(name: str) -> str | None:
    module = sys.modules.get(name)
    return name if name != "__main__" and module and own_code.is_own(module) else None

"""Finding the changes that the user's code has made to installed libraries.

A trial imports each library afresh, and then gets the present value of these attributes:

* any that the user's source assigns to, as in ``ImageFile.LOAD_TRUNCATED_IMAGES = True``;
* any that holds one of the user's functions or classes, or a mock, however it got there.
"""

import ast
import collections
import functools
import linecache
import sys
import types
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from memtune.serialize import own_code

# A trial has streams, hooks and warning filters of its own.
_NOT_SENT = ("sys", "warnings", "memtune")
_WRAPPERS = (staticmethod, classmethod, property, functools.partial, functools.partialmethod)


@dataclass(frozen=True)
class Patch:
    """An attribute of a library's module or class."""

    owner: Any
    name: str

    def __str__(self) -> str:
        is_class = isinstance(self.owner, type)
        home = f"{self.owner.__module__}.{self.owner.__qualname__}" if is_class else ""
        return f"{home or self.owner.__name__}.{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling it makes the change."""
        return setattr, (self.owner, self.name, vars(self.owner)[self.name])

    @property
    def exists(self) -> bool:
        """Whether the attribute is still there."""
        return self.name in vars(self.owner)


class _Seen(NamedTuple):
    """What the last scan found in a module or class. Scanning all of them takes 0.2 s."""

    owner: object  # Held so that nothing else takes its `id`.
    mark: int
    names: tuple[str, ...]
    classes: tuple[type, ...]


_seen: dict[int, _Seen] = {}


def find() -> list[Patch]:
    """Returns the attributes of libraries that the user's code may have changed."""
    own = own_code.loaded_modules()
    libraries = {
        name: module
        for name, module in list(sys.modules.items())
        if name not in own and _is_module(module) and name.partition(".")[0] not in _NOT_SENT
    }
    found = [*_assigned(own, libraries), *_holding_own_code(own, libraries)]
    return [patch for patch in dict.fromkeys(found) if _is_in(patch.owner, libraries)]


def _is_module(value: object) -> bool:
    return issubclass(type(value), types.ModuleType)  # `isinstance` would load a lazy module.


def _is_in(owner: Any, libraries: Mapping[str, types.ModuleType]) -> bool:
    if issubclass(type(owner), type):
        home = libraries.get(owner.__module__)
        return home is not None and vars(home).get(owner.__qualname__) is owner
    return _is_module(owner) and libraries.get(owner.__name__) is owner


def _assigned(
    own: Mapping[str, types.ModuleType], libraries: Mapping[str, types.ModuleType]
) -> Iterator[Patch]:
    sources = [(one, linecache.getlines(vars(one).get("__file__") or "")) for one in own.values()]
    if (main := own.get("__main__")) and "In" in vars(main):  # A notebook's cells.
        sources += [(main, [cell]) for cell in main.In if isinstance(cell, str)]
    for module, lines in sources:
        for first, *path, name in _targets("".join(lines)):
            for owner in (vars(module).get(first), libraries.get(first)):
                for step in path:
                    owner = getattr(owner, step, None) if _is_module(owner) else None
                if _is_in(owner, libraries):
                    yield Patch(owner, name)


@functools.lru_cache(maxsize=4096)
def _targets(source: str) -> list[list[str]]:
    """Returns the parts of each dotted name that some code assigns to."""
    try:
        with warnings.catch_warnings(action="ignore"):  # They were shown when it was compiled.
            nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:  # A cell that never ran.
        return []
    stored = (one for one in nodes if isinstance(one, ast.Attribute) and type(one.ctx) is ast.Store)
    targets = [ast.unparse(node).split(".") for node in stored]
    imported = collections.defaultdict(list)  # A name that a function imports is not a global.
    for node in (one for one in nodes if isinstance(one, ast.Import | ast.ImportFrom)):
        package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            imported[alias.asname or alias.name].append((package + alias.name).split("."))
    return targets + [[*path, *rest] for first, *rest in targets for path in imported[first]]


def _holding_own_code(
    own: Mapping[str, types.ModuleType], libraries: Mapping[str, types.ModuleType]
) -> list[Patch]:
    namespaces = {id(vars(module)) for module in own.values()}

    def is_own(value: Any) -> bool:
        kind = type(value)
        if kind is types.FunctionType:
            return id(value.__globals__) in namespaces
        if kind in _WRAPPERS:
            parts = (getattr(value, name, None) for name in ("__func__", "fget", "func"))
            return any(map(is_own, parts))
        if issubclass(kind, type):
            return value.__module__ in own
        return kind.__module__ == "unittest.mock" and kind.__name__.endswith("Mock")

    found: list[Patch] = []
    owners: list[Any] = list(libraries.values())
    for owner in owners:
        mark = sum(map(id, vars(owner).values()))
        if id(owner) not in _seen or _seen[id(owner)].mark != mark:
            values = dict(vars(owner))
            names = [name for name, value in values.items() if is_own(value)]
            classes = (one for one in values.values() if issubclass(type(one), type))
            defined = [one for one in classes if libraries.get(one.__module__) is owner]
            _seen[id(owner)] = _Seen(owner, mark, tuple(names), tuple(defined))
        seen = _seen[id(owner)]
        found += [Patch(owner, name) for name in seen.names]
        owners += seen.classes
    return found

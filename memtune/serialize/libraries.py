"""Describing the installed libraries as they are in this process.

Two processes that have imported a library describe it alike, unless something has patched it in one
of them. A description leaves out what is plainly the library's own, which is nearly everything.
"""

import enum
import functools
import marshal
import pathlib
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import xxhash

from memtune.serialize import own_code
from memtune.serialize.per_class import per_class

# Each process has its own of these, and of what they do to other libraries.
_OF_THE_PROCESS = frozenset(
    {
        *("memtune", "sys", "warnings", "importlib", "site", "threading", "multiprocessing"),
        *("IPython", "ipykernel", "matplotlib_inline", "debugpy", "pydevd", "ray", "coverage"),
        *("pytest", "_pytest", "xdist", "hypothesis", "mlflow"),
    }
)
_WRAPPERS = (staticmethod, classmethod, property, functools.partial, functools.partialmethod)
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, types.MethodType, *_WRAPPERS)
_SINGLE = frozenset({types.NoneType, bool, int, float, complex, str, bytes})
_CONTAINERS = (tuple, frozenset, list, set, dict)
_LONGEST = 256


class Code(NamedTuple):
    """Describes a function or a class by where it was defined."""

    module: str
    name: str

    @property
    def package(self) -> str:
        """The library that it is from."""
        return self.module.partition(".")[0]


class Setting(NamedTuple):
    """Describes a simple value by its type, and by the text of each thing in it."""

    kind: str
    contents: tuple[str, ...]


class _Scan(NamedTuple):
    """What the last look at a module or class found. Looking at all of them takes 0.3 s."""

    owner: object  # Held so that nothing else takes its `id`.
    mark: int
    described: dict[str, Code | Setting]
    digest: int
    containers: tuple[Any, ...]
    classes: tuple[type, ...]
    own: tuple[str, ...]


_scans: dict[int, _Scan] = {}


def is_of_the_process(module: str) -> bool:
    """Tells a module whose state and whose patches are never sent."""
    return module.partition(".")[0] in _OF_THE_PROCESS or module.startswith("google.colab")


def is_mock(kind: type) -> bool:
    """Tells the class of a mock."""
    return kind.__module__ == "unittest.mock" and kind.__name__.endswith("Mock")


def loaded(names: Iterable[str] | None = None) -> dict[str, types.ModuleType]:
    """Returns the modules of libraries that this process has imported, or those of some names."""
    found = (
        (name, sys.modules.get(name)) for name in list(sys.modules if names is None else names)
    )
    return {
        name: module
        for name, module in found
        # `isinstance` would load a lazy module.
        if module is not None
        and issubclass(type(module), types.ModuleType)
        and vars(module).get("__name__") == name
        and not is_of_the_process(name)
        and name not in ("posix", "nt")  # They hold the environment, which a trial has set.
        and not own_code.is_own(module)
    }


class Library:
    """One module of a library, with the classes that it defines.

    Args:
        own: The user's modules. What is from them is not described, but listed in `own_attributes`.
    """

    def __init__(self, module: types.ModuleType, own: Mapping[str, object]) -> None:
        first = _scan(module, module.__name__, own)
        self._scans = [first, *(_scan(one, module.__name__, own) for one in first.classes)]

    def digest(self) -> int:
        """Returns a checksum of the description."""
        return sum(scan.digest for scan in self._scans)

    def owners(self) -> dict[str, tuple[Any, dict[str, Code | Setting]]]:
        """Returns the module and each class with its description, by the class's name or ""."""
        first, *classes = self._scans
        named = {"": first} | {
            vars(type)["__qualname__"].__get__(one.owner): one for one in classes
        }
        return {name: (scan.owner, scan.described) for name, scan in named.items()}

    def own_attributes(self) -> list[tuple[Any, str]]:
        """Returns the attributes that hold the user's functions, classes or objects, or a mock."""
        return [(scan.owner, name) for scan in self._scans for name in scan.own]


def _mark(values: Iterable[Any], containers: Iterable[Any]) -> int:
    mark = sum(map(id, values))
    for one in containers:
        mark += sum(map(id, one.values() if type(one) is dict else one))
    return mark


@per_class
def _category(kind: type) -> str:
    if kind in _SINGLE or kind in _CONTAINERS or issubclass(kind, enum.Enum | pathlib.PurePath):
        return "setting"
    if is_mock(kind):
        return "mock"
    is_code = kind in _FUNCTIONS or issubclass(kind, type)
    return "code" if is_code or kind.__name__.endswith("FunctionWrapper") else "object"


def _scan(owner: Any, home: str, own: Mapping[str, object]) -> _Scan:
    known, values = _scans.get(id(owner)), dict(vars(owner))
    if known and known.mark == _mark(values.values(), known.containers):
        return known
    package, is_module = home.partition(".")[0], not issubclass(type(owner), type)
    namespace = vars(sys.modules[home])
    described: dict[str, Code | Setting] = {}
    containers, classes, owned = [], [], []
    for name, value in values.items():
        kind = type(value)
        is_at_home = kind is types.FunctionType and value.__globals__ is namespace
        if is_at_home and value.__code__.co_name == name:  # As most are, so it is asked first.
            continue
        if kind in _SINGLE:
            if name[:1] != "_":
                described[name] = Setting(kind.__name__, (repr(value),))
        elif (category := _category(kind)) == "setting":
            if name[:1] != "_" and (setting := _setting(value)):
                described[name] = setting
                containers += [value] if kind in (list, set, dict) else []
        elif category != "code":
            if category == "mock" or (kind.__module__ in own and name[:1] != "_"):
                owned.append(name)
        elif (code := _code(value)) is None:
            continue
        elif code.module in own:
            owned.append(name)
        elif code.name.rpartition(".")[2] != name or code.package != package:
            described[name] = code
        elif is_module and code == (home, name) and issubclass(kind, type):
            classes.append(value)
    text = marshal.dumps([(name, *described[name]) for name in sorted(described)], 0)
    digest = xxhash.xxh3_64_intdigest(text) if described else 0
    digest += len(public_names(values, home)) if is_module else 0
    found = described, digest, tuple(containers), tuple(classes), tuple(owned)
    _scans[id(owner)] = _Scan(owner, _mark(values.values(), containers), *found)
    return _scans[id(owner)]


def public_names(attributes: Mapping[str, Any], module: str) -> list[str]:
    """Returns those of a module's, without its submodules, which depend on what is imported."""
    public = (name for name in attributes if name[:1] != "_")
    return [name for name in public if f"{module}.{name}" not in sys.modules]


def _setting(value: Any) -> Setting | None:
    kind = type(value)
    if kind not in _CONTAINERS:
        text = value.name if issubclass(kind, enum.Enum) else value
        return Setting(kind.__name__, (repr(text),))
    if len(value) > _LONGEST:
        return None
    if not _SINGLE.issuperset(map(type, [*value, *value.values()] if kind is dict else value)):
        return None
    contents = list(map(repr, value.items() if kind is dict else value))
    return Setting(kind.__name__, tuple(contents if kind in (list, tuple) else sorted(contents)))


def _code(value: Any) -> Code | None:
    """Goes by a function's code and globals, since `functools.wraps` changes its other names."""
    kind = type(value)
    if kind is types.FunctionType:
        return Code(value.__globals__.get("__name__") or "", value.__code__.co_qualname)
    if kind in _WRAPPERS or kind is types.MethodType:
        parts = (getattr(value, name, None) for name in ("__func__", "fget", "func"))
        return next(filter(None, map(_code, parts)), None)
    if kind is types.BuiltinFunctionType:
        return Code(value.__module__ if type(value.__module__) is str else "", value.__name__)
    if issubclass(kind, type):
        return Code(str(value.__module__), vars(type)["__qualname__"].__get__(value))
    is_of_wrapt = kind.__name__.endswith("FunctionWrapper")
    return Code(str(kind.__module__), kind.__name__) if is_of_wrapt else None

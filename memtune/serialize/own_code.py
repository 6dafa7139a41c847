"""The user's own modules, which are sent by value.

Importing a script or its sibling again in every trial would run its top level again: load its data,
repeat its side effects, and lose whatever the caller has changed since. So the functions, classes
and globals that a task refers to are pickled as they are now. The trial puts them into empty
modules of the same names, called stand-ins here. If it asks such a module for anything else, that
is fetched from the caller. Installed libraries are simply imported.
"""

import contextlib
import dis
import functools
import importlib.abc
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

# A checkout of one of these is still a library, and the trial has imported it already.
_LIBRARIES = frozenset({"memtune", "keras", "keras_tuner", "tensorflow", "numpy"})
_NAMED_BY_TEXT = (types.FunctionType, types.ModuleType, type, str, int, float)
_STANDARD_LIBRARY = os.path.realpath(sysconfig.get_path("stdlib")) + os.sep

# Thousands are loaded, and every trial would look at each again.
_libraries: dict[str, object] = {}


def is_own(module: types.ModuleType) -> bool:
    """Tells the user's script, notebook or source file from an installed library."""
    names = vars(module)
    name = names.get("__name__", "")
    if name == "__main__":
        return True
    if name.partition(".")[0] in _LIBRARIES or not isinstance(names.get("__file__"), str):
        return False
    return _is_own_file(names["__file__"])


def loaded_modules() -> dict[str, types.ModuleType]:
    """Returns the user's modules that this process has imported."""
    modules = dict(sys.modules)
    new = [name for name in modules if modules[name] is not _libraries.get(name)]
    own = [
        name for name in new if type(modules[name]) is types.ModuleType and is_own(modules[name])
    ]
    _libraries.update({name: modules[name] for name in set(new).difference(own)})
    return {name: modules[name] for name in own if modules[name].__name__ == name}


@functools.cache
def _is_own_file(filename: str) -> bool:
    path = os.path.realpath(filename)
    is_installed = {"site-packages", "dist-packages"} & {
        *path.split(os.sep),
        *filename.split(os.sep),
    }
    if is_installed or not path.endswith(".py") or path.startswith(_STANDARD_LIBRARY):
        return False
    return not any(path in _installed_in(folder) for folder in Path(path).parents)


@functools.cache
def _installed_in(folder: Path) -> frozenset[str]:
    """Returns the files that an installer has put in a folder, as `pip install --target` does."""
    found = (importlib.metadata.Distribution.at(one) for one in folder.glob("*.dist-info"))
    return frozenset(str(folder / file) for one in found for file in one.files or ())


def is_special(name: str) -> bool:
    """Tells a name that the interpreter owns, such as `__file__`."""
    return name.startswith("__") and name.endswith("__")


def names_in(code: types.CodeType) -> set[str]:
    """Returns the globals, attributes and modules that some code mentions."""
    return {name for part in parts_of(code) for name in part.co_names}


def parts_of(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yields some code, and that of the functions which it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from parts_of(constant)


def names_stored(members: Iterable[object], instruction: str) -> set[str]:
    """Returns the names that the functions among some values assign to, by one instruction."""
    found = (
        one.__func__ if isinstance(one, classmethod | staticmethod) else one for one in members
    )
    code = (one.__code__ for one in found if type(one) is types.FunctionType)
    steps = (step for one in code for part in parts_of(one) for step in dis.get_instructions(part))
    return {step.argval for step in steps if step.opname == instruction}


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    """Returns the variables that a function shares with the one that defined it."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is not assigned yet.
            found[name] = cell.cell_contents
    return found


def looked_up_by(function: types.FunctionType) -> Iterator[tuple[types.ModuleType, str]]:
    """Yields the members of the user's modules that a function reaches only as it runs.

    Those are what it imports, and, if it looks globals up by their names, any that may be meant.
    """
    names = names_in(function.__code__)
    imported = _imports(function.__code__, function.__globals__.get("__package__") or "")
    for module in filter(None, map(sys.modules.get, imported)):
        if is_own(module):
            yield from ((module, name) for name in names & vars(module).keys())
    home = sys.modules.get(function.__globals__.get("__name__", ""))
    if home and (names & {"globals", "eval"} or names >= {"modules", "__name__"}):
        for name, value in list(vars(home).items()):
            if isinstance(value, _NAMED_BY_TEXT) and not name.startswith("_"):
                yield home, name


@functools.lru_cache(maxsize=4096)
def _imports(code: types.CodeType, package: str) -> list[str]:
    """Returns every module that an import statement in some code may mean."""
    found = []
    for instruction in (one for part in parts_of(code) for one in dis.get_instructions(part)):
        if instruction.opname == "IMPORT_NAME":
            starts = ["", package, package.rpartition(".")[0]]
            bases = [f"{start}.{instruction.argval}".strip(".") for start in starts]
            found += bases
        elif instruction.opname == "IMPORT_FROM":
            found += [f"{base}.{instruction.argval}" for base in bases]
    return found


@dataclass(frozen=True)
class Origin:
    """Where a module came from. Unpickled, it is that module's stand-in."""

    name: str
    file: str | None
    path: list[str] | None
    package: str | None
    parent: "Origin | None"

    @classmethod
    def of(cls, module: types.ModuleType) -> Self:
        """Describes a module of this process."""
        names = vars(module)
        parent = sys.modules.get(module.__name__.rpartition(".")[0])
        return cls(
            module.__name__,
            names.get("__file__"),
            list(names["__path__"]) if "__path__" in names else None,
            names.get("__package__"),
            cls.of(parent) if parent else None,
        )


class Globals:
    """Pickles as the namespace of a module's stand-in, for its functions to share."""

    def __init__(self, module: types.ModuleType) -> None:
        self._origin = Origin.of(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return _namespace, (self._origin,)


def globals_of(module: str) -> dict[str, Any]:
    """Returns the namespace of a module, which is imported if it must be."""
    return vars(sys.modules.get(module) or importlib.import_module(module))


def reduce_module(module: types.ModuleType) -> tuple[Any, ...]:
    """Says how a module that code refers to as a whole is sent: with all of its globals."""
    contents = {name: value for name, value in vars(module).items() if not is_special(name)}
    return stand_in, (Origin.of(module),), contents


# The trial's side.

Fetch = Callable[[str, str | None], bool]
"""Has the caller send one name of a module, or all. False if the module must be run instead."""

_stand_ins: dict[str, types.ModuleType] = {}
_run_again: set[str] = set()
_fetch: Fetch | None = None


def import_from_caller(origins: Mapping[str, Origin], run_again: set[str], fetch: Fetch) -> None:
    """Makes importing one of the caller's modules give it as it is there, and not as its file."""
    global _fetch
    _fetch = fetch
    _run_again.update(run_again)
    sys.meta_path.insert(0, _Finder(origins))


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, origins: Mapping[str, Origin]) -> None:
        self._origins = origins

    def find_spec(
        self, fullname: str, path: Any, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        origin = self._origins.get(fullname)
        is_reload = target is not None
        return _spec(origin) if origin and origin.file and not is_reload else None


class _Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, origin: Origin) -> None:
        super().__init__(origin.name, origin.file or "")
        self._origin = origin

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        return stand_in(self._origin)

    def exec_module(self, module: types.ModuleType) -> None:
        self.complete(module, None)

    def complete(self, module: types.ModuleType, name: str | None) -> None:
        """Adds one of the caller's globals, or all. What the trial already has stays as it is."""
        if not (_fetch and _fetch(module.__name__, name)) and module.__name__ != "__main__":
            vars(module).pop("__getattr__", None)
            with keeping_globals():
                super().exec_module(module)


@contextlib.contextmanager
def keeping_globals() -> Iterator[None]:
    """Lets a block add globals to the stand-ins, and puts back any that it replaces."""
    before = {module: dict(vars(module)) for module in stand_ins()}
    try:
        yield
    finally:
        for module, known in before.items():
            vars(module).update(known)


def stand_ins() -> list[types.ModuleType]:
    """Returns the modules that have taken the place of the caller's."""
    return list(_stand_ins.values())


def in_trial() -> list[types.ModuleType]:
    """Returns those, and the caller's modules that this process has had to run again."""
    return [*stand_ins(), *(sys.modules[name] for name in _run_again if name in sys.modules)]


def is_sent(code: type | types.FunctionType) -> bool:
    """Tells whether a class or a function is from one of those."""
    return code.__module__ in _stand_ins


def has_been_run(namespace: Mapping[str, Any]) -> bool:
    """Tells the globals of a stand-in that the trial had to fill by running its module."""
    return namespace.get("__name__") in _stand_ins and "__getattr__" not in namespace


def stand_in(origin: Origin) -> types.ModuleType:
    """Returns the module that takes the place of one of the caller's."""
    if origin.name in _stand_ins:
        return _stand_ins[origin.name]
    if origin.name != "__main__" and origin.name in sys.modules:
        return sys.modules[origin.name]
    module = _stand_ins[origin.name] = sys.modules[origin.name] = types.ModuleType(origin.name)
    module.__package__ = origin.package
    if origin.file is not None:
        module.__file__ = origin.file
    if origin.path is not None:
        module.__path__ = origin.path
    if origin.name != "__main__" and origin.file is not None:
        module.__spec__ = _spec(origin)
    vars(module)["__getattr__"] = functools.partial(_find_the_rest, module, origin)
    if origin.parent is not None:
        setattr(stand_in(origin.parent), origin.name.rpartition(".")[2], module)
    return module


def _namespace(origin: Origin) -> dict[str, Any]:
    return vars(stand_in(origin))


@dataclass(frozen=True)
class Member:
    """Pickles as a global that a module's stand-in already has."""

    origin: Origin
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _member, (self.origin, self.name)


def _member(origin: Origin, name: str) -> Any:
    return _namespace(origin)[name]


def _spec(origin: Origin) -> importlib.machinery.ModuleSpec:
    spec = importlib.util.spec_from_file_location(
        origin.name, origin.file, loader=_Loader(origin), submodule_search_locations=origin.path
    )
    assert spec is not None
    return spec


def _find_the_rest(module: types.ModuleType, origin: Origin, name: str) -> Any:
    """Answers a trial that asks for something that was not sent with its task."""
    namespace = vars(module)
    if not is_special(name) or name == "__all__":
        _Loader(origin).complete(module, None if name == "__all__" else name)
    if name not in namespace:
        raise AttributeError(f"module {origin.name!r} has no attribute {name!r}")
    return namespace[name]


def publish(members: list[tuple[Origin, str, object]]) -> None:
    """Gives functions and classes their names back, so that `pickle` and Keras can find them."""
    for origin, name, value in members:
        _namespace(origin).setdefault(name, value)

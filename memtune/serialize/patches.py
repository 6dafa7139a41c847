"""Giving a trial the changes that the caller's process has made to installed libraries.

An attribute that holds the user's own code is sent with the task. All others are found by
comparison: the trial checks each library that it imports against a checksum of the caller's, and
if they differ, it asks for the attributes that differ.
"""

import contextlib
import gc
import importlib.abc
import importlib.machinery
import os
import pickle
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from memtune.process import channel
from memtune.process.channel import Handle
from memtune.serialize import libraries, own_code
from memtune.serialize.libraries import Code, Library, Setting

Description = dict[str, dict[str, Code | Setting | None]]
"""All attributes of a module and of its classes. `None` is for one that is not described.

It is empty for a module that has the caller's checksum."""

_ADDRESSES = range(2**44, 2**48)
_LONGEST_WORD = 16
_FILE_LOADERS = (importlib.machinery.SourceFileLoader, importlib.machinery.ExtensionFileLoader)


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
        return _set, (self.owner, self.name, self.value)

    @property
    def exists(self) -> bool:
        """Whether the attribute is still there."""
        return self.name in vars(self.owner)

    @property
    def value(self) -> Any:
        """What it holds."""
        return vars(self.owner)[self.name]


@dataclass(frozen=True)
class Alias(Patch):
    """A name that a module has gained for a function, a class or a module, as ``np.float``.

    A library may add such names as it is used, so a trial takes one only where a look-up fails.

    Attributes:
        target: The name of that module, or else the pickled function or class.
    """

    target: str | bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return _add_alias, (self.owner, self.name, self.target)


def _add_alias(module: types.ModuleType, alias: str, target: str | bytes) -> None:
    look_up = vars(module).get("__getattr__")

    def look_up_or_load(name: str) -> Any:
        if look_up:
            with contextlib.suppress(*[AttributeError] * (name == alias)):
                return look_up(name)
        if name != alias:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return importlib.import_module(target) if isinstance(target, str) else pickle.loads(target)

    vars(module)["__getattr__"] = look_up_or_load


def matters(patch: Patch, modules: Iterable[str]) -> bool:
    """Tells whether code that uses some modules would compute otherwise without a patch.

    A mock is there to watch the process that has made it.
    """
    packages = {"keras", *(name.partition(".")[0] for name in modules)}
    return str(patch).partition(".")[0] in packages and not libraries.is_mock(type(patch.value))


def _set(owner: Any, name: str, value: Any) -> None:
    old = vars(owner).get(name)
    if type(old) is type(value) is dict:  # The library may have other names for it.
        old.clear()
        old.update(value)
    else:
        setattr(owner, name, value)


@dataclass
class Survey:
    """The caller's libraries, as a search finds them.

    Attributes:
        digests: A checksum of each module, until a trial has shown that it has no patches.
        packed: The patches of the modules that trials have asked about, each with its name.
    """

    digests: dict[str, int] = field(default_factory=dict)
    packed: dict[str, list[tuple[str, bytes]]] = field(default_factory=dict)


def find() -> tuple[list[Patch], Survey]:
    """Returns the attributes that hold the user's own code, and what trials compare with."""
    own, was_collecting = own_code.loaded_modules(), gc.isenabled()
    gc.disable()  # All that this allocates stays, and collecting would double its time.
    try:
        found = {name: Library(module, own) for name, module in libraries.loaded().items()}
    finally:
        if was_collecting:
            gc.enable()
    patches = [Patch(*one) for library in found.values() for one in library.own_attributes()]
    return patches, Survey({name: library.digest() for name, library in found.items()})


def differences(name: str, fresh: Description, is_local: bool) -> Iterator[Patch]:
    """Yields the attributes of one of the caller's modules that a fresh import has otherwise."""
    if not fresh or (module := sys.modules.get(name)) is None:
        return
    for key in libraries.public_names(vars(module), name):
        if key not in fresh[""] and (target := _target_of(vars(module)[key])):
            yield Alias(module, key, target)
    for title, (owner, described) in Library(module, own_code.loaded_modules()).owners().items():
        if (theirs := fresh.get(title)) is None:
            continue
        for key, mine in described.items():
            if mine == theirs.get(key):
                continue
            if isinstance(mine, Code):
                is_patch = _is_other_code(owner, name, key, mine, theirs)
            else:
                is_patch = _is_other_setting(owner, key, mine, theirs.get(key), is_local)
            if is_patch:
                yield Patch(owner, key)


def _target_of(value: Any) -> str | bytes | None:
    if issubclass(type(value), types.ModuleType):
        return str(vars(value).get("__name__"))
    with contextlib.suppress(Exception):  # What cannot be found by its name is no alias.
        if callable(value) and value.__name__:
            return pickle.dumps(value)
    return None


def _is_other_code(owner: Any, home: str, name: str, mine: Code, theirs: Mapping[str, Any]) -> bool:
    if any(
        libraries.is_of_the_process(one.module)
        for one in (mine, theirs.get(name))
        if type(one) is Code
    ):
        return False
    if mine.module not in sys.modules:  # As Cython's modules make for `inspect`, when imported.
        return False
    if isinstance(vars(owner)[name], type) and getattr(theirs.get(name), "name", "") == mine.name:
        return False  # A class that is made on demand belongs to the module that asked first.
    # A library adds names to itself as it is used, and wraps its functions as its parts load.
    is_same_library = mine.package == home.partition(".")[0]
    if name not in theirs:
        is_lazy = not isinstance(owner, type) and ("<" not in mine.name or "__getattr__" in theirs)
        return not (is_same_library or is_lazy or name.startswith("_gorilla"))
    return not (is_same_library and "<locals>" in mine.name) and not _sets_itself(owner, name)


def _is_other_setting(owner: Any, name: str, mine: Setting, theirs: Any, is_local: bool) -> bool:
    value = vars(owner)[name]
    if isinstance(theirs, Setting) and _differ_by_process(value, mine, theirs):
        return False
    if isinstance(value, list | set | dict):  # One that has only grown is a registry or a cache.
        return isinstance(theirs, Setting) and not set(theirs.contents) <= set(mine.contents)
    if isinstance(value, bool):  # It may say that the library has set itself up.
        return not _sets_itself(owner, name)
    is_path = isinstance(value, str | os.PathLike) and os.path.isabs(value)
    return is_local or not is_path


def _differ_by_process(value: Any, mine: Setting, theirs: Setting) -> bool:
    """Tells what each import makes anew: ids, random keys, and anything in the order of a set."""
    parts = value if isinstance(value, tuple | frozenset | list | set | dict) else [value]
    if any(type(one) is int and (one == os.getpid() or one in _ADDRESSES) for one in parts):
        return True
    lengths = {sum(map(len, one.contents)) for one in (mine, theirs)}
    if isinstance(value, str):
        return len(lengths) == 1 and len(value) > _LONGEST_WORD
    is_long = len(mine.contents) > _LONGEST_WORD
    return is_long and sorted(mine.contents) == sorted(theirs.contents)


def _sets_itself(owner: Any, name: str) -> bool:
    members = list(vars(owner).values())
    if isinstance(owner, type):
        return name in own_code.names_stored(members, "STORE_ATTR")
    classes = (one for one in members if issubclass(type(one), type))
    members += [member for one in classes for member in vars(one).values()]
    here = (one for one in members if type(one) is types.FunctionType)
    users = [one for one in here if name in own_code.names_in(one.__code__)]
    return name in own_code.names_stored(users, "STORE_GLOBAL")


# The trial's side.

_digests: dict[str, int] = {}


def note_fresh() -> None:
    """In a fork server: takes the checksums of what it has imported, for all trials at once."""
    for name, module in libraries.loaded(sys.modules.keys() - _digests.keys()).items():
        _digests[name] = Library(module, {}).digest()


class Follower(importlib.abc.MetaPathFinder):
    """Compares each library with the caller's, now and whenever the trial imports another."""

    def __init__(self, survey: Survey, originals: Handle, load: Callable[[bytes], object]) -> None:
        self._callers, self._packed, self._originals = survey.digests, survey.packed, originals
        self._load = load
        self._importing = threading.local()

    def start(self) -> None:
        """Compares what is there, and waits for more."""
        sys.meta_path.insert(0, self)
        self._compare(name for name in self._callers if name in sys.modules)

    def _compare(self, names: Iterable[str]) -> None:
        names = set(names)
        new = names - self._packed.keys()
        suspects = [one for one in new if _digests.get(one) != self._callers[one]]
        fresh: dict[str, Description] = {name: {} for name in new}
        for name, module in libraries.loaded(suspects).items():
            if (library := Library(module, {})).digest() != self._callers[name]:
                for title, (owner, described) in library.owners().items():
                    fresh[name][title] = dict.fromkeys(vars(owner)) | described
        if fresh and channel.is_connected():
            self._packed |= self._originals.call("send_patches", fresh)
        for name in sorted(names & self._packed.keys()):
            for title, data in self._packed[name]:
                try:
                    self._load(data)
                except Exception as error:
                    if channel.is_connected():
                        self._originals.call("leave_out_patch", title, repr(error))

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        state = vars(self._importing)
        if fullname not in self._callers or state.get("is_finding"):
            return None
        state["is_finding"] = True
        try:
            finders = [one for one in sys.meta_path if hasattr(one, "find_spec")]
            spec = next(
                filter(None, (one.find_spec(fullname, path, target) for one in finders)), None
            )
        finally:
            state["is_finding"] = False
        if spec and type(spec.loader) in _FILE_LOADERS:
            self._follow(spec.loader, fullname)
        return spec

    def _follow(self, loader: Any, name: str) -> None:
        execute = loader.exec_module

        def execute_and_compare(module: types.ModuleType) -> None:
            del loader.exec_module
            # A package may go on changing a module until its own import is over.
            names = vars(self._importing).setdefault("names", [])
            is_outermost = not names
            names.append(name)
            try:
                execute(module)
            finally:
                if is_outermost:
                    self._importing.names = []
            if is_outermost:
                self._compare(names)

        loader.exec_module = execute_and_compare

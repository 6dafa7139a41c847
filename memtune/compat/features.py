"""Features of memtune that depend on another library's private names.

A new release of that library may have renamed one. Each feature is probed on first use. If a name
is gone, the feature switches off with one warning, or where nothing else would be correct, refuses.
"""

import contextlib
import functools
import importlib.metadata
import inspect
import pkgutil
import types
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from memtune.errors import MemtuneError

_LIBRARIES = ("keras", "keras-tuner", "tensorflow", "tensorflow-cpu", "jax", "torch")

_quiet: set["Feature"] = set()


@dataclass(frozen=True)
class Feature:
    """Something that memtune does with the help of private names.

    Attributes:
        name: Completes "memtune cannot ...".
        hooks: The names, as in ``"keras.src.utils.tracking:Tracker.track"``. An attribute of
            instances, or a key, is written ``"_dtype in keras:Variable"``: the code of that class
            or function must mention it. Making an instance to look at would start the backend.
            A name that has moved between releases is written as two hooks joined by ``" or "``.
        otherwise: A sentence that says what happens without it; `None` if memtune must refuse.
    """

    name: str
    hooks: tuple[str, ...]
    otherwise: str | None = None

    @functools.cached_property
    def missing(self) -> list[str]:
        """The hooks that the installed libraries lack."""
        return [hook for hook in self.hooks if not any(map(_exists, hook.split(" or ")))]

    def is_available(self) -> bool:
        """Tells whether the feature works, and warns the first time that it does not.

        Raises:
            MemtuneError: If it does not work, and memtune cannot do without it.
        """
        if self.otherwise is None:
            self.require()
        elif self.missing and self not in _quiet:
            _warn_once(self.describe_problem())
        return not self.missing

    def require(self, error: type[MemtuneError] = MemtuneError) -> None:
        """Raises `error` unless the feature works, for a call that cannot do without it."""
        if self.missing:
            raise error(self.describe_problem())

    def probe_quietly(self) -> bool:
        """Tells whether it works, and leaves all warnings to the process that started this one."""
        _quiet.add(self)
        return not self.missing

    def describe_missing(self) -> str:
        """Names the missing hooks and the installed versions, as a clause."""
        hooks = ", ".join(hook.replace(":", ".") for hook in self.missing)
        verb = "is" if len(self.missing) == 1 else "are"
        return f"{hooks} {verb} missing with {', '.join(_versions())}"

    def describe_problem(self) -> str:
        """Names the feature, its missing hooks, the versions and the remedy."""
        consequence = f" {self.otherwise}" if self.otherwise else ""
        return (
            f"memtune cannot {self.name}, because {self.describe_missing()}.{consequence} "
            "Upgrade memtune, or install an earlier version of that library."
        )


def _exists(hook: str) -> bool:
    mentioned, _, path = hook.rpartition(" in ")
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return False
    return not mentioned or any(mentioned in _names_in(code) for code in _code_of(found))


def _code_of(owner: object) -> Iterator[types.CodeType]:
    """Yields the code of a function, or of the methods and properties of a class and its bases."""
    members = [owner]
    if isinstance(owner, type):
        members = [member for base in owner.__mro__ for member in vars(base).values()]
    for member in members:
        function = member.fget if isinstance(member, property) else member
        if isinstance(function, types.FunctionType):
            yield getattr(inspect.unwrap(function), "__code__", function.__code__)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, types.CodeType):
            yield from _names_in(constant)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=3)


def _versions() -> Iterator[str]:
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            yield f"{library} {importlib.metadata.version(library)}"

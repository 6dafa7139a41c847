"""Features of memtune that depend on another library's private names.

A new release of that library may have renamed one. Each feature is probed on first use. If a name
is gone, the feature switches off with one warning, or where nothing else would be correct, refuses.
"""

import contextlib
import functools
import importlib.metadata
import pkgutil
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from memtune.errors import MemtuneError

_LIBRARIES = ("keras", "keras-tuner", "tensorflow", "jax", "torch")


@dataclass(frozen=True)
class Feature:
    """Something that memtune does with the help of private names.

    Attributes:
        name: Completes "memtune cannot ...".
        hooks: The names, as in ``"keras.src.utils.tracking:Tracker.track"``.
        otherwise: A sentence that says what happens without it; `None` if memtune must refuse.
    """

    name: str
    hooks: tuple[str, ...]
    otherwise: str | None = None

    @functools.cached_property
    def missing(self) -> list[str]:
        """The hooks that the installed libraries lack."""
        return [hook for hook in self.hooks if not _exists(hook)]

    def is_available(self) -> bool:
        """Tells whether the feature works, and warns the first time that it does not.

        Raises:
            MemtuneError: If it does not work, and memtune cannot do without it.
        """
        if self.missing and self.otherwise is None:
            raise MemtuneError(self.describe_problem())
        if self.missing:
            _warn_once(self.describe_problem())
        return not self.missing

    def describe_problem(self) -> str:
        """Names the feature, its missing hooks, the versions and the remedy."""
        hooks = ", ".join(hook.replace(":", ".") for hook in self.missing)
        consequence = f" {self.otherwise}" if self.otherwise else ""
        return (
            f"memtune cannot {self.name}, because {hooks} is missing with "
            f"{', '.join(_versions())}.{consequence} Upgrade memtune, or install an earlier "
            "version of that library."
        )


def _exists(hook: str) -> bool:
    try:
        pkgutil.resolve_name(hook)
    except (ImportError, AttributeError):
        return False
    return True


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=3)


def _versions() -> Iterator[str]:
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            yield f"{library} {importlib.metadata.version(library)}"

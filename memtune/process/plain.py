"""What a trial may send back: plain data.

Unpickling a tensor, a model or a backend's exception would start the backend in the caller.
"""

import dataclasses
import enum
import inspect
import io
import pickle
import sys
import traceback
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from memtune.process import oom

_PLAIN_PACKAGES = frozenset(
    {
        "builtins",
        "collections",
        "copyreg",
        "datetime",
        "dateutil",
        "decimal",
        "fractions",
        "numpy",
        "pandas",
        "pathlib",
        "pyarrow",  # With it installed, pandas keeps text in its arrays.
        "pytz",
        "types",
        "uuid",
        "zoneinfo",
    }
)
BACKEND_PACKAGES = frozenset({"keras", "tensorflow", "jax", "jaxlib", "torch"})


class PlainPickler(pickle.Pickler):
    """Pickles containers, numbers, text, arrays, tables and records; a tensor becomes an array."""

    def reducer_override(self, value: Any) -> Any:
        is_named = isinstance(value, type) or inspect.isroutine(value)  # Cython's too.
        is_named = is_named and not inspect.ismethod(value)
        named = value if is_named else type(value)
        package = (getattr(named, "__module__", None) or "builtins").partition(".")[0]
        if package in _PLAIN_PACKAGES or (package == "memtune" and _is_record(named)):
            return NotImplemented
        if not is_named and is_tensor(value):
            on_host = value.detach().cpu() if hasattr(value, "detach") else value
            return np.asarray, (np.asarray(on_host),)
        raise pickle.PicklingError(f"{type(value).__name__} is not plain data")


def _is_record(kind: Any) -> bool:
    """Tells a named tuple, an enumeration or a frozen data class."""
    is_frozen = dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen  # type: ignore[union-attr]
    return isinstance(kind, type) and (is_frozen or issubclass(kind, tuple | enum.Enum))


class ValuePickler(PlainPickler):
    """Also pickles the user's own objects, and those of any library but a backend."""

    def reducer_override(self, value: Any) -> Any:
        kind = value if isinstance(value, type) else type(value)
        if not BACKEND_PACKAGES & packages_of(kind) and (kind is value or not is_tensor(value)):
            return NotImplemented
        return super().reducer_override(value)


def packages_of(kind: type) -> set[str]:
    """Returns the packages that a class and its bases come from."""
    return {str(base.__module__).partition(".")[0] for base in kind.__mro__}


def is_tensor(value: object) -> bool:
    """Tells any backend's tensor. A variable is none: an array could not take its place."""
    is_variable = hasattr(value, "assign") or type(value).__name__ == "Parameter"
    has_values = hasattr(value, "numpy") or hasattr(value, "block_until_ready")
    return has_values and hasattr(value, "shape") and not is_variable


def dumps(value: object, pickler: type[PlainPickler] = PlainPickler) -> bytes:
    """Pickles plain data.

    Raises:
        pickle.PicklingError: If `value` holds anything else.
    """
    buffer = io.BytesIO()
    try:
        pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    except (TypeError, AttributeError, ValueError, RecursionError, NotImplementedError) as error:
        raise pickle.PicklingError(str(error)) from error
    return buffer.getvalue()


def is_plain(value: object) -> bool:
    """Tells whether `dumps` takes a value."""
    try:
        dumps(value)
    except pickle.PicklingError:
        return False
    return True


@dataclass(frozen=True)
class Lineage:
    """A class and its bases, by name, so that another process can find its nearest match."""

    names: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, kind: type) -> Self:
        """Describes a class."""
        return cls(tuple((base.__module__, base.__qualname__) for base in kind.__mro__))

    def find(self) -> list[type[Any]]:
        """Returns those of the classes that this process has loaded, the most specific first."""
        found = []
        for module, qualified_name in self.names:
            owner: Any = sys.modules.get(module)
            for name in qualified_name.split("."):
                owner = getattr(owner, "__dict__", {}).get(name)
            if isinstance(owner, type):
                found.append(owner)
        return found


class RemoteTraceback(Exception):
    """Where an exception was first raised, in another process."""


@dataclass(frozen=True)
class Failure:
    """An exception as plain data."""

    lineage: Lineage
    arguments: tuple[Any, ...]
    attributes: dict[str, Any]
    symptoms: tuple[oom.Symptom, ...]
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """Describes an exception."""
        symptoms = oom.symptoms_of(error)
        return cls(
            Lineage.of(type(error)),
            error.args if is_plain(error.args) else (symptoms[0].text,),
            {name: value if is_plain(value) else None for name, value in vars(error).items()},
            symptoms,
            "".join(traceback.format_exception(error)),
        )

    def rebuild(self) -> BaseException:
        """Returns an exception of the same type, or its nearest base, caused by the original."""
        error = next(filter(None, map(self._build, self.lineage.find())))
        error.__cause__ = RemoteTraceback(f"in another process:\n{self.traceback}")
        return error

    def _build(self, kind: type[BaseException]) -> BaseException | None:
        # The class's own constructor may take other arguments than it keeps, so it is left out.
        builtin = next(base for base in kind.__mro__ if base.__module__ == "builtins")
        try:
            error: BaseException = kind.__new__(kind, *self.arguments)
            builtin.__init__(error, *self.arguments)  # type: ignore[misc]
            vars(error).update(self.attributes)
            str(error)
        except Exception:
            return None
        return error

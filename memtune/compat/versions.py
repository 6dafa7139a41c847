"""The one error for a library whose new release has dropped a private name that memtune uses."""

import contextlib
import functools
import importlib
import importlib.metadata
import inspect
import re
import traceback
from collections.abc import Iterator

from memtune.errors import MemtuneError

# Each completes "memtune cannot".
RUNNING = "limit and measure a run"
ESTIMATING = "estimate memory before training"
PLANNING = "train a model in less memory"
COPYING = "copy a library's objects to another process"

_LIBRARIES = ("keras", "tensorflow", "tensorflow-cpu", "jax", "torch", "mlflow")
_LOOKING_UP = ("importlib", "unittest.mock")


@contextlib.contextmanager
def needed_to(purpose: str) -> Iterator[None]:
    """Calls `refuse_if_missing` with any error of a block, or of a function that it decorates."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        refuse_if_missing(purpose, error)
        raise


def refuse_if_missing(purpose: str, error: Exception) -> None:
    """Raises a `MemtuneError` if this package, and not the user's code, has missed a name."""
    modules = [
        module
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if not (module := frame.f_globals.get("__name__", "")).startswith(_LOOKING_UP)
        and frame.f_code.co_name != "__getattr__"
    ]
    if isinstance(error, ImportError | AttributeError) and modules[-1].startswith("memtune.compat"):
        raise MemtuneError(
            f"memtune cannot {purpose} with {', '.join(_installed())}: {error}. Upgrade memtune, "
            "or install a version of that library that memtune is tested with."
        ) from error


@functools.cache
def require_names(module: str, *names: str) -> None:
    """Raises `AttributeError` unless a module's source has those names.

    This is only for a name whose absence would raise nothing, such as a key that is looked up.
    """
    source = inspect.getsource(importlib.import_module(module))
    for name in names:
        if not re.search(rf"\b{name}\b", source):
            raise AttributeError(f"{module} no longer uses {name}")


def _installed() -> Iterator[str]:
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            yield f"{library} {importlib.metadata.version(library)}"

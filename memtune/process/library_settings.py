"""The options that libraries set through calls of their own, which a trial takes over."""

import contextlib
import functools
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import cloudpickle

from memtune.core import importing

_WRITES_FILES = ("agg", "cairo", "pdf", "pgf", "ps", "svg")


class _Options(NamedTuple):
    read: Callable[[Any], dict[str, Any]]
    write: Callable[[Any, str, Any], object]


def _flattened(group: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in group.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _read_pandas(pandas: Any) -> dict[str, Any]:
    """Asking for each option by name would add 10 ms to every trial."""
    return dict(_flattened(vars(pandas.options).get("d", {})))


def _read_matplotlib(matplotlib: Any) -> dict[str, Any]:
    now, at_import = (
        dict(dict.items(one)) for one in (matplotlib.rcParams, matplotlib.rcParamsOrig)
    )
    backend = now.pop("backend", None)  # Reading it in the usual way would choose one.
    changed = {name: value for name, value in now.items() if value is not at_import.get(name)}
    changed.pop("interactive", None)  # A trial has no window, and no notebook.
    return changed | ({"backend": backend} if str(backend).lower() in _WRITES_FILES else {})


_LIBRARIES = {
    "sklearn": _Options(
        lambda one: one.get_config(), lambda one, name, value: one.set_config(**{name: value})
    ),
    "pandas": _Options(_read_pandas, lambda one, name, value: one.set_option(name, value)),
    "matplotlib": _Options(
        _read_matplotlib, lambda one, name, value: one.rcParams.update({name: value})
    ),
}


def capture() -> dict[str, dict[str, bytes]]:
    """Returns the options of the libraries that this process has imported."""
    return {name: _pickled(name) for name in _LIBRARIES if name in sys.modules}


def _pickled(library: str) -> dict[str, bytes]:
    """They stay pickled until the trial imports the library, which loading them might do."""
    options = {}
    for name, value in _LIBRARIES[library].read(sys.modules[library]).items():
        with contextlib.suppress(Exception):  # A formatter may hold anything.
            options[name] = (cloudpickle if callable(value) else pickle).dumps(value)
    return options


def take_over(options: Mapping[str, Mapping[str, bytes]]) -> None:
    """Applies what `capture` returned, to each library once it has been imported."""
    for library, pickled in options.items():
        importing.after_import(library, functools.partial(_apply, library, pickled))


def _apply(library: str, pickled: Mapping[str, bytes]) -> None:
    here = _pickled(library)
    with warnings.catch_warnings(action="ignore"):  # Some are deprecated.
        for name, value in pickled.items():
            if here.get(name) != value:
                _LIBRARIES[library].write(sys.modules[library], name, pickle.loads(value))

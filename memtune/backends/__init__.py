"""Keras's backends behind one interface: limits, peaks, settings and tracing."""

import importlib
import importlib.util
import sys

from memtune.backends.base import Backend
from memtune.compat import keras_2, versions
from memtune.errors import MemtuneError

_CLASSES = {"tensorflow": "TensorFlow", "jax": "Jax", "torch": "Torch"}

NAMES = tuple(_CLASSES)
"""As Keras calls them, and as they are imported."""


def current() -> Backend:
    """Returns the backend that Keras is using, imported but not started.

    Raises:
        MemtuneError: If memtune does not support it, or `tf.keras` is a Keras 2 that is missing.
    """
    import keras

    backend = named(keras.config.backend())
    if problem := keras_2.why_missing(backend.name):
        raise MemtuneError(problem)
    return backend


def loaded() -> Backend | None:
    """Returns that backend, if Keras has been imported."""
    config = getattr(sys.modules.get("keras"), "config", None)
    return named(config.backend()) if config and config.backend() in NAMES else None


def installed() -> list[str]:
    """Returns the names of those that could be imported."""
    return [name for name in NAMES if importlib.util.find_spec(name)]


def named(name: str) -> Backend:
    """Returns a backend, imported but not started.

    Raises:
        MemtuneError: If memtune does not support it.
    """
    if name not in _CLASSES:
        raise MemtuneError(
            f"Keras is using its {name} backend, which memtune does not support. Before Keras is "
            f"imported, set KERAS_BACKEND to one of {', '.join(NAMES)}."
        )
    with versions.needed_to(versions.RUNNING):
        module = importlib.import_module(f"memtune.backends.{name}.backend")
    backend: Backend = getattr(module, _CLASSES[name])()
    return backend

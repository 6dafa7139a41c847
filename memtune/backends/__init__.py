"""Keras's back ends behind one interface: limits, peaks, settings, and objects that must travel."""

import importlib

from memtune.backends.base import Backend
from memtune.errors import MemtuneError

_CLASSES = {"tensorflow": "TensorFlow", "jax": "Jax", "torch": "Torch"}

NAMES = tuple(_CLASSES)
"""As Keras calls them, and as they are imported."""


def current() -> Backend:
    """Returns the back end that Keras is using, imported but not started.

    Raises:
        MemtuneError: If memtune does not support it.
    """
    import keras

    return named(keras.config.backend())


def named(name: str) -> Backend:
    """Returns a back end, imported but not started.

    Raises:
        MemtuneError: If memtune does not support it.
    """
    if name not in _CLASSES:
        raise MemtuneError(
            f"Keras is using its {name} back end, which memtune does not support. Before Keras is "
            f"imported, set KERAS_BACKEND to one of {', '.join(NAMES)}."
        )
    module = importlib.import_module(f"memtune.backends.{name}.backend")
    backend: Backend = getattr(module, _CLASSES[name])()
    return backend

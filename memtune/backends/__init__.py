"""Keras's back ends behind one interface: limits, peaks, settings, and objects that must travel."""

import importlib
import importlib.util
import os
import sys

from memtune.backends.base import Backend
from memtune.errors import MemtuneError

_CLASSES = {"tensorflow": "TensorFlow", "jax": "Jax", "torch": "Torch"}

NAMES = tuple(_CLASSES)
"""As Keras calls them, and as they are imported."""


def current() -> Backend:
    """Returns the back end that Keras is using, imported but not started.

    Raises:
        MemtuneError: If memtune does not support it, or `tf.keras` is Keras 2.
    """
    backend = of_any_keras()
    is_legacy = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
    if is_legacy and backend.name == "tensorflow":
        raise MemtuneError(
            "TF_USE_LEGACY_KERAS is set, which makes tf.keras the old Keras 2 (tf_keras). memtune "
            "needs Keras 3, and so does keras-tuner where Keras 3 is installed. Unset the variable "
            "before TensorFlow is imported, and build the model with Keras 3. To limit and measure "
            "Keras 2 code, use memtune.configure, memtune.track or the command memtune run."
        )
    return backend


def of_any_keras() -> Backend:
    """Returns the same, for work that touches no model and so suits Keras 2 code too.

    Raises:
        MemtuneError: If memtune does not support it.
    """
    import keras

    return named(keras.config.backend())


def loaded() -> Backend | None:
    """Returns that back end, if Keras has been imported."""
    config = getattr(sys.modules.get("keras"), "config", None)
    return named(config.backend()) if config and config.backend() in NAMES else None


def installed() -> list[str]:
    """Returns the names of those that could be imported."""
    return [name for name in NAMES if importlib.util.find_spec(name)]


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

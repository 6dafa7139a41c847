"""Keras's back ends behind one interface: limits, peaks, settings, and objects that must travel."""

import importlib
import importlib.util
import os
import sys

from memtune.backends.base import Backend
from memtune.errors import MemtuneError

_CLASSES = {"tensorflow": "TensorFlow", "jax": "Jax", "torch": "Torch"}
_USE_KERAS_3 = (
    "memtune's models need Keras 3. Unset the variable before TensorFlow is imported, and build "
    "them with Keras 3."
)

NAMES = tuple(_CLASSES)
"""As Keras calls them, and as they are imported."""


def current() -> Backend:
    """Returns the back end that Keras is using, imported but not started.

    Raises:
        MemtuneError: If memtune does not support it, or `tf.keras` is a Keras 2 that is missing.
    """
    backend = of_any_keras()
    if problem := missing_keras_2(backend.name):
        raise MemtuneError(problem)
    return backend


def missing_keras_2(name: str) -> str | None:
    """Says what is wrong if `tf.keras` cannot be imported, which TensorFlow does as it traces."""
    is_chosen = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
    if not is_chosen or name != "tensorflow" or importlib.util.find_spec("tf_keras"):
        return None
    return f"TF_USE_LEGACY_KERAS selects Keras 2, which is not installed. {_USE_KERAS_3}"


def refuse_keras_2(model: object) -> None:
    """Raises a `MemtuneError` for a model of Keras 2."""
    if any(str(kind.__module__).startswith("tf_keras.") for kind in type(model).__mro__):
        raise MemtuneError(
            "The model was built with Keras 2 (tf_keras), which TF_USE_LEGACY_KERAS makes of "
            f"tf.keras. {_USE_KERAS_3} To limit and measure Keras 2 code, use memtune.run_isolated "
            "or the command memtune run."
        )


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

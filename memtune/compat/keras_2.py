"""Refusing Keras 2, which ``TF_USE_LEGACY_KERAS`` makes of `tf.keras`."""

import importlib.util
import os

from memtune.errors import MemtuneError

_USE_KERAS_3 = (
    "memtune's models need Keras 3. Unset the variable before TensorFlow is imported, and build "
    "them with Keras 3."
)


def why_missing(name: str) -> str | None:
    """Says what is wrong if `tf.keras` cannot be imported, which TensorFlow does as it traces."""
    is_chosen = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
    if not is_chosen or name != "tensorflow" or importlib.util.find_spec("tf_keras"):
        return None
    return f"TF_USE_LEGACY_KERAS selects Keras 2, which is not installed. {_USE_KERAS_3}"


def refuse(model: object) -> None:
    """Raises a `MemtuneError` for a model of Keras 2."""
    if any(str(kind.__module__).startswith("tf_keras.") for kind in type(model).__mro__):
        raise MemtuneError(
            "The model was built with Keras 2 (tf_keras), which TF_USE_LEGACY_KERAS makes of "
            f"tf.keras. {_USE_KERAS_3} To limit and measure Keras 2 code, use memtune.run_isolated "
            "or the command memtune run."
        )

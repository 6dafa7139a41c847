"""Keras's back ends behind one interface: limits, peaks, settings, and objects that must travel."""

from memtune.backends.base import Backend
from memtune.errors import MemtuneError


def current() -> Backend:
    """Returns the back end that Keras is using, imported but not started.

    Raises:
        MemtuneError: If memtune does not support it.
    """
    import keras

    name = keras.config.backend()
    if name != "tensorflow":
        raise MemtuneError(
            f"memtune supports Keras's TensorFlow back end, and Keras is using {name}. "
            "Set KERAS_BACKEND=tensorflow before Keras is imported."
        )
    from memtune.backends.tensorflow.backend import TensorFlow

    return TensorFlow()

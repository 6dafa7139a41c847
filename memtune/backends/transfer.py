"""Objects travel by the rules of their own library, which need not be Keras's back end.

A `tf.data` pipeline may feed JAX, and a PyTorch `DataLoader` TensorFlow.
"""

import importlib

from memtune.backends.base import Carrier, Reduction

_LIBRARIES = {"tensorflow": "tensorflow", "jax": "jax", "jaxlib": "jax", "torch": "torch"}


def reduce(value: object, carrier: Carrier) -> Reduction | None:
    """Says how one of a back end's objects travels to a trial; `None` for other objects."""
    for kind in type(value).__mro__:
        if library := _LIBRARIES.get(str(kind.__module__).partition(".")[0]):
            rules = importlib.import_module(f"memtune.backends.{library}.transfer")
            reduction: Reduction | None = rules.reduce(value, carrier)
            return reduction
    return None

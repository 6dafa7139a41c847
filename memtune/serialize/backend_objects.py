"""Objects are sent by the rules of their own library, which need not be Keras's backend.

A `tf.data` pipeline may feed JAX, and a PyTorch `DataLoader` TensorFlow.
"""

import importlib

from memtune.serialize.sender import Reduction, Sender

_RULES = {
    "tensorflow": "memtune.serialize.tensorflow.objects",
    "jax": "memtune.serialize.jax_objects",
    "jaxlib": "memtune.serialize.jax_objects",
    "torch": "memtune.serialize.torch_objects",
}


def reduce(value: object, sender: Sender) -> Reduction | None:
    """Says how one of a backend's objects is sent to a trial; `None` for other objects."""
    for kind in type(value).__mro__:
        if module := _RULES.get(str(kind.__module__).partition(".")[0]):
            rules = importlib.import_module(module)
            reduction: Reduction | None = rules.reduce(value, sender)
            return reduction
    return None

"""Which of TensorFlow's objects are sent to a trial, and how."""

from typing import Any

import tensorflow as tf

from memtune.compat import tf_objects
from memtune.errors import TransferError
from memtune.serialize.sender import Reduction, Sender
from memtune.serialize.tensorflow import datasets, resources, tensors

_FUNCTION = type(tf.function(len))


def reduce(value: Any, sender: Sender) -> Reduction | None:
    """See `backend_objects.reduce`."""
    if isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value):
        return tensors.reduce(value, sender)
    if isinstance(value, tf.Variable) and not isinstance(value, tf.distribute.DistributedValues):
        return resources.reduce_variable(value, sender)
    if type(value) in resources.TABLES:
        return resources.reduce_table(value, sender)
    if isinstance(value, tf.data.Dataset):
        return datasets.reduce(value, sender)
    if isinstance(value, tf.distribute.Strategy):
        return _reduce_strategy(value)
    if type(value) is _FUNCTION:  # Its traces are of no use there.
        return _function, (value.python_function, tf_objects.function_options(value))
    return None


def _function(function: Any, options: dict[str, Any]) -> Any:
    return tf.function(function, **options)


def _reduce_strategy(strategy: Any) -> Reduction:
    kind = type(strategy)
    if kind is tf.distribute.MirroredStrategy:
        return kind, (strategy.extended.worker_devices, tf_objects.cross_device_ops(strategy))
    if kind is tf.distribute.OneDeviceStrategy:
        return kind, strategy.extended.worker_devices
    if strategy is tf.distribute.get_strategy() and not tf.distribute.has_strategy():
        return tf.distribute.get_strategy, ()
    raise TransferError("of the strategies, only MirroredStrategy and OneDeviceStrategy can")

"""Which of TensorFlow's objects travel to a trial, and how."""

from typing import Any

import tensorflow as tf

from memtune.backends.base import Carrier, Reduction
from memtune.backends.tensorflow import datasets, resources, tensors, upstream
from memtune.errors import TransferError


def reduce(value: Any, carrier: Carrier) -> Reduction | None:
    """See `backends.transfer.reduce`."""
    if upstream.is_eager_tensor(value):
        return tensors.reduce(value, carrier)
    if upstream.is_plain_variable(value):
        return resources.reduce_variable(value, carrier)
    if type(value) in resources.TABLES:
        return resources.reduce_table(value, carrier)
    if isinstance(value, tf.data.Dataset):
        return datasets.reduce(value, carrier)
    if isinstance(value, tf.distribute.Strategy):
        return _reduce_strategy(value)
    if (options := upstream.function_options(value)) is not None:  # Its traces are of no use there.
        return _function, (value.python_function, options)
    return None


def _function(function: Any, options: dict[str, Any]) -> Any:
    return tf.function(function, **options)


def _reduce_strategy(strategy: Any) -> Reduction:
    kind = type(strategy)
    if kind is tf.distribute.MirroredStrategy:
        return kind, (strategy.extended.worker_devices, upstream.cross_device_ops(strategy))
    if kind is tf.distribute.OneDeviceStrategy:
        return kind, strategy.extended.worker_devices
    if strategy is tf.distribute.get_strategy() and not tf.distribute.has_strategy():
        return tf.distribute.get_strategy, ()
    raise TransferError("of the strategies, only MirroredStrategy and OneDeviceStrategy can")

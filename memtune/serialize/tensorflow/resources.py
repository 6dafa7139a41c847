"""How variables and lookup tables are sent to a trial: as their present contents."""

import functools
from typing import Any

import tensorflow as tf

from memtune.compat import tf_objects
from memtune.core.checksums import checksum
from memtune.serialize.sender import Reduction, Sender
from memtune.serialize.tensorflow.tensors import view_of

TABLES = (tf.lookup.StaticHashTable, tf.lookup.experimental.MutableHashTable)


def reduce_variable(variable: Any, sender: Sender) -> Reduction:
    """See `backend_objects.reduce`."""
    values = view_of(variable.value())
    make = functools.partial(
        tf.Variable,
        trainable=variable.trainable,
        name=variable.name.rpartition(":")[0],
        dtype=variable.dtype,
        shape=variable.shape,
        synchronization=variable.synchronization,
        aggregation=variable.aggregation,
    )
    return make, (sender.once(variable, lambda: values, checksum(values)),)


def reduce_table(table: Any, sender: Sender) -> Reduction:
    """See `backend_objects.reduce`."""
    is_static = isinstance(table, tf.lookup.StaticHashTable)
    if not (size := int(table.size())):
        keys, values = _nothing_for(table)
    elif is_static:
        keys, values = sender.once(table, table.export, size)
    else:
        now = table.export()
        keys, values = sender.once(table, lambda: now, list(map(checksum, now)))
    return _table, (keys, values, tf_objects.default_of(table), is_static)


def _nothing_for(table: Any) -> tuple[Any, Any]:
    shape = tf_objects.default_of(table).shape
    return tf.zeros([0], table.key_dtype), tf.zeros([0, *shape], table.value_dtype)


class _NoEntries(tf.lookup.KeyValueTensorInitializer):
    """Stands for a vocabulary that has yet to be adapted, which TensorFlow's own would refuse."""

    def initialize(self, table: Any) -> None:
        pass


def _table(keys: Any, values: Any, default: Any, is_static: bool) -> Any:
    if is_static:
        kind = tf.lookup.KeyValueTensorInitializer if len(keys) else _NoEntries
        return tf.lookup.StaticHashTable(kind(keys, values), default)
    table = tf.lookup.experimental.MutableHashTable(keys.dtype, values.dtype, default)
    table.insert(keys, values)
    return table

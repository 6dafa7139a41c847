"""How a `tf.data.Dataset` is sent to a trial.

If its graph is known to give the same elements, that is sent, and runs in the trial. Otherwise the
dataset runs in the caller, which feeds the trial its elements.
"""

import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from memtune.compat import tf_objects
from memtune.core.checksums import checksum
from memtune.core.units import MIB
from memtune.process.channel import Handle
from memtune.serialize import feeds
from memtune.serialize.sender import Reduction, Sender
from memtune.serialize.tensorflow.dataset_graphs import Pipeline
from memtune.serialize.tensorflow.tensors import host_tensor, view_of

# Writing a graph takes several temporary copies of the data in it, and fails at 2 GiB.
_LARGEST_GRAPH_BYTES = 512 * MIB
_SHARED_CONSTANT_BYTES = 64 * 1024

# A dataset's functions are deleted with the function that made it, so that one is kept here.
_makers: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_filled: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclass(frozen=True)
class _Graph:
    """A dataset's graph. Its large constants are taken out, by node name, to be shared."""

    definition: bytes
    constants: dict[str, Any]


def reduce(dataset: Any, sender: Sender) -> Reduction:
    """See `backend_objects.reduce`."""
    spec = dataset.element_spec
    # Such as the `class_names` of a folder of images.
    attributes = {name: one for name, one in vars(dataset).items() if not name.startswith("_")}
    variables = [checksum(one.value()) for one in tf_objects.variables_of(dataset)]
    if graph := sender.once(dataset, lambda: _portable_graph(dataset), variables):
        return _from_graph, (graph, spec), attributes

    is_probe = sender.is_probe

    def start() -> Iterator[list[Any]]:
        if not is_probe:
            _fill_caches(dataset)
        for element in dataset:
            yield [view_of(part) for part in _parts(element)]

    feed = sender.leave_behind(feeds.Feed(start, _bytes_of))
    arguments = feed, spec, int(dataset.cardinality()), dataset.options()
    return _from_feed, arguments, attributes


def _fill_caches(dataset: Any) -> None:
    """Until a cache is full, each pass makes draws of its own, and so has a split of its own."""
    for cache in tf_objects.caches_of(dataset):
        if cache not in _filled:
            for _ in cache.skip(sys.maxsize):
                pass
            _filled.add(cache)


def _parts(element: Any) -> list[Any]:
    return [part for part in tf.nest.flatten(element, expand_composites=True) if part is not None]


def _bytes_of(values: list[Any]) -> int:
    # An array of strings holds only pointers to them.
    arrays = map(np.asarray, values)
    return sum(sum(map(len, one.flat)) if one.dtype.hasobject else one.nbytes for one in arrays)


def _portable_graph(dataset: Any) -> _Graph | None:
    if tf_objects.held_bytes(dataset) > _LARGEST_GRAPH_BYTES:
        return None
    try:
        definition = tf.compat.v1.GraphDef.FromString(_serialized_graph(dataset))
    except tf.errors.OpError:  # It holds something that TensorFlow cannot write down.
        return None
    if not Pipeline(definition, dataset.options().deterministic is not False).can_be_copied():
        return None
    constants = {}
    for node in definition.node:
        if node.op == "Const":
            value = node.attr["value"].tensor
            is_numeric = value.dtype not in (tf.string, tf.variant, tf.resource)
            if is_numeric and value.ByteSize() >= _SHARED_CONSTANT_BYTES:
                constants[node.name] = tf.make_ndarray(value)
                node.op = "Placeholder"
                del node.attr["value"]
    return _Graph(definition.SerializeToString(), constants)


def _serialized_graph(dataset: Any) -> Any:
    """Returns a dataset's graph, with the present values of the variables and tables in it."""
    with tf.device("/CPU:0"):
        return tf.raw_ops.DatasetToGraphV2(
            input_dataset=tf.data.experimental.to_variant(dataset),
            external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE.value,
            strip_device_assignment=True,
        ).numpy()


def _from_graph(graph: _Graph, spec: Any) -> Any:
    definition = tf.compat.v1.GraphDef.FromString(graph.definition)
    constants = [host_tensor(array, array.dtype) for array in graph.constants.values()]
    [result] = [node for node in definition.node if node.op == "_Retval"]
    output = result.input[0] if ":" in result.input[0] else f"{result.input[0]}:0"
    definition.node.remove(result)
    with tf.device("/CPU:0"):
        whole = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(definition, name=""), [])
        find = whole.graph.get_tensor_by_name
        make = whole.prune([find(f"{name}:0") for name in graph.constants], find(output))
        dataset = tf.data.experimental.from_variant(make(*constants), spec)
    _makers[dataset] = make
    return dataset


def _blanks_in(spec: Any) -> list[bool]:
    """Tells, for each part of a flattened element, whether it is `None`."""
    blanked = tf.nest.map_structure(lambda one: None if one.value_type is type(None) else one, spec)
    return [part is None for part in tf.nest.flatten(blanked, expand_composites=True)]


def _from_feed(feed: Handle, spec: Any, cardinality: int, options: Any) -> Any:
    def elements() -> Iterator[Any]:
        blanks = _blanks_in(spec)
        for arrays in feeds.items_of(feed):
            rest = iter(arrays)
            parts = [None if blank else tf.convert_to_tensor(next(rest)) for blank in blanks]
            yield tf.nest.pack_sequence_as(spec, parts, expand_composites=True)

    dataset = tf.data.Dataset.from_generator(elements, output_signature=spec)
    if cardinality != tf.data.UNKNOWN_CARDINALITY:
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(cardinality))
    return dataset.prefetch(1).with_options(options)

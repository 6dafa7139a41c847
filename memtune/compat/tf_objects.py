"""What sending TensorFlow's objects to a trial needs of private names, on any backend."""

from typing import Any

import tensorflow as tf

from memtune.compat import versions


@versions.needed_to(versions.COPYING)
def function_options(function: Any) -> dict[str, Any]:
    """Returns the arguments that `tf.function` was given."""
    return {
        "input_signature": function.input_signature,
        "autograph": function._autograph,
        "jit_compile": function._jit_compile,
        "reduce_retracing": function._reduce_retracing,
    }


@versions.needed_to(versions.COPYING)
def default_of(table: Any) -> Any:
    """Returns what a lookup table answers for a key that it does not hold."""
    return table._default_value


@versions.needed_to(versions.COPYING)
def cross_device_ops(strategy: Any) -> Any:
    """Returns the reduction that a `MirroredStrategy` was given, if any."""
    reduction = strategy.extended._cross_device_ops
    is_public = hasattr(tf.distribute, type(reduction).__name__)  # Else the strategy chose it.
    return reduction if is_public else None


def held_bytes(dataset: Any) -> int:
    """Returns the size of the tensors that a dataset was made from."""
    tensors = [one for one in getattr(dataset, "_tensors", ()) if one.dtype.is_numeric]
    own: int = sum(one.shape.num_elements() * one.dtype.size for one in tensors)
    return own + sum(map(held_bytes, dataset._inputs()))


@versions.needed_to(versions.COPYING)
def variables_of(dataset: Any) -> list[Any]:
    """Returns the variables that a dataset's functions read."""
    own = [variable for one in dataset._functions() for variable in one.function.variables]
    return own + [variable for one in dataset._inputs() for variable in variables_of(one)]


def caches_of(dataset: Any) -> list[Any]:
    """Returns the stages of a pipeline that keep their elements, if those are known to end."""
    earlier = [cache for one in dataset._inputs() for cache in caches_of(one)]
    is_cache = type(dataset).__name__ in ("CacheDataset", "_SnapshotDataset")
    return [*earlier, dataset] if is_cache and _ends(dataset) else earlier


def _ends(dataset: Any) -> bool:
    if (length := dataset.cardinality()) != tf.data.UNKNOWN_CARDINALITY:
        return bool(length >= 0)
    return not _reads_generator(dataset) and all(map(_ends, dataset._inputs()))


def _reads_generator(dataset: Any) -> bool:
    graphs = (one.function.graph for one in dataset._functions())
    return any(op.type == "GeneratorDataset" for one in graphs for op in one.get_operations())

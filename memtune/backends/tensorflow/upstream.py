"""All that memtune uses of TensorFlow's private interfaces."""

import itertools
import linecache
import sys
import types
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.pyct import loader
from tensorflow.python.data.ops import dataset_ops
from tensorflow.python.eager import context, wrap_function
from tensorflow.python.eager.polymorphic_function import polymorphic_function
from tensorflow.python.framework import config, ops

_generated = itertools.count()


def has_listed_devices() -> bool:
    """Tells whether TensorFlow has looked for devices, which is what starts the CUDA driver."""
    current = context.context_safe()
    return current is not None and current._physical_devices is not None


def private_settings() -> dict[str, Any]:
    """Reads the settings that have no public getter, or one that looks for devices."""
    current = context.context()
    return {
        "intra_op_threads": current._intra_op_parallelism_threads or 0,
        "inter_op_threads": current._inter_op_parallelism_threads or 0,
        "seeded": context.global_seed() is not None,
        "deterministic": config.is_op_determinism_enabled(),
        "soft_placement": current._soft_device_placement,
        "auto_clustering": current._optimizer_jit,
        "optimizer_options": dict(current._optimizer_experimental_options),
    }


def apply_private_settings(settings: dict[str, Any]) -> None:
    """Applies what `private_settings` read in another process, but for the seed."""
    tf.config.threading.set_intra_op_parallelism_threads(settings["intra_op_threads"])
    tf.config.threading.set_inter_op_parallelism_threads(settings["inter_op_threads"])
    if settings["deterministic"]:
        tf.config.experimental.enable_op_determinism()
    if settings["soft_placement"] is not None:
        tf.config.set_soft_device_placement(settings["soft_placement"])
    if settings["auto_clustering"] is not None:
        tf.config.optimizer.set_jit(settings["auto_clustering"])
    tf.config.optimizer.set_experimental_options(settings["optimizer_options"])


def keep_autograph_in_memory() -> None:
    """Stops AutoGraph from writing temporary files, which a killed trial would leave behind."""
    loader.load_source = _load_source


def _load_source(source: str, delete_on_exit: bool) -> tuple[types.ModuleType, str]:
    module = types.ModuleType(f"__autograph_generated_file{next(_generated)}")
    filename = module.__file__ = f"{module.__name__}.py"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec"), vars(module))
    sys.modules[module.__name__] = module
    return module, filename


def is_eager_tensor(value: object) -> bool:
    """Tells a tensor with a value from a symbolic one."""
    return isinstance(value, ops.EagerTensor)


def view_of(tensor: Any) -> Any:
    """Returns a tensor's value; for one in host memory, without the copy that `numpy()` makes."""
    return tensor._numpy()


def function_options(value: object) -> dict[str, Any] | None:
    """Returns the arguments that `tf.function` made a value with, if it did."""
    if type(value) is not polymorphic_function.Function:
        return None
    function: Any = value
    return {
        "input_signature": function.input_signature,
        "autograph": function._autograph,
        "jit_compile": function._jit_compile,
        "reduce_retracing": function._reduce_retracing,
    }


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


def graph_of(dataset: Any) -> bytes:
    """Returns a dataset's graph, with the present values of the variables and tables in it."""
    ignore = tf.data.experimental.ExternalStatePolicy.IGNORE
    with tf.device("/CPU:0"):
        graph = dataset._as_serialized_graph(
            strip_device_assignment=True, external_state_policy=ignore
        )
    definition: bytes = graph.numpy()
    return definition


def dataset_from(definition: Any, constants: dict[str, Any], spec: Any) -> Any:
    """Builds a dataset from `graph_of`'s graph, with tensors in place of some of its nodes."""
    [result] = [node for node in definition.node if node.op == "_Retval"]
    output = result.input[0] if ":" in result.input[0] else f"{result.input[0]}:0"
    definition.node.remove(result)
    inputs = [f"{name}:0" for name in constants]
    with tf.device("/CPU:0"):
        make = wrap_function.function_from_graph_def(definition, inputs, output)
        dataset = dataset_ops._VariantDataset(make(*constants.values()), spec)
    dataset._functions_owner = make  # The dataset's own functions are deleted with it.
    return dataset


def component_specs(spec: Any) -> list[Any]:
    """Flattens an element's spec as its value flattens, with `None` where the value has that."""
    blanked = tf.nest.map_structure(lambda one: None if one.value_type is type(None) else one, spec)
    specs: list[Any] = tf.nest.flatten(blanked, expand_composites=True)
    return specs


def options_of(dataset: Any) -> bytes:
    """Returns a dataset's options, serialised."""
    serialised: bytes = dataset.options()._to_proto().SerializeToString()
    return serialised


def options_from(serialised: bytes) -> Any:
    """Reads what `options_of` wrote."""
    return dataset_ops.DatasetV2._options_tensor_to_options(tf.constant(serialised))

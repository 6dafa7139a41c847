"""All that memtune uses of TensorFlow's private interfaces."""

import contextlib
import ctypes
import functools
import itertools
import linecache
import os
import sys
import types
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.compiler.xla.service import hlo_pb2
from tensorflow.python.autograph.pyct import loader
from tensorflow.python.data.ops import dataset_ops
from tensorflow.python.eager import context, wrap_function
from tensorflow.python.eager.polymorphic_function import (
    compiler_ir,
    concrete_function,
    polymorphic_function,
)
from tensorflow.python.framework import config, kernels, op_def_library, ops
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.util import _pywrap_util_port

from memtune.core.importing import Around
from memtune.core.patching import patched

_REGISTER_XLA_KERNELS = "_ZN10tensorflow13XlaOpRegistry26RegisterCompilationKernelsEv"
# Of the allocator's limit: under 1 MiB of 80 GiB. Zero would mean the default, which is 128 MiB.
_MOST_UNUSED_SHARE = 1e-5

_generated = itertools.count()


def has_listed_devices() -> bool:
    """Tells whether TensorFlow has looked for devices, which is what starts the CUDA driver."""
    current = context.context_safe()
    return current is not None and current._physical_devices is not None


def has_started() -> bool:
    """Tells whether TensorFlow has made its devices, which is when it reads their limits."""
    current = context.context_safe()
    return current is not None and bool(current._initialized)


def around_start(around: Around) -> None:
    """Has TensorFlow make its devices inside `around()`."""
    start = context.Context.ensure_initialized

    def start_inside(current: Any) -> None:
        context.Context.ensure_initialized = start
        with around():
            start(current)
            register_kernels()

    context.Context.ensure_initialized = start_inside


def stop_rounding_up() -> None:
    """Has the allocator split each block to the size that was asked for, once TensorFlow starts.

    By default a tensor may get a block of nearly twice its size, all of which counts as in use:
    towards the peak, and towards the cap.
    """
    current = context.context()
    config = current._config or tf.compat.v1.ConfigProto()
    options = config.gpu_options.experimental
    if not options.internal_fragmentation_fraction:
        options.internal_fragmentation_fraction = _MOST_UNUSED_SHARE
    current._config = config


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


@functools.cache
def register_kernels() -> None:
    """Fills the tables of kernels, which the first operation of a process spends 0.1 s on.

    No device is looked for. XLA's table has no Python binding, and a build that does not export
    the function fills it later as usual.
    """
    with contextlib.suppress(OSError, AttributeError):
        path = Path(tf.sysconfig.get_lib(), "libtensorflow_cc.so.2")
        ctypes.CDLL(os.fspath(path), os.RTLD_NOLOAD)[_REGISTER_XLA_KERNELS]()
    kernels.get_registered_kernels_for_op("AddV2")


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


def is_plain_variable(value: object) -> bool:
    """Tells a variable with one value from one that is spread over devices."""
    return isinstance(value, resource_variable_ops.BaseResourceVariable)


def default_of(table: Any) -> Any:
    """Returns what a lookup table answers for a key that it does not hold."""
    return table._default_value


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


def variables_of(dataset: Any) -> list[Any]:
    """Returns the variables that a dataset's functions read."""
    own = [variable for one in dataset._functions() for variable in one.function.variables]
    return own + [variable for one in dataset._inputs() for variable in variables_of(one)]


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


def variable_without_value(**arguments: Any) -> Any:
    """Returns a variable that has a handle, a shape and a type, and takes no memory."""
    return resource_variable_ops.UninitializedVariable(**arguments)


def is_kept_off_the_gpu() -> bool:
    """Tells whether there is a GPU, and the user's `tf.device` puts new variables on the host."""
    return "CPU" in context.context().device_name and context.num_gpus() > 0


def pools_host_memory() -> bool:
    """Tells whether host tensors come from a pool, as with oneDNN, and not from `malloc`."""
    by_choice = os.environ.get("TF_CPU_ALLOCATOR_USE_BFC", "").lower() in ("1", "true")
    return by_choice or bool(_pywrap_util_port.IsMklEnabled())


def convolves_with_eigen() -> bool:
    """Tells whether convolutions use TensorFlow's own kernels, and neither oneDNN nor cuDNN."""
    return not (_pywrap_util_port.IsMklEnabled() or context.num_gpus())


@functools.cache
def check_types_quickly() -> None:
    """Saves an eighth of all tracing, in which TensorFlow words errors that it does not raise."""
    check = op_def_library._SatisfiesTypeConstraint

    def check_if_need_be(dtype: Any, attribute: Any, *args: Any, **kwargs: Any) -> None:
        if getattr(dtype, "as_datatype_enum", dtype) not in attribute.allowed_values.list.type:
            check(dtype, attribute, *args, **kwargs)

    op_def_library._SatisfiesTypeConstraint = check_if_need_be


def enclosing_function() -> Any:
    """Returns the graph of the function that is being traced, from within its loops too."""
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return graph


def in_order(graph: Any) -> list[Any]:
    """Returns a graph's operations, each after those that it depends on.

    The order of creation will not do: taking a gradient gives the forward loop new inputs.
    """
    ordered: dict[str, Any] = {}
    for last in graph.get_operations():
        stack = [last]
        while stack:
            op = stack[-1]
            sources = (*(tensor.op for tensor in op.inputs), *op.control_inputs)
            if missing := [source for source in sources if source.name not in ordered]:
                stack += missing
            else:
                ordered[op.name] = stack.pop()
    return list(ordered.values())


def is_stateful(op: Any) -> bool:
    """Tells whether an operation does more than work out its outputs from its inputs."""
    return bool(op._is_stateful)


def attributes(op: Any) -> tuple[tuple[str, bytes], ...]:
    """Returns an operation's attributes, for comparison."""
    pairs = op.node_def.attr.items()
    return tuple(sorted((name, one.SerializeToString()) for name, one in pairs if name[0] != "_"))


def shape_of(tensor: Any) -> tuple[int | None, ...] | None:
    """Returns a tensor's shape, or `None` if not even its rank is known."""
    shape: tuple[int | None, ...] | None = tensor._shape_tuple()
    return shape


def is_compiled(op: Any, attribute: str) -> bool:
    """Tells whether XLA compiles the function that one of an operation's attributes names."""
    attributes = op.graph._get_function(op.get_attr(attribute).name).cached_definition.attr
    return any(
        "_XlaMustCompile" in one and one["_XlaMustCompile"].b
        for one in (attributes, op.node_def.attr)
    )


def is_in_jit_scope(op: Any) -> bool:
    """Tells whether `tf.xla.experimental.jit_scope` has marked an operation for XLA."""
    try:
        return bool(op.get_attr("_XlaCompile"))
    except ValueError:
        return False


def function_graph(op: Any, attribute: str) -> Any:
    """Returns the graph of the function that one of an operation's attributes names."""
    function = op.graph._get_function(op.get_attr(attribute).name)
    return function.graph


def before_calls(notify: Callable[[Any, list[Any]], None]) -> AbstractContextManager[None]:
    """Calls `notify(function, tensors)` whenever a traced function is about to be called."""
    call = concrete_function.ConcreteFunction._call_flat

    def notify_and_call(function: Any, tensor_inputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        notify(function, tensor_inputs)
        return call(function, tensor_inputs, *args, **kwargs)

    return patched(concrete_function.ConcreteFunction, "_call_flat", notify_and_call)


def compiled_bytes(function: Any, specs: list[Any]) -> int | None:
    """Compiles a function with XLA, and returns what it allocates besides its arguments."""
    with tf.init_scope():
        emit = compiler_ir.from_concrete_function(function, specs)
        program = hlo_pb2.HloProto.FromString(emit("optimized_hlo_proto_serialized"))
    allocations = program.buffer_assignment.buffer_allocations
    # Constants are loaded with the program, and a thread's own memory is on its stack or in its
    # registers. Neither comes from the allocator that a cap applies to.
    own = [
        one.size
        for one in allocations
        if not (one.is_entry_computation_parameter or one.is_constant or one.is_thread_local)
    ]
    return sum(own) if allocations else None

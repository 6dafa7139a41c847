"""What estimating memory needs of TensorFlow: variables without values, graphs, and XLA's plan."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf
from tensorflow.compiler.xla.service import hlo_pb2
from tensorflow.python.eager.polymorphic_function import compiler_ir
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.framework.func_graph import FuncGraph
from tensorflow.python.ops.resource_variable_ops import UninitializedVariable
from tensorflow.python.util._pywrap_util_port import IsMklEnabled

from memtune.compat import keras_tracing, versions
from memtune.compat.tensorflow import runtime
from memtune.core.patching import patched

# These are used in the user's own `build`, so one that is gone must raise here already.
versions.require_names(FuncGraph.__module__, "is_control_flow_graph", "outer_graph")
_map_aggregation = keras.Variable._map_aggregation


class DeferredVariable(keras_tracing.Deferred):
    """A variable with a real TensorFlow handle, and no memory behind it."""

    @classmethod
    def defer(cls, variable: Any, initializer: Any, owner: Any) -> None:
        if owner.need_values:
            # TensorFlow discards a trace that creates a variable, and with it whatever a layer's
            # `build` did there. It must do so now too, or that would be done in every step.
            tf.Variable(0, trainable=False)
        super().defer(variable, initializer, owner)
        if vars(variable).get("_value") is not None:  # An optimizer knows it by its handle.
            return
        vars(variable)["_value"] = UninitializedVariable(
            shape=tuple(variable.shape),
            dtype=variable._dtype,
            trainable=variable.trainable,
            name=variable.name,
            aggregation=_map_aggregation(variable, variable.aggregation),
        )

    def placeholder(self) -> Any:
        return vars(self)["_value"]

    def _direct_assign(self, value: Any) -> None:
        if self.is_offloaded and tf.executing_eagerly():
            self.first_values.assign(value)
        elif self.owner.need_values or not tf.executing_eagerly():
            keras.Variable._direct_assign(self, value)

    def store(self, make: Callable[[], Any] | None) -> None:
        if make is None:
            self.store_uninitialized(self.shape)
        else:
            self._store(make, self.shape)

    def store_uninitialized(self, shape: Any) -> None:
        """Puts memory of that shape behind the handle, and leaves it untouched."""
        self._store(lambda: tf.raw_ops.Empty(shape=tuple(shape), dtype=self._dtype), shape)

    def _store(self, make: Callable[[], Any], shape: Any) -> None:
        handle = self.placeholder().handle
        with tf.init_scope(), tf.device(handle.device):
            value = tf.convert_to_tensor(make(), self._dtype)
            value.shape.assert_is_compatible_with(shape)
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def is_kept_off_the_gpu() -> bool:
    """Tells whether there is a GPU, and the user's `tf.device` puts new variables on the host."""
    return "CPU" in runtime.current_context().device_name and _has_gpu()


def pools_host_memory() -> bool:
    """Tells whether host tensors come from a pool, as with oneDNN, and not from `malloc`."""
    by_choice = os.environ.get("TF_CPU_ALLOCATOR_USE_BFC", "").lower() in ("1", "true")
    return by_choice or _uses_onednn()


def convolves_with_eigen() -> bool:
    """Tells whether convolutions use TensorFlow's own kernels, and neither oneDNN nor cuDNN."""
    return not (_uses_onednn() or _has_gpu())


def _has_gpu() -> bool:
    return bool(tf.config.list_logical_devices("GPU"))


def _uses_onednn() -> bool:
    return bool(IsMklEnabled())


def enclosing_function() -> Any:
    """Returns the graph of the function that is being traced, from within its loops too."""
    graph = tf.compat.v1.get_default_graph()
    while isinstance(graph, FuncGraph) and graph.is_control_flow_graph:
        graph = graph.outer_graph
    return graph


def is_for_shapes_only(graph: Any) -> bool:
    """Tells whether Keras has made a graph to find some shapes, and will never run it."""
    return keras_tracing.is_inferring_shapes() and bool(graph.name.startswith("scratch_graph"))


def function_graph(op: Any, function: Any) -> Any:
    """Returns the graph of a function that is among an operation's attributes."""
    return op.graph._get_function(function.name).graph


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


def in_each_layer(notify: Callable[[Any], None]) -> AbstractContextManager[object]:
    """Calls `notify(layer)` whenever a layer has opened its name scope."""
    open_scope = keras.Layer._open_name_scope

    @contextlib.contextmanager
    def open_and_notify(layer: keras.Layer) -> Iterator[None]:
        with open_scope(layer):
            notify(layer)
            yield

    return patched(keras.Layer, "_open_name_scope", open_and_notify)


@contextlib.contextmanager
def following_fit(
    model: Any, train_step: Callable[[Any], Any], before_call: Callable[[Any, list[Any]], None]
) -> Iterator[None]:
    """Has `fit` trace another `train_step`, and announce each traced function that it calls.

    Args:
        before_call: Takes the function, and the tensors that it is about to be called with.
    """
    call = ConcreteFunction._call_flat

    def notify_and_call(function: Any, tensor_inputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        before_call(function, tensor_inputs)
        return call(function, tensor_inputs, *args, **kwargs)

    with (
        patched(ConcreteFunction, "_call_flat", notify_and_call),
        patched(model, "train_step", train_step),
    ):
        yield


def stablehlo(function: Any, specs: list[Any]) -> str:
    """Returns the program that TensorFlow hands to XLA for a function, as text."""
    return str(_compiler_ir(function, specs, "stablehlo"))


def compiled_bytes(function: Any, specs: list[Any]) -> tuple[int, int] | None:
    """Compiles a function with XLA.

    Returns:
        What it allocates besides its arguments, and the largest workspace of a library in that.
    """
    program = hlo_pb2.HloProto.FromString(
        _compiler_ir(function, specs, "optimized_hlo_proto_serialized")
    )
    allocations = program.buffer_assignment.buffer_allocations
    # Constants are loaded with the program, and a thread's own memory is on its stack or in its
    # registers. Neither comes from the allocator that a cap applies to.
    own = [
        one.size
        for one in allocations
        if not (one.is_entry_computation_parameter or one.is_constant or one.is_thread_local)
    ]
    # A call of cuDNN or cuBLAS returns its workspace as the last of its results.
    workspaces = [
        math.prod(one.shape.tuple_shapes[-1].dimensions)
        for computation in program.hlo_module.computations
        for one in computation.instructions
        if one.custom_call_target.startswith(("__cudnn", "__cublas")) and one.shape.tuple_shapes
    ]
    return (sum(own), max(workspaces, default=0)) if allocations else None


def _compiler_ir(function: Any, specs: list[Any], stage: str) -> Any:
    with tf.init_scope():
        return compiler_ir.from_concrete_function(function, specs)(stage)

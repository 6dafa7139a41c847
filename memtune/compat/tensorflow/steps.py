"""What training in less memory needs of TensorFlow, and of Keras on it."""

import contextlib
import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf
from keras.src.backend.tensorflow import trainer
from tensorflow.python.eager import context, record
from tensorflow.python.framework.ops import get_gradient_function


def without_recording() -> AbstractContextManager[None]:
    """Keeps every `GradientTape` from holding the tensors of a block."""
    stopped: AbstractContextManager[None] = record.stop_recording()
    return stopped


def is_recording(tensor: Any = None) -> bool:
    """Tells whether a `GradientTape` is recording, or if a tensor is given, following that."""
    is_open = record.could_possibly_record()
    return bool(is_open and (tensor is None or record.should_record_backprop([tensor])))


def record_operation(outputs: list[Any], inputs: list[Any], backward: Any) -> None:
    """Tells each tape how to pass gradients back. Unlike `tf.custom_gradient`, it holds neither."""
    record.record_operation("Stage", outputs, inputs, backward)


@contextlib.contextmanager
def without_constant_folding() -> Iterator[None]:
    """Covers a function's call. Folding keeps constants as large as activations, for good."""
    here = context.context()
    before = here.function_call_options
    here.function_call_options = context.FunctionCallOptions(
        before.executor_type, _without_folding(before.config_proto_serialized)
    )
    try:
        yield
    finally:
        here.function_call_options = before


@functools.cache
def _without_folding(serialized: bytes) -> Any:
    config = tf.compat.v1.ConfigProto.FromString(serialized)
    options = config.graph_options.rewrite_options
    options.constant_folding = options.OFF
    return config


def memory_of(tensor: Any) -> Any:
    """Returns a NumPy array that on a CPU is the tensor's own memory."""
    return tensor._numpy()


def custom_gradient_of(op: Any) -> Any:
    """Returns `function(op, *upstream)` if `tf.custom_gradient` has made the operation."""
    return get_gradient_function(op) if "_gradient_op_type" in op.node_def.attr else None


def logits_of(tensor: Any) -> Any:
    """Returns the logits that an activation has attached to its output, for a cross-entropy."""
    return getattr(tensor, "_keras_logits", None)


def set_logits(tensor: Any, logits: Any) -> None:
    """Attaches them."""
    tensor._keras_logits = logits


def join_outputs(tensors: list[Any]) -> Any:
    """Joins outputs as `predict` does: into a ragged tensor, if their shapes differ."""
    return trainer.convert_to_np_if_not_ragged(trainer.potentially_ragged_concat(tensors))

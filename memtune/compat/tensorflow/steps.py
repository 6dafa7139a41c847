"""What training in less memory needs of TensorFlow, and of Keras on it."""

from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf
from keras.src.backend.tensorflow import trainer
from tensorflow.compiler.tf2xla.ops.gen_xla_ops import xla_optimization_barrier
from tensorflow.python.eager.record import stop_recording
from tensorflow.python.framework.ops import get_gradient_function

from memtune.core.patching import patched


def without_recording() -> AbstractContextManager[None]:
    """Keeps every `GradientTape` from holding the tensors of a block."""
    stopped: AbstractContextManager[None] = stop_recording()
    return stopped


def barrier(tensors: list[Any]) -> list[Any]:
    """Under XLA, returns the same values once all are known, and hides where they came from."""
    return list(xla_optimization_barrier(tensors))


def custom_gradient_of(op: Any) -> Any:
    """Returns `function(op, *upstream)` if `tf.custom_gradient` has made the operation."""
    return get_gradient_function(op) if "_gradient_op_type" in op.node_def.attr else None


def logits_of(tensor: Any) -> Any:
    """Returns the logits that an activation has attached to its output, for a cross-entropy."""
    return getattr(tensor, "_keras_logits", None)


def set_logits(tensor: Any, logits: Any) -> None:
    """Attaches them."""
    tensor._keras_logits = logits


def joining_outputs_on_host() -> AbstractContextManager[None]:
    """Keeps `predict` from copying all of its outputs to the GPU in order to join them."""
    join = trainer.potentially_ragged_concat

    def join_on_host(tensors: list[Any]) -> Any:
        with tf.device("/CPU:0"):
            return join(tensors)

    return patched(trainer, "potentially_ragged_concat", join_on_host)

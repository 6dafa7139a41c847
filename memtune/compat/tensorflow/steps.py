"""What training in less memory needs of TensorFlow, and of Keras on it."""

import contextlib
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from memtune.compat.features import Feature
from memtune.core.patching import patched

_TRAINER = "keras.src.backend.tensorflow.trainer"

PLANS = Feature(
    "train a model in less memory on TensorFlow",
    (
        "tensorflow.compiler.tf2xla.ops.gen_xla_ops:xla_optimization_barrier",
        "tensorflow:Graph._get_function",
        "tensorflow.python.eager.record:stop_recording",
        "tensorflow.python.framework.ops:get_gradient_function",
        "_keras_logits in keras:activations.sigmoid",
    ),
    "fit, evaluate, predict, plan and rescue= refuse to run.",
)
OUTPUTS_ON_HOST = Feature(
    "join the outputs of predict on the host",
    (f"{_TRAINER}:potentially_ragged_concat",),
    "They are joined on the GPU, which needs room for all of them.",
)


def without_recording() -> AbstractContextManager[None]:
    """Keeps every `GradientTape` from holding the tensors of a block."""
    from tensorflow.python.eager import record

    stopped: AbstractContextManager[None] = record.stop_recording()
    return stopped


def barrier(tensors: list[Any]) -> list[Any]:
    """Under XLA, returns the same values once all are known, and hides where they came from."""
    from tensorflow.compiler.tf2xla.ops import gen_xla_ops

    return list(gen_xla_ops.xla_optimization_barrier(tensors))


def graph_of_function(graph: Any, name: str) -> Any:
    """Returns the graph of a function that another graph calls."""
    return graph._get_function(name).graph


def custom_gradient_of(op: Any) -> Any:
    """Returns `function(op, *upstream)` if `tf.custom_gradient` has made the operation."""
    from tensorflow.python.framework.ops import get_gradient_function

    return get_gradient_function(op) if "_gradient_op_type" in op.node_def.attr else None


def logits_of(tensor: Any) -> Any:
    """Returns the logits that an activation has attached to its output, for a cross-entropy."""
    return getattr(tensor, "_keras_logits", None)


def set_logits(tensor: Any, logits: Any) -> None:
    """Attaches them."""
    tensor._keras_logits = logits


def joining_outputs_on_host() -> AbstractContextManager[None]:
    """Keeps `predict` from copying all of its outputs to the GPU in order to join them."""
    if not OUTPUTS_ON_HOST.is_available():
        return contextlib.nullcontext()
    from keras.src.backend.tensorflow import trainer

    join = trainer.potentially_ragged_concat

    def join_on_host(tensors: list[Any]) -> Any:
        with tf.device("/CPU:0"):
            return join(tensors)

    return patched(trainer, "potentially_ragged_concat", join_on_host)

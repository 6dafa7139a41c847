"""Running a step in less memory on TensorFlow."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import keras
import tensorflow as tf

from memtune.backends import steps
from memtune.backends.dataflow import Step
from memtune.backends.programs import Program
from memtune.backends.steps import Mode, Tensors
from memtune.backends.tensorflow import programs
from memtune.backends.tensorflow.tracer import StepTracer
from memtune.compat import keras_copying, keras_steps
from memtune.compat.tensorflow import steps as hooks
from memtune.core.units import MIB

T = TypeVar("T")
_ACTIVATIONS = {"Softmax": tf.nn.softmax, "Sigmoid": tf.sigmoid}


class Steps(steps.Steps):
    """See `steps.Steps`."""

    splitting_bytes = 60 * MIB

    def next_batch(self, args: tuple[Any, ...]) -> Any:
        def is_absent(value: Any) -> bool:  # `tf.data` cannot hold `None` itself.
            return isinstance(value, tf.experimental.Optional)

        return keras.tree.map_structure(
            lambda one: None if is_absent(one) else one, next(iter(args[0]))
        )

    def outputs_on_host(self) -> AbstractContextManager[None]:
        return hooks.joining_outputs_on_host()

    def why_not(self, model: Any) -> str | None:
        is_default = type(model.distribute_strategy).__name__ == "_DefaultDistributionStrategy"
        return None if is_default else "it runs under a distribution strategy"

    def describe(self, model: Any, mode: Mode, batch: Any) -> tuple[Step, int]:
        tracer = StepTracer(lambda: None, need_values=True)
        return tracer.trace_by_path(model, mode, steps.as_symbolic(batch)), steps.rows_of(batch)

    def trace(
        self,
        model: Any,
        function: Callable[[Tensors, Tensors], Tensors],
        batch: Tensors,
        variables: Tensors,
    ) -> Program:
        return programs.trace(function, batch, variables)

    def own_state(self, model: Any) -> Tensors:
        held = (one for layer in keras_copying.all_layers(model) for one in vars(layer).values())
        return [one for one in held if isinstance(one, tf.Variable)]

    def saving_own_state(self, model: Any) -> Callable[[], None]:
        saved = [(one, one.numpy()) for one in self.own_state(model)]

        def restore() -> None:
            for variable, value in saved:
                variable.assign(value)

        return restore

    def compile(self, model: Any, function: Callable[..., T]) -> Callable[..., T]:
        if self.instead_of_running:
            return self.instead_of_running(functools.partial(_lower, function))
        compiled: Callable[..., T] = tf.function(
            function, autograph=False, jit_compile=model.jit_compile, reduce_retracing=True
        )
        return compiled

    def gradients(
        self,
        function: Callable[[Tensors, Tensors], tuple[Any, T]],
        weights: Tensors,
        inputs: Tensors,
    ) -> tuple[Tensors, Tensors, T]:
        variables = list(map(keras_steps.stored_value, weights))
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            target, rest = function(variables, inputs)
        of_weights, of_inputs = tape.gradient(target, [variables, inputs])
        return of_weights, steps.map_tensors(tf.convert_to_tensor, of_inputs), rest

    def add(self, first: Any, second: Any) -> Any:
        if isinstance(first, tf.IndexedSlices) and isinstance(second, tf.IndexedSlices):
            # As for a whole batch, an embedding's gradient has one slice for each lookup.
            values = tf.concat([first.values, second.values], 0)
            indices = tf.concat([first.indices, second.indices], 0)
            return tf.IndexedSlices(values, indices, first.dense_shape)
        return tf.add(first, second)

    def updater(self, model: Any, weights: Tensors) -> Callable[[Tensors], None]:
        def update(gradients: Tensors) -> None:
            model.optimizer.apply_gradients(zip(gradients, weights, strict=True))

        return self.compile(model, update)

    def recompute(
        self, model: Any, function: Callable[[Tensors], tuple[Tensors, Tensors]], inputs: Tensors
    ) -> tuple[Tensors, Tensors]:
        is_compiled = model.jit_compile and not tf.executing_eagerly()
        others: Tensors = []

        def forward(*given: Any) -> tuple[Tensors, Callable[..., Any]]:
            def backward(*upstream: Any, variables: Sequence[Any] = ()) -> tuple[Tensors, Tensors]:
                # Without these two waits, the second pass could run as early as the first, and
                # the weights' gradients as late as the optimizer. Both keep activations alive.
                # XLA waits only for those results of a barrier that something reads.
                known = [one for one in upstream if one is not None]
                waiting = _after(known, [*given, *upstream], is_compiled)
                again, passed = waiting[: len(given)], waiting[len(given) :]
                with tf.control_dependencies(list(map(_values, known))), tf.GradientTape() as tape:
                    tape.watch(again)
                    outputs = function(again)[0]
                pairs = [pair for pair in zip(outputs, passed, strict=True) if pair[1] is not None]
                targets, seeds = [one for one, _ in pairs], [one for _, one in pairs]
                of_inputs, of_weights = tape.gradient(targets, [again, list(variables)], seeds)
                found = [*of_inputs, *of_weights]
                found = _after(found, found, is_compiled)
                return found[: len(given)], found[len(given) :]

            with hooks.without_recording():
                outputs, others[:] = function(list(given))
            return outputs, backward

        return list(tf.custom_gradient(forward)(*inputs)), others

    def read(self, value: Any) -> Any:
        return tf.convert_to_tensor(value)

    def copy(self, value: Any) -> Any:
        return tf.identity(value)

    def is_dense(self, value: Any) -> bool:
        return isinstance(value, tf.Tensor)

    def to_parts(self, tensor: Any) -> dict[str, Any]:
        """A cross-entropy looks for the logits behind a tensor, and otherwise clips it."""
        parts = super().to_parts(tensor)
        if (logits := hooks.logits_of(tensor)) is not None:
            parts["logits"] = logits
        elif tf.is_symbolic_tensor(tensor) and tensor.op.type in _ACTIVATIONS:
            del parts["value"]
            parts[tensor.op.type] = tensor.op.inputs[0]
        return parts

    def from_parts(self, parts: dict[str, Any]) -> Any:
        for name in parts.keys() & _ACTIVATIONS:
            parts = {**parts, "value": _ACTIVATIONS[name](parts[name])}
        if "logits" in parts:
            hooks.set_logits(parts["value"], parts["logits"])
        return super().from_parts(parts)

    def to_host(self, tensor: Any) -> Any:
        with tf.device("/CPU:0"):
            return tf.identity(tensor)

    def join_on_host(self, tensors: Sequence[Any]) -> Any:
        with tf.device("/CPU:0"):
            return tf.concat(list(tensors), 0)


def _lower(function: Callable[..., Any], *args: Any) -> tuple[str, Any]:
    def like(tensor: Any) -> Any:
        """The shape of an embedding's sparse gradient is a result too, and a constant."""
        if not tf.is_tensor(tensor):
            return tensor
        value = tf.get_static_value(tensor)
        shape = [size or 1 for size in tensor.shape]
        return tf.zeros(shape, tensor.dtype) if value is None else tf.constant(value, tensor.dtype)

    def noting_results(*args: Any) -> Any:
        results = function(*args)
        with tf.init_scope():
            zeros[:] = [tf.nest.map_structure(like, results, expand_composites=True)]
        return results

    zeros: list[Any] = []
    traced = tf.function(noting_results, autograph=False, jit_compile=True)
    return traced.experimental_get_compiler_ir(*args)("stablehlo"), zeros[0]


def _values(gradient: Any) -> Any:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def _after(awaited: Tensors, tensors: Tensors, is_compiled: bool) -> Tensors:
    """Returns `tensors`, which nothing can read until the `awaited` ones are computed."""
    awaited = [_values(one) for one in awaited if one is not None]
    present = [one for one in tensors if isinstance(one, tf.Tensor)]
    if is_compiled and present:  # XLA ignores control dependencies.
        present = hooks.barrier([*present, *awaited])[: len(present)]
    else:
        with tf.control_dependencies(awaited):
            present = list(map(tf.identity, present))
    return [present.pop(0) if isinstance(one, tf.Tensor) else one for one in tensors]

"""Tracing a model's step before its weights exist."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from memtune.backends.dataflow import Runtime, Step, Untraceable
from memtune.backends.keras_weights import outer_layers
from memtune.backends.tensorflow import graphs, upstream
from memtune.backends.tensorflow.weights import Handles
from memtune.patching import patched


class StepTracer(Handles):
    """See `Tracer`."""

    def trace(self, model: keras.Model, batch: Any, training: bool) -> Step:
        _check_traceable(model)
        specs = keras.tree.map_structure(_as_spec, batch)
        layers: dict[str, str] = {}
        step = self._noting(model, model.train_step if training else model.predict_step, layers)
        function = tf.function(step, autograph=False, jit_compile=model.jit_compile)
        try:
            return self._describe(function.get_concrete_function(specs), layers, model, training)
        finally:
            self.steps.clear()

    @contextlib.contextmanager
    def watching(
        self,
        model: keras.Model,
        rows: int | None,
        on_step: Callable[[Callable[[], Step]], None],
    ) -> Iterator[None]:
        _check_traceable(model)
        layers: dict[str, str] = {}
        step = model.train_step
        noting = self._noting(model, step, layers)
        is_watching = True

        def stop() -> None:
            nonlocal is_watching
            is_watching = False
            self.steps.clear()
            hooks.close()

        def describe(function: Any) -> Step:
            [batch], _ = function.structured_input_signature
            if rows is None or all(map(_is_fixed, keras.tree.flatten(batch))):
                return self._describe(function, layers, model, training=True)
            # With `steps_per_execution`, Keras traces one step for batches of any size.
            sized = keras.tree.map_structure(functools.partial(_as_spec, rows=rows), batch)
            return self.trace(model, sized, training=True)

        def before_call(function: Any) -> None:
            if function.graph in self.steps:
                stop()
                on_step(lambda: describe(function))
                self.allocate()

        def train_step(data: Any) -> Any:  # Keras keeps it, and may trace it again later.
            return noting(data) if is_watching else step(data)

        with contextlib.ExitStack() as hooks:
            hooks.enter_context(upstream.before_calls(before_call))
            hooks.enter_context(patched(model, "train_step", train_step))
            try:
                yield
            finally:
                stop()

    def _noting(
        self, model: keras.Model, step: Callable[[Any], Any], layers: dict[str, str]
    ) -> Callable[[Any], Any]:
        """Lets a step be traced without its weights, and notes each layer's name scope."""
        open_scope = keras.Layer._open_name_scope
        names = {id(model): "", **{id(layer): layer.name for layer in outer_layers(model)}}

        @contextlib.contextmanager
        def open_and_note(layer: keras.Layer) -> Iterator[None]:
            with open_scope(layer):
                if id(layer) in names:
                    layers[tf.get_current_name_scope()] = names[id(layer)]
                yield

        def one_step(data: Any) -> Any:
            if not tf.executing_eagerly():
                self.steps.append(tf.compat.v1.get_default_graph())
            with patched(keras.Layer, "_open_name_scope", open_and_note):
                return step(data)

        return one_step

    def _describe(
        self, function: Any, layers: dict[str, str], model: keras.Model, training: bool
    ) -> Step:
        specs = [one for one in tf.nest.flatten(function.structured_input_signature) if one]
        if not all(map(_is_fixed, specs)):
            raise Untraceable("its inputs are ragged or sparse, or their shapes are not fixed")
        rows = next((one.shape[0] for one in specs if one.shape.rank), 1)
        operations, traced = graphs.operations_of(function.graph, layers, rows)
        batch_bytes = sum(one.shape.num_elements() * one.dtype.size for one in specs)

        def ask_compiler() -> int | None:
            with contextlib.suppress(tf.errors.OpError, ValueError), self.backed_by_junk():
                return upstream.compiled_bytes(function, specs)
            return None

        compiler = ask_compiler if model.jit_compile else None
        runtime = Runtime.TENSORFLOW_POOLED if upstream.pools_host_memory() else Runtime.TENSORFLOW
        return Step(operations, traced, batch_bytes, training, runtime, compiler)


def _check_traceable(model: keras.Model) -> None:
    if model.run_eagerly or tf.config.functions_run_eagerly():
        raise Untraceable("it runs eagerly")
    if model.distribute_strategy.num_replicas_in_sync > 1:
        raise Untraceable("it runs under a distribution strategy")


def _as_spec(tensor: Any, rows: int | None = None) -> Any:
    if not isinstance(tensor, keras.KerasTensor | tf.TensorSpec):
        return tensor
    shape = list(tensor.shape)
    if shape and shape[0] is None:
        shape[0] = rows
    return tf.TensorSpec(shape, tensor.dtype)


def _is_fixed(spec: Any) -> bool:
    return spec is None or (isinstance(spec, tf.TensorSpec) and spec.shape.is_fully_defined())

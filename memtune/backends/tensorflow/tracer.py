"""Tracing a model's step before its weights exist."""

import contextlib
import os
import re
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from memtune.backends.dataflow import Compiled, Runtime, Step, Untraceable
from memtune.backends.tensorflow import graphs
from memtune.backends.tensorflow.weights import TensorFlowWeights
from memtune.budget.known_gpus import KnownGpu
from memtune.compat.tensorflow import tracing

_NOT_FIXED = "its inputs are ragged or sparse, or their shapes are not fixed"


class _Traced(NamedTuple):
    """A graph that runs a training step.

    Attributes:
        trained: The `id` of each weight that was trainable when it was traced.
        batch: The step's signature, if the graph is that of a loop around the step.
    """

    trained: frozenset[int]
    batch: Any = None


@dataclass
class _History:
    """What is remembered from one `fit` of a model to the next, since Keras keeps its traces.

    Attributes:
        noting: The step to trace, while a `fit` waits for its first one.
        checked: The signature of the batch that was last described.
    """

    graphs: weakref.WeakKeyDictionary[Any, _Traced] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    noting: Callable[[Any], Any] | None = None
    checked: Any = None


class StepTracer(TensorFlowWeights):
    """See `Tracer`."""

    def __init__(self, before_allocating: Callable[[], None], need_values: bool) -> None:
        super().__init__(before_allocating, need_values)
        self._histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()

    def trace(self, model: keras.Model, batch: Any, training: bool) -> Step:
        step = model.train_step if training else model.predict_step
        return self._trace(model, step, batch, training)

    def trace_validation(self, model: keras.Model, batch: Any) -> Step:
        with tf.init_scope():  # Keras may be in the middle of tracing it too.
            return self._trace(model, model.test_step, batch, training=False)

    def _trace(
        self, model: keras.Model, step: Callable[[Any], Any], batch: Any, training: bool
    ) -> Step:
        _check_traceable(model)
        specs = keras.tree.map_structure(_as_spec, batch)
        layers: dict[str, str] = {}
        noting = self._noting(model, step, layers)
        function = tf.function(noting, autograph=False, jit_compile=model.jit_compile)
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
        history = self._histories.setdefault(model, _History())
        history.noting = self._noting(model, step, layers)

        def stop() -> None:
            history.noting = None
            self.steps.clear()
            patches.close()

        def describe(function: Any, batch: Any, is_new: bool) -> Step:
            if is_new and batch == function.structured_input_signature[0][0]:
                return self._describe(function, layers, model, training=True)
            if not all(map(_is_fixed, keras.tree.flatten(batch))):
                raise Untraceable(_NOT_FIXED)
            if history.graphs[function.graph].trained != _trained(model):
                raise Untraceable("its layers were frozen or unfrozen without another compile")
            # Keras's own trace is for batches of any size, or is that of an earlier `fit`.
            return self.trace(model, batch, training=True)

        def before_call(function: Any, tensors: list[Any]) -> None:
            if (traced := history.graphs.get(function.graph)) is None:
                return
            is_new = function.graph in self.steps
            stop()
            if traced.batch is None:
                [batch], _ = function.structured_input_signature
                # A later `fit` calls only Keras's loop over steps.
                if not tf.executing_eagerly():
                    history.graphs[tracing.enclosing_function()] = traced._replace(batch=batch)
                batch = _sized(batch, rows, tensors)
            else:
                batch = _sized(traced.batch, rows, [])
            if is_new or batch != history.checked:
                history.checked = batch
                on_step(lambda: describe(function, batch, is_new))
            self.allocate()

        def train_step(data: Any) -> Any:  # Keras keeps it, and may trace it again later.
            if not tf.executing_eagerly():
                history.graphs[tf.compat.v1.get_default_graph()] = _Traced(_trained(model))
            return (history.noting or step)(data)

        with contextlib.ExitStack() as patches:
            patches.enter_context(tracing.following_fit(model, train_step, before_call))
            try:
                yield
            finally:
                stop()

    def _noting(
        self, model: keras.Model, step: Callable[[Any], Any], layers: dict[str, str]
    ) -> Callable[[Any], Any]:
        """Lets a step be traced without its weights, and notes each layer's name scope."""
        names = {id(model): "", **self._labels(model)}

        def note_scope(layer: keras.Layer) -> None:
            if id(layer) in names:
                layers[tf.get_current_name_scope()] = names[id(layer)]

        def one_step(data: Any) -> Any:
            if not tf.executing_eagerly():
                self.steps.append(tf.compat.v1.get_default_graph())
            with tracing.in_each_layer(note_scope):
                return step(data)

        return one_step

    def _describe(
        self, function: Any, layers: dict[str, str], model: keras.Model, training: bool
    ) -> Step:
        specs = [one for one in tf.nest.flatten(function.structured_input_signature) if one]
        if not all(map(_is_fixed, specs)):
            raise Untraceable(_NOT_FIXED)
        rows = next((one.shape[0] for one in specs if one.shape.rank), 1)
        operations, traced, calls_xla = graphs.operations_of(function.graph, layers, rows)
        batch_bytes = sum(one.shape.num_elements() * one.dtype.size for one in specs)

        def ask_compiler(gpu: KnownGpu | None) -> Compiled | None:
            with self.with_untouched_memory():
                if gpu:
                    from memtune.backends.jax import executables

                    return executables.memory_on(gpu, tracing.stablehlo(function, specs))
                with contextlib.suppress(tf.errors.OpError, ValueError):
                    sizes = tracing.compiled_bytes(function, specs)
                    return sizes and Compiled(*sizes)
            return None

        compiler = ask_compiler if model.jit_compile else None
        runtime = Runtime.TENSORFLOW_POOLED if tracing.pools_host_memory() else Runtime.TENSORFLOW
        share = _share_left_by_rewrites(bool(model.jit_compile))
        return Step(operations, traced, batch_bytes, training, runtime, compiler, share, calls_xla)


def _share_left_by_rewrites(is_compiled: bool) -> float:
    """Returns the part of a graph's tensors that TensorFlow's optional rewrites cannot remove."""
    flags = os.environ.get("TF_XLA_FLAGS", "").strip()
    is_in_a_file = bool(flags) and not flags.startswith("-")
    is_flagged = is_in_a_file or re.search(r"--tf_xla_auto_jit=(?!0|-1)", flags)
    if not is_compiled and (is_flagged or tf.config.optimizer.get_jit()):
        return 0.0  # XLA compiles clusters of its own choice, and cannot be asked about them.
    options = tf.config.optimizer.get_experimental_options()
    is_halved = any(is_on for name, is_on in options.items() if "auto_mixed_precision" in name)
    return 0.5 if is_halved else 1.0


def _trained(model: keras.Model) -> frozenset[int]:
    return frozenset(map(id, model.trainable_weights))


def _sized(batch: Any, rows: int | None, tensors: list[Any]) -> Any:
    """Fills in a signature's unknown sizes: from the tensors that it is called with, or `rows`."""
    specs = tf.nest.flatten(batch)
    places = [index for index, one in enumerate(specs) if one is not None]
    if len(places) == len(tensors) and all(isinstance(specs[i], tf.TensorSpec) for i in places):
        for index, tensor in zip(places, tensors, strict=True):
            if not _is_fixed(specs[index]):
                specs[index] = tf.TensorSpec(tensor.shape, tensor.dtype)
    sized = [one if _is_fixed(one) else _as_spec(one, rows) for one in specs]
    return tf.nest.pack_sequence_as(batch, sized)


def _check_traceable(model: keras.Model) -> None:
    if model.run_eagerly or tf.config.functions_run_eagerly():
        raise Untraceable("it runs eagerly")
    if model.distribute_strategy.num_replicas_in_sync > 1:
        raise Untraceable("it runs under a distribution strategy")


def _as_spec(tensor: Any, rows: int | None = None) -> Any:
    if not isinstance(tensor, keras.KerasTensor | tf.TensorSpec):
        return tensor
    if isinstance(tensor, tf.TensorSpec) and tensor.shape.rank is None:
        return tensor
    shape = list(tensor.shape)
    if shape and shape[0] is None:
        shape[0] = rows
    return tf.TensorSpec(shape, tensor.dtype)


def _is_fixed(spec: Any) -> bool:
    return spec is None or (isinstance(spec, tf.TensorSpec) and spec.shape.is_fully_defined())

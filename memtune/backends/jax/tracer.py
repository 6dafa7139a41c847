"""Lowering a model's step before its weights exist, and asking XLA what it will take."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import keras

from memtune.backends.dataflow import Compiled, Runtime, Step, Untraceable
from memtune.backends.deferral import DeferredWeights
from memtune.backends.jax import executables, jaxprs
from memtune.budget.known_gpus import KnownGpu
from memtune.compat import keras_tracing
from memtune.compat.jax import tracing
from memtune.core.patching import patched


class StepTracer(DeferredWeights):
    """See `Tracer`."""

    deferred_class = tracing.DeferredVariable
    _is_tracing = False

    def allows_placeholders(self) -> bool:
        # A trace that is kept for training would keep the zeros of a variable that it closes over.
        return keras_tracing.is_inferring_shapes() or (self._is_tracing and not self.need_values)

    def _is_on_the_models_device(self) -> bool:
        return jax.config.jax_default_device is None and not keras.distribution.distribution()

    def _can_place_later(self) -> bool:
        uses_nnx = getattr(keras.config, "is_nnx_enabled", bool)()
        return self._is_on_the_models_device() and not uses_nnx

    def trace(self, model: keras.Model, batch: Any, training: bool) -> Step:
        _check_traceable(model, training)
        keras_tracing.build_for(model, batch, training)

        def predict_step(state: Any, data: Any) -> Any:
            outputs, others = model.predict_step(state, data)
            return outputs, (state[0], others)

        return self._describe(
            model, model.train_step if training else predict_step, batch, training
        )

    def trace_validation(self, model: keras.Model, batch: Any) -> Step:
        step, metrics = model.test_step, [_like(one) for one in model.metrics_variables]

        def test_step(state: Any, data: Any) -> Any:
            totals = [jax.numpy.zeros(one.shape, one.dtype) for one in metrics]
            return step((*state, totals), data)

        return self._describe(model, test_step, batch, training=False)

    @contextlib.contextmanager
    def watching(
        self,
        model: keras.Model,
        rows: int | None,
        on_step: Callable[[Callable[[], Step]], None],
    ) -> Iterator[None]:
        _check_traceable(model, training=True)
        if model.steps_per_execution > 1:
            raise Untraceable("it runs several steps at once")
        step = model.train_step

        def pause(batch: Any) -> None:
            on_step(lambda: self._describe(model, step, batch, training=True))
            self.allocate()

        with tracing.before_first_step(model, step, pause):
            yield

    def _describe(
        self, model: keras.Model, step: Callable[..., Any], batch: Any, training: bool
    ) -> Step:
        groups = [model.trainable_variables, model.non_trainable_variables]
        if training:
            groups += [model.optimizer.variables, model.metrics_variables]
        state = tuple([_like(one) for one in group] for group in groups)
        data = jax.tree.map(_like, batch)
        with patched(self, "_is_tracing", True):
            traced = jax.jit(step, donate_argnums=0, out_shardings=None).trace(state, data)
        layers = set(self._labels(model).values())
        operations, equations = jaxprs.operations_of(traced.jaxpr, layers)
        batch_bytes = sum(one.size * one.dtype.itemsize for one in jax.tree.leaves(data))

        def ask_compiler(gpu: KnownGpu | None) -> Compiled | None:
            if gpu:
                program = traced.lower(lowering_platforms=("cuda",)).as_text()
                return executables.memory_on(gpu, program)
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                compiled = traced.lower().compile()
                if sizes := compiled.memory_analysis():
                    return executables.memory_of(sizes, compiled.as_text() or "")
            return None

        return Step(operations, equations, batch_bytes, training, Runtime.JAX, ask_compiler)


def _check_traceable(model: keras.Model, training: bool) -> None:
    if model.run_eagerly or (training and not model.jit_compile):
        raise Untraceable("it runs eagerly, as JAX does with jit_compile=False")
    if keras.distribution.distribution():
        raise Untraceable("it runs under a distribution")


def _like(tensor: Any) -> Any:
    return jax.ShapeDtypeStruct(tensor.shape, jax.dtypes.canonicalize_dtype(tensor.dtype))

"""Lowering a model's step before its weights exist, and asking XLA what it will take."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import keras
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from memtune.backends.dataflow import Runtime, Step, Untraceable
from memtune.backends.deferral import Deferred, DeferredWeights, build_for
from memtune.backends.jax import jaxprs
from memtune.backends.keras_weights import outer_layers
from memtune.core.patching import patched


class _Abstract(Deferred):
    def hollow(self) -> Any:
        return jax.numpy.zeros(self._shape, self._dtype)  # While JAX traces, this takes no memory.

    def store(self, make: Callable[[], Any] | None) -> None:
        with jax.core.eval_context():  # What needs the value may be in the middle of a trace.
            self.__dict__["_value"] = self._convert_to_tensor((make or self.hollow)())


class StepTracer(DeferredWeights):
    """See `Tracer`."""

    deferred_class = _Abstract
    _is_tracing = False

    def allows_hollow(self) -> bool:
        # A trace that is kept for training would keep the zeros of a variable that it closes over.
        return bool(in_symbolic_scope()) or (self._is_tracing and not self.need_values)

    def _is_on_the_models_device(self) -> bool:
        return jax.config.jax_default_device is None and not keras.distribution.distribution()

    def _can_place_later(self) -> bool:
        uses_nnx = getattr(keras.config, "is_nnx_enabled", bool)()
        return self._is_on_the_models_device() and not uses_nnx

    def trace(self, model: keras.Model, batch: Any, training: bool) -> Step:
        _check_traceable(model, training)
        build_for(model, batch, training)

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
        # JAX keeps traces and programs by function. Given this one, Keras compiles nothing again.
        step = model.train_step
        get_state = model._get_jax_state

        def get_state_later(**which: bool) -> Any:
            """Keras reads every variable before it draws the first batch, so this stalls."""
            if not which.get("optimizer_variables"):
                return get_state(**which)
            hooks.enter_context(patched(model, "train_function", first_call))
            return which

        def first_call(which: dict[str, bool], iterator: Iterator[Any]) -> Any:
            hooks.close()
            batch = next(iterator)
            on_step(lambda: self._describe(model, step, batch, training=True))
            self.allocate()
            return model.train_function(get_state(**which), itertools.chain([batch], iterator))

        with contextlib.ExitStack() as hooks:
            hooks.enter_context(patched(model, "train_step", step))
            hooks.enter_context(patched(model, "_get_jax_state", get_state_later))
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
        layers = {layer.name for layer in outer_layers(model)}
        operations, equations = jaxprs.operations_of(traced.jaxpr, layers)
        batch_bytes = sum(one.size * one.dtype.itemsize for one in jax.tree.leaves(data))

        def ask_compiler() -> int | None:
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                if sizes := traced.lower().compile().memory_analysis():
                    outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
                    return int(sizes.temp_size_in_bytes + outputs)
            return None

        return Step(operations, equations, batch_bytes, training, Runtime.JAX, ask_compiler)


def _check_traceable(model: keras.Model, training: bool) -> None:
    if model.run_eagerly or (training and not model.jit_compile):
        raise Untraceable("it runs eagerly, as JAX does with jit_compile=False")
    if keras.distribution.distribution():
        raise Untraceable("it runs under a distribution")


def _like(tensor: Any) -> Any:
    return jax.ShapeDtypeStruct(tensor.shape, jax.dtypes.canonicalize_dtype(tensor.dtype))

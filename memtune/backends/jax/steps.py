"""Running a step in less memory on JAX, where Keras passes a model's state as an argument."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
import keras

from memtune.backends import steps
from memtune.backends.dataflow import Step
from memtune.backends.jax import programs
from memtune.backends.jax.tracer import StepTracer
from memtune.backends.programs import Program
from memtune.backends.scopes import RecordingScope, current_value
from memtune.backends.steps import Mode, Tensors
from memtune.compat import keras_steps
from memtune.core.units import MIB

T = TypeVar("T")


class Steps(steps.Steps):
    """See `steps.Steps`."""

    # Keras holds the last step's state until this one has ended, and puts it back after Ctrl-C.
    copies_state = True
    splitting_bytes = 100 * MIB

    def next_batch(self, args: tuple[Any, ...]) -> Any:
        return next(args[1])

    def pass_on(self, function: Callable[..., T], args: tuple[Any, ...], batch: Any) -> T:
        return function(args[0], iter([batch]))

    def take_over(
        self, model: Any, mode: Mode, args: tuple[Any, ...], run: Callable[[], Any]
    ) -> Any:
        _write(model, mode, args[0])
        return run(), _read(model, mode)

    def call(self, model: Any, mode: Mode, function: Callable[..., Any], batch: Any) -> Any:
        result, state = jax.block_until_ready(function(_read(model, mode), iter([batch])))
        _write(model, mode, state)
        return result

    def why_not(self, model: Any) -> str | None:
        if getattr(keras.config, "is_nnx_enabled", bool)():
            return "Keras is using Flax NNX"
        return super().why_not(model)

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

    def run_once(self, model: Any, mode: Mode, step: Callable[..., Any], batch: Any) -> Any:
        before = _read(model, mode)
        # A new function, since JAX would reuse the trace of an earlier one.
        result, after = jax.jit(lambda *args: step(*args))(before, batch)
        if mode is not Mode.PREDICT:
            for variable, old, new in zip(
                *map(keras.tree.flatten, (_groups(model, mode), before, after)), strict=True
            ):
                if not jax.numpy.array_equal(old, new):
                    variable.assign(new)
        jax.effects_barrier()
        return result

    def recording_gradients(
        self, optimizer: Any, record: Callable[[Tensors], None]
    ) -> AbstractContextManager[None]:
        def apply(optimizer_variables: Any, grads: Any, trainable_variables: Any) -> Any:
            jax.debug.callback(record, list(grads), ordered=True)
            return trainable_variables, optimizer_variables

        return keras_steps.replacing_updates(optimizer, "stateless_apply", apply)

    def compile(self, model: Any, function: Callable[..., T]) -> Callable[..., T]:
        optimizer = getattr(model, "optimizer", None)
        own = optimizer.variables if optimizer else []
        variables = [*model.variables, *model.metrics_variables, *own]

        def with_values(values: Tensors, args: tuple[Any, ...]) -> Any:
            with RecordingScope(zip(variables, values, strict=True)):
                return function(*args)

        compiled = jax.jit(with_values)
        if self.instead_of_running:
            return self.instead_of_running(lambda *args: _lower(compiled, _values(variables), args))
        return lambda *args: compiled(_values(variables), args)

    def gradients(
        self,
        function: Callable[[Tensors, Tensors], tuple[Any, T]],
        weights: Tensors,
        inputs: Tensors,
    ) -> tuple[Tensors, Tensors, T]:
        values = [current_value(one, keras_steps.open_scope()) for one in weights]
        (of_weights, of_inputs), rest = jax.grad(function, (0, 1), has_aux=True)(values, inputs)
        return of_weights, of_inputs, rest

    def after_gradients(self, outputs: Any) -> Any:
        # They come out of `jax.grad` as new arrays, to which no mask is attached.
        return steps.map_tensors(jax.numpy.copy, outputs)

    def add(self, first: Any, second: Any) -> Any:
        # Otherwise Python runs ahead, and the gradients of many micro-batches exist at once.
        return (first + second).block_until_ready()

    def updater(self, model: Any, weights: Tensors) -> Callable[[Tensors], None]:
        optimizer = model.optimizer
        apply = jax.jit(lambda *args: optimizer.stateless_apply(*args))
        if self.instead_of_running:
            state = _values(optimizer.variables)
            return self.instead_of_running(lambda one: _lower(apply, state, one, _values(weights)))

        def update(gradients: Tensors) -> None:
            groups = weights, optimizer.variables
            values, state = map(_values, groups)
            for group, new in zip(groups, apply(state, gradients, values), strict=True):
                for variable, value in zip(group, new, strict=True):
                    variable.assign(value)
            jax.effects_barrier()

        return update

    def recompute(
        self, model: Any, function: Callable[[Tensors], tuple[Tensors, Tensors]], inputs: Tensors
    ) -> tuple[Tensors, Tensors]:
        result: tuple[Tensors, Tensors] = jax.checkpoint(function)(inputs)
        return result

    def is_dense(self, value: Any) -> bool:
        return isinstance(value, jax.Array)


def _values(variables: Tensors) -> Tensors:
    return list(map(keras_steps.stored_value, variables))


def _lower(function: Any, *args: Any) -> tuple[str, Any]:
    traced = function.trace(*args)
    zeros = jax.tree.map(lambda one: jax.numpy.zeros(one.shape, one.dtype), traced.out_info)
    return traced.lower(lowering_platforms=("cuda",)).as_text(), zeros


def _groups(model: Any, mode: Mode) -> list[list[Any]]:
    groups = [model.trainable_variables, model.non_trainable_variables]
    if mode is Mode.TRAIN:
        groups.append(model.optimizer.variables)
    return groups if mode is Mode.PREDICT else [*groups, model.metrics_variables]


def _read(model: Any, mode: Mode) -> tuple[Tensors, ...]:
    return tuple([variable.value for variable in group] for group in _groups(model, mode))


def _write(model: Any, mode: Mode, state: Any) -> None:
    for group, values in zip(_groups(model, mode), state, strict=True):
        for variable, value in zip(group, values, strict=True):
            variable.assign(value)

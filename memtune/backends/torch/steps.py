"""Running a step in less memory on PyTorch."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import keras
import torch
import torch.utils.checkpoint

from memtune.backends import steps
from memtune.backends.dataflow import Step, Untraceable
from memtune.backends.programs import Program
from memtune.backends.steps import Mode, Tensors
from memtune.backends.torch import dry_run, programs, tracer
from memtune.compat import keras_steps
from memtune.compat.torch import trees
from memtune.core.units import MIB

T = TypeVar("T")


class Steps(steps.Steps):
    """See `steps.Steps`."""

    is_eager = True
    splitting_bytes = 40 * MIB

    def next_batch(self, args: tuple[Any, ...]) -> Any:
        return args[0][0]

    def freeing_at_once(self) -> AbstractContextManager[None]:
        return trees.without_cycles()

    def why_not(self, model: Any) -> str | None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return "it runs in a process group"
        if any(isinstance(one, torch.optim.Optimizer) for one in vars(model).values()):
            return "it has one of PyTorch's own optimizers"
        return super().why_not(model)

    def describe(self, model: Any, mode: Mode, batch: Any) -> tuple[Step, int]:
        """Runs the step on one row. Without storage, it could not enter the user's own code."""
        if model.compiled and model.jit_compile:
            raise Untraceable("torch.compile rewrites its step")

        def follow(rows: int) -> tuple[Step, int]:
            few = steps.map_tensors(lambda one: one[:rows], batch)
            return tracer.follow_real_step(model, mode, few), steps.rows_of(few)

        try:
            return follow(1)
        except ValueError:  # PyTorch's own batch normalisation refuses a single row.
            return follow(2)

    def trace(
        self,
        model: Any,
        function: Callable[[Tensors, Tensors], Tensors],
        batch: Tensors,
        variables: Tensors,
    ) -> Program:
        return programs.trace(function, batch, variables, model)

    def tracing(self, model: Any) -> AbstractContextManager[None]:
        return dry_run.left_as_found(model)

    @contextlib.contextmanager
    def listing_calls(self) -> Iterator[set[object]]:
        with programs.Listing() as listing, keras_steps.around_layers(listing.call_layer):
            yield listing.found

    def run_once(self, model: Any, mode: Mode, step: Callable[..., Any], batch: Any) -> Any:
        with torch.set_grad_enabled(mode is Mode.TRAIN):
            return step(batch)

    def own_state(self, model: Any) -> Tensors:
        return list(model.buffers())

    def saving_own_state(self, model: Any) -> Callable[[], None]:
        saved = [(one, one.clone()) for one in self.own_state(model)]
        restore_attributes, count = dry_run.saving_attributes(model), _count_variables(model)

        def restore() -> None:
            if _count_variables(model) == count:  # A layer that was built meanwhile must stay so.
                restore_attributes()
            model.zero_grad()
            for buffer, value in saved:
                buffer.detach().copy_(value)

        return restore

    def gradients(
        self,
        function: Callable[[Tensors, Tensors], tuple[Any, T]],
        weights: Tensors,
        inputs: Tensors,
    ) -> tuple[Tensors, Tensors, T]:
        parameters = list(map(keras_steps.stored_value, weights))
        inputs = [one.detach().requires_grad_() for one in inputs]
        with torch.enable_grad():
            target, rest = function(parameters, inputs)
        sources = [*parameters, *inputs]
        found = torch.autograd.grad(target, sources, allow_unused=True) if sources else ()
        rest = keras.tree.map_structure(
            lambda one: one.detach() if self.is_dense(one) else one, rest
        )
        return list(found[: len(weights)]), list(found[len(weights) :]), rest

    def without_gradients(self) -> AbstractContextManager[object]:
        switched_off: AbstractContextManager[object] = torch.no_grad()
        return switched_off

    def updater(self, model: Any, weights: Tensors) -> Callable[[Tensors], None]:
        def update(gradients: Tensors) -> None:
            with torch.no_grad():
                model.optimizer.apply(gradients, weights)

        return update

    def recompute(
        self, model: Any, function: Callable[[Tensors], tuple[Tensors, Tensors]], inputs: Tensors
    ) -> tuple[Tensors, Tensors]:
        # Stopping early raises an exception inside a layer, and Keras catches some of those.
        with torch.utils.checkpoint.set_checkpoint_early_stop(False):
            result: tuple[Tensors, Tensors] = torch.utils.checkpoint.checkpoint(
                lambda *given: function(list(given)), *inputs, use_reentrant=False
            )
        return result

    def copy(self, value: Any) -> Any:
        return value.detach().clone()

    def random_state(self) -> Any:
        on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        return torch.get_rng_state(), on_gpu

    def set_random_state(self, state: Any) -> None:
        torch.set_rng_state(state[0])
        if state[1] is not None:
            torch.cuda.set_rng_state(state[1])


def _count_variables(model: Any) -> int:
    return len(model.variables) + len(model.metrics_variables)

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
from memtune.backends.steps import Mode, Tensors
from memtune.backends.torch import tracer
from memtune.compat import keras_steps

T = TypeVar("T")


class Steps(steps.Steps):
    """See `steps.Steps`."""

    is_eager = True

    def next_batch(self, args: tuple[Any, ...]) -> Any:
        return args[0][0]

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
        return tracer.follow_real_step(
            model, mode, steps.map_tensors(lambda one: one[:1], batch)
        ), 1

    def run_once(self, model: Any, mode: Mode, step: Callable[..., Any], batch: Any) -> Any:
        with torch.set_grad_enabled(mode is Mode.TRAIN):
            return step(batch)

    @contextlib.contextmanager
    def undoing_own_state(self, model: Any) -> Iterator[Callable[[], Tensors]]:
        buffers = list(model.buffers())
        values = [one.clone() for one in buffers]
        try:
            yield lambda: buffers
        finally:
            model.zero_grad()
            for buffer, value in zip(buffers, values, strict=True):
                buffer.detach().copy_(value)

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

    def updater(self, model: Any, weights: Tensors, is_kept: bool) -> Callable[[Tensors], None]:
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

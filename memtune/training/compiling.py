"""Asking XLA what a planned step takes on a GPU that is not there. The step does not run."""

import copy
import math
from collections.abc import Callable
from typing import Any

import keras

from memtune import backends
from memtune.backends.keras_weights import item_bytes
from memtune.backends.steps import Lower, Mode, Steps, as_symbolic, map_tensors, rows_of
from memtune.budget.known_gpus import KnownGpu
from memtune.training.recomputing import Recomputer
from memtune.training.splitting import OnePass, WholeLoss
from memtune.training.undoing import saving_state
from memtune.training.way import Way


def step_bytes(steps: Steps, model: Any, mode: Mode, batch: Any, way: Way, gpu: KnownGpu) -> int:
    """Returns what a way to run a step takes, beyond the variables and the symbolic batch."""
    if way.rows and mode is not Mode.PREDICT:
        return _split_bytes(steps, model, mode, batch, way, gpu)
    part = as_symbolic(batch, way.rows)
    backends.current().drop_caches()  # JAX would reuse its trace of the plain step.
    with Recomputer(steps, model, way.segments).applied():
        step, _ = steps.describe(model, mode, part)
    compiled = step.ask_compiler(gpu) if step.ask_compiler else None
    assert compiled is not None
    return compiled.size + (_size_of(part) if way.rows else 0)


def _split_bytes(steps: Steps, model: Any, mode: Mode, batch: Any, way: Way, gpu: KnownGpu) -> int:
    """A split step is several programs, and between them it holds the sum of the gradients."""
    from memtune.backends.jax import executables

    programs: list[tuple[int, int]] = []  # The bytes of each one's arguments, and its own.

    def compile_instead(lower: Lower) -> Callable[..., Any]:
        outputs: dict[int, Any] = {}

        def call(*args: Any) -> Any:
            if (size := _size_of(args)) not in outputs:
                program, outputs[size] = lower(*args)
                programs.append((size, executables.memory_on(gpu, program).size))
            return map_tensors(lambda one: one, outputs[size])

        return call

    compiling = copy.copy(steps)
    compiling.instead_of_running = compile_instead
    kind = WholeLoss if way.has_whole_loss else OnePass
    recomputer = Recomputer(steps, model, way.segments)
    assert way.rows is not None
    assert way.independence is not None
    # One pass needs no more rows than show each size of micro-batch.
    rows = rows_of(batch) if way.has_whole_loss else way.rows + rows_of(batch) % way.rows
    zeros = map_tensors(lambda one: keras.ops.zeros((rows, *one.shape[1:]), one.dtype), batch)
    restore = saving_state(steps, model)
    try:
        kind(compiling, model, mode, way.rows, recomputer, way.independence)(zeros)
    finally:
        restore()
    gradients, update = programs.pop() if model.trainable_weights and mode is Mode.TRAIN else (0, 0)
    whole_outputs = max(arguments for arguments, _ in programs) * way.has_whole_loss
    return gradients + max(update, whole_outputs + max(map(sum, programs)))


def _size_of(tensors: Any) -> int:
    leaves = [one for one in keras.tree.flatten(tensors) if one is not None]
    dense = (one.values if hasattr(one, "dense_shape") else one for one in leaves)
    return sum(
        math.prod(one.shape) * item_bytes(keras.backend.standardize_dtype(one.dtype))
        for one in dense
    )

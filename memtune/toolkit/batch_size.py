"""The largest batch that fits."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np

from memtune import backends
from memtune.arguments import parse_flag
from memtune.errors import BudgetError, MemtuneError
from memtune.estimation.gates import Gates
from memtune.estimation.inputs import Inputs
from memtune.estimation.result import Estimate, Room
from memtune.isolation import preflight
from memtune.isolation.limits import Request
from memtune.isolation.payload import Task
from memtune.meters.machine import Machine
from memtune.toolkit import bracket, elsewhere
from memtune.toolkit.estimating import Build, check_build, estimate_sizes, model_from
from memtune.toolkit.examples import Example

_STEPS = 3
# A host peak varies by about this much from run to run, and the answer must hold next time too.
_HOST_HEADROOM = 0.07
_PROBES = (16, 1024)


def max_batch_size(
    build: Build,
    *,
    max_gpu_mb: float | str | None = None,
    max_ram_mb: float | str | None = None,
    input_shape: Any = None,
    x: Any = None,
    y: Any = None,
    training: bool = True,
) -> int:
    """Finds the largest batch that fits, to within 4%: by estimates, and then by real steps.

    The size that is returned has run, in a fresh process and under the budget.

    Example:
        ```python
        batch_size = memtune.max_batch_size(build_model, max_gpu_mb="4GB")
        ```

    Args:
        build, input_shape, x, y, training: As for `estimate`.
        max_gpu_mb, max_ram_mb: As for `Tuner`. With neither, what the card or machine has free.

    Raises:
        BudgetError: If not even a batch of one fits.
        ValueError: If an argument is wrong, or the shapes of the inputs are unknown.
        Exception: Whatever `build` or the model's step raises.
    """
    check_build(build)
    training = parse_flag("training", training)
    example = Example.parse(input_shape, x, y)
    limits = Request.parse(max_gpu_mb=max_gpu_mb, max_ram_mb=max_ram_mb).resolve(backends.current())
    preflight.check_cards(limits, all_cards=False, in_caller=False)
    if not limits.gpus.cards and limits.ram_bytes is None:
        limits = dataclasses.replace(limits, ram_bytes=Machine().free_bytes() * 9 // 10)
    room = Room.under(limits)
    copied = Inputs.of_fit((x, y), {}).training_bytes
    inputs = Inputs(copied, saves_weights=training)
    estimates = estimate_sizes(build, _PROBES, example, inputs, limits, training, limits.device)
    ballast, failures = copied * inputs.copies, []

    def share_taken(rows: int) -> float | None:
        arguments = {"example": example, "rows": rows, "ballast": ballast, "training": training}
        task = Task(_run_steps, {"build": build, "room": room, **arguments})
        outcome = elsewhere.probe(task, limits)
        record = outcome.record
        if record.reason is not None and not record.is_pruned:
            raise outcome.error or MemtuneError(f"A batch of {rows} did not run. {record.message}")
        if record.is_pruned or outcome.value:
            failures.append(outcome.value or record.message)
            return None
        shares = [(record.peak_ram_bytes or 0) / (limits.ram_bytes or math.inf) + _HOST_HEADROOM]
        # A card's peak includes scratch that the step can do without, so there it is enough to run.
        shares += [min(1.0, (record.peak_gpu_bytes or 0) / room.model_bytes)]
        return max(shares) if rows > 1 else min(1.0, max(shares))

    guess, slope = _line(estimates, room)
    if largest := bracket.find_largest(
        share_taken, guess, slope, bracket.PRECISION if slope else 1
    ):
        return largest
    raise BudgetError(
        f"Not even a batch of one fits. {failures[-1]} Raise the budget, or make the model smaller."
    )


def _line(estimates: list[Estimate], room: Room) -> tuple[int, float]:
    """Returns a first guess, and the share of the room that each further row takes."""
    small, large = (one.peak_bytes for one in estimates)
    if small is None or large is None or large <= small or math.isinf(room.model_bytes):
        return _PROBES[0], 0.0
    per_row = (large - small) / (_PROBES[1] - _PROBES[0])
    rows = _PROBES[0] + ((1 - _HOST_HEADROOM) * room.model_bytes - small) / per_row
    return max(1, int(rows)), per_row / room.model_bytes


def _repeat(row: Any, rows: int) -> Any:
    batch = np.repeat(row, rows, axis=0)
    # From a generator, Keras takes text only as a tensor.
    return (
        keras.ops.convert_to_tensor(batch.tolist(), "string") if row.dtype.kind in "OSU" else batch
    )


def _run_steps(
    build: Build, example: Example, rows: int, ballast: int, training: bool, room: Room
) -> str | None:
    """Does what a trial would, for a few steps. Returns why not, if that cannot fit."""
    refusals: list[str | None] = [None]
    gates = Gates(backends.current(), room, lambda _, refusal: refusals.append(refusal))
    with gates.guarding():
        model = model_from(build, training)
        row = example.one_row(model, training)
        batch = keras.tree.map_structure(lambda one: _repeat(one, rows), row)
        copies_of_the_data = np.ones(ballast, np.uint8)
        batches = (batch for _ in range(_STEPS))
        if training:
            model.fit(batches, steps_per_epoch=_STEPS, shuffle=False, verbose=0)
            for weight in model.weights:  # As saving a checkpoint does.
                keras.ops.convert_to_numpy(weight)
        else:
            for one in batches:
                model.predict_on_batch(one[0])
        del copies_of_the_data
    return refusals[-1]

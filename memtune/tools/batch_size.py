"""The largest batch that fits."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import keras
import numpy as np

from memtune import backends
from memtune.budget import preflight
from memtune.budget.known_gpus import is_absent
from memtune.budget.limits import Budget
from memtune.budget.request import BudgetRequest
from memtune.core.arguments import parse_choice, parse_flag
from memtune.core.units import format_size
from memtune.errors import ArgumentError, BudgetError, MemtuneError
from memtune.estimation.checks import MemoryChecks
from memtune.estimation.inputs import Inputs
from memtune.estimation.result import Estimate
from memtune.meters.machine import Machine
from memtune.process.task import Task
from memtune.tools import compiling, size_search
from memtune.tools.estimating import Build, estimate_sizes, model_from, parse_build
from memtune.tools.examples import Example
from memtune.tools.progress import OutOfTime, Progress

if TYPE_CHECKING:
    from memtune.tools.hypermodels import Hypermodel, Hyperparameters

# The second step finds memory as the first has left it, and so does every later one.
_STEPS = 2
# A host peak varies by about this much from run to run, and the answer must hold next time too.
_HEADROOM = 0.07
_PROBES = (16, 1024)
_LONG_SECONDS = 30
_TOO_MANY_ROWS = 2**31  # TensorFlow counts them in 32 bits.


def max_batch_size(
    build: "Build | Hypermodel",
    *,
    max_gpu_mb: float | str | None = None,
    max_ram_mb: float | str | None = None,
    hyperparameters: "Hyperparameters | None" = None,
    input_shape: Any = None,
    x: Any = None,
    y: Any = None,
    training: bool = True,
    gpus: Sequence[int | str] | None = None,
    device: str | None = None,
    method: Literal["run", "estimate", "compile"] | None = None,
    search_timeout: float | str | None = None,
    verbose: int | Literal["auto"] = "auto",
) -> int:
    """Finds the largest batch that fits, to within 4%: by estimates, and then by real steps.

    The size that is returned has run, in a fresh process and under the budget. On a CPU, steps that
    fill gigabytes take minutes.

    Example:
        ```python
        batch_size = memtune.max_batch_size(build_model, max_gpu_mb="4GB")
        ```

    Args:
        build, hyperparameters, input_shape, x, y, training, device: As for `estimate`.
        max_gpu_mb, max_ram_mb, gpus: As for `Tuner`. With no budget, what the GPU or machine has.
        method: "run" by default. "estimate" runs no step: it answers in seconds, and is as far off
            as the estimate. It is the default for a GPU that is not there, where "compile" asks
            that GPU's compiler.
        search_timeout: Seconds, or text such as "5m", after which it stops, warns, and returns the
            largest size that has fitted so far.
        verbose: 0 to print no progress.

    Raises:
        BudgetError: If not even a batch of one fits.
        TimeoutError: If no size has fitted by `search_timeout`. It is a `MemtuneError` too.
        MemtuneError: If `method` is "estimate", and the model has none.
        ValueError: If an argument is wrong, or the shapes of the inputs are unknown.
        Exception: Whatever `build` or the model's step raises.
    """
    progress = Progress("max_batch_size", verbose, search_timeout)
    build = parse_build(build, hyperparameters)
    training = parse_flag("training", training)
    example = Example.parse(input_shape, x, y)
    request = BudgetRequest.parse(
        max_gpu_mb=max_gpu_mb, max_ram_mb=max_ram_mb, gpus=gpus, device=device
    )
    budget = _within_what_is_free(request.resolve(backends.current()))
    way = _parse_method(method, budget)
    runs, compiles = way == "run", way == "compile"
    inputs = Inputs(Inputs.of_fit((x, y), {}).training_bytes, saves_weights=training)
    search = _Search(build, example, inputs, training, compiles, budget, progress)
    try:
        search.by_running() if runs else search.by_estimating()
    except OutOfTime:
        if not search.largest:
            otherwise = ', or pass method="estimate", which runs no step' * runs
            raise progress.no_answer("any batch was known to fit", otherwise) from None
        progress.warn_of_early_end(
            f"{search.largest} is the largest batch that has fitted so far, and a larger one may."
        )
        return search.largest
    if not search.largest:
        raise BudgetError(
            f"Not even a batch of one fits. {search.failure}{search.provenance} Raise the budget, "
            "or make the model smaller."
        )
    how = "" if runs else ", by the compiler" if compiles else ", by its estimate"
    progress.say(f"The largest batch is {search.largest}{how}.{search.provenance}")
    return search.largest


def _parse_method(method: object, budget: Budget) -> str:
    if method is None:
        method = "estimate" if budget.is_absent else "run"
    way = parse_choice("method", method, ("run", "estimate", "compile"))
    if way != "run":
        compiling.is_asked_for(way, budget.device)
        preflight.require_size(budget)
    elif budget.is_absent:
        raise ArgumentError(
            f'method="run" needs a GPU of this machine, and device={budget.device!r} is only '
            "described. Leave method out to estimate, or leave device out to run here."
        )
    return way


def _within_what_is_free(budget: Budget) -> Budget:
    if not budget.is_absent:
        preflight.check_gpus(budget)
    machine = Machine()
    if budget.gpus or (budget.ram_bytes or math.inf) <= machine.total_bytes:
        return budget
    return dataclasses.replace(budget, ram_bytes=machine.free_bytes() * 9 // 10)


class _Search:
    """One call's search.

    A size's share is how much of the budget it takes, with the headroom: it fits if that is 1 or
    less. The slope is what each further row adds to it.

    Attributes:
        largest: The largest size that has fitted so far, or 0.
        failure: Why the last size that did not fit did not.
        provenance: Where the figures for a GPU that is not there come from, after a space.
    """

    def __init__(
        self,
        build: Build,
        example: Example,
        inputs: Inputs,
        training: bool,
        compiles: bool,
        budget: Budget,
        progress: Progress,
    ) -> None:
        self.largest, self.failure, self.provenance = 0, "", ""
        self._build, self._example, self._inputs, self._training = build, example, inputs, training
        self._compiles, self._budget, self._progress = compiles, budget, progress
        self._seconds: dict[int, float] = {}

    def by_estimating(self) -> None:
        self._progress.say("Estimating the model's memory.")
        small, large = map(_known, self._estimate(_PROBES))
        self._narrow(self._estimated_share, *_line(small, large, self._budget), trusts_slope=True)

    def by_running(self) -> None:
        """A step's time grows with its batch, so as few runs as possible are at full size."""
        self._progress.say("Estimating the model's memory.")
        small, large = self._estimate(_PROBES)
        guess, slope = _line(small, large, self._budget)
        on_host = not self._budget.gpus
        # On the host, two small runs correct the estimate. A GPU's peaks of two steps may
        # include scratch, but there too a search that is cut short needs an answer.
        parts = (16, 4) if on_host else (4,) if self._progress.clock.limit else ()
        shares = {}
        for rows in sorted({guess // part for part in parts if slope} - {0}):
            share = self._measured_share(rows)
            if share is None or share > 1:
                self._narrow(self._measured_share, rows // 2, 0, too_large=rows)
                return
            shares[rows] = share
        if on_host and shares:
            guess, slope = _corrected_line(shares, slope)
        self._narrow(self._measured_share, guess, slope, trusts_slope=on_host)

    def _narrow(self, share_taken: Any, guess: int, slope: float, **known: Any) -> None:
        def share_of(rows: int) -> Any:
            return share_taken(rows) if rows < _TOO_MANY_ROWS else None

        stride = size_search.PRECISION if slope else 1
        size_search.find_largest(share_of, guess, slope, stride, fits=self.largest, **known)

    def _estimate(self, sizes: Sequence[int], compiles: bool = False) -> list[Estimate]:
        arguments = self._example, self._inputs, self._training, self._budget, compiles
        return estimate_sizes(self._build, sizes, *arguments, probe=self._progress.probe)

    def _estimated_share(self, rows: int) -> float:
        with warnings.catch_warnings(action="ignore"):  # The first build has given them.
            estimate = _known(self._estimate([rows], self._compiles)[0])
        self.provenance = f" {estimate.provenance() or ''}".rstrip()
        peak, host = estimate.peak_bytes or 0, estimate.host_bytes or 0
        shares = self._budget.share_used(model=peak), self._budget.share_used(ram=host)
        needs = host if shares[1] > shares[0] else peak
        verb = "compiles to" if self._compiles else "is estimated at"
        return self._note(rows, max(shares), _HEADROOM, f"{verb} {format_size(needs)}")

    def _measured_share(self, rows: int) -> float | None:
        self._progress.say(f"Running {_STEPS} steps with a batch of {rows}.{self._outlook(rows)}")
        arguments = {"example": self._example, "rows": rows, "training": self._training}
        ballast = self._inputs.training_bytes * self._inputs.copies
        task = Task(
            _run_steps,
            {"build": self._build, "budget": self._budget, "ballast": ballast, **arguments},
        )
        outcome = self._progress.probe(task, self._budget)
        record = outcome.result
        if record.reason is not None and not record.is_pruned:
            raise outcome.error or MemtuneError(f"A batch of {rows} did not run. {record.message}")
        if record.is_pruned:
            self.failure = str(record.message)
            self._progress.say(f"A batch of {rows} does not fit.")
            return None
        self._seconds[rows] = record.seconds or 0
        on_host = self._budget.share_used(ram=record.peak_ram_bytes)
        # A GPU's peak may include scratch that the step can do without, so it is enough to run.
        on_gpu = min(1.0, self._budget.share_used(model=record.peak_gpu_bytes))
        share, headroom = max((on_host, _HEADROOM), (on_gpu, 0), key=sum)
        return self._note(
            rows, share, headroom, f"took {format_size(record.model_peak_bytes or 0)}"
        )

    def _note(self, rows: int, share: float, headroom: float, figure: str) -> float:
        """A batch of one needs no headroom, since there is no smaller one to choose."""
        taken = share + headroom if rows > 1 or share > 1 else min(1.0, share + headroom)
        finding = f"A batch of {rows} {figure}"
        if taken <= 1:
            self.largest = max(self.largest, rows)
            self._progress.say(f"{finding}, and fits.")
        else:
            why = "is over the budget" if share > 1 else f"leaves less than {headroom:.0%} spare"
            self.failure = f"{finding}, which {why}."
            self._progress.say(self.failure)
        return taken

    def _outlook(self, rows: int) -> str:
        if len(self._seconds) < 2:
            return ""
        (few, short), *_, (many, long) = sorted(self._seconds.items())
        seconds = long + (rows - many) * (long - short) / (many - few)
        if seconds < _LONG_SECONDS:
            return ""
        time = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} minutes"
        return f' That takes about {time}; method="estimate" runs nothing.'


def _known(estimate: Estimate) -> Estimate:
    if estimate.peak_bytes is None:
        given = "device" if is_absent(estimate.device) else 'method="estimate"'
        raise MemtuneError(
            f"This model has no estimate, because {estimate.reason}. Leave {given} out to find the "
            "batch size by running it."
        )
    return estimate


def _line(first: Estimate, second: Estimate, budget: Budget) -> tuple[int, float]:
    """Returns a first guess, and the share of the room that each further row takes."""
    small, large = first.peak_bytes, second.peak_bytes
    if small is None or large is None or large <= small or math.isinf(budget.model_bytes):
        return _PROBES[0], 0.0
    per_row = (large - small) / (_PROBES[1] - _PROBES[0])
    rows = _PROBES[0] + ((1 - _HEADROOM) * budget.model_bytes - small) / per_row
    return max(1, int(rows)), per_row / budget.model_bytes


def _corrected_line(shares: dict[int, float], slope: float) -> tuple[int, float]:
    """Returns the same from the measured shares of small sizes, and the estimate's slope."""
    few, many = min(shares), max(shares)
    measured = (shares[many] - shares[few]) / max(1, many - few)
    # A small batch's peak may be that of making or saving the weights, and then shows no slope.
    if measured > slope / 2:
        slope = measured
    return int((many + (1 - shares[many]) / slope) * (1 - size_search.PRECISION / 2)), slope


def _repeat(row: Any, rows: int) -> Any:
    batch = np.repeat(row, rows, axis=0)
    # From a generator, Keras takes text only as a tensor.
    return (
        keras.ops.convert_to_tensor(batch.tolist(), "string") if row.dtype.kind in "OSU" else batch
    )


def _run_steps(
    build: Build, example: Example, rows: int, ballast: int, training: bool, budget: Budget
) -> None:
    """Does what a trial would, for a few steps."""
    with contextlib.ExitStack() as stack:
        if not (backend := backends.current()).why_no_prediction():
            checks = MemoryChecks(backend, budget, lambda one: one.why_too_large(budget))
            stack.enter_context(checks.guarding())
        with warnings.catch_warnings(action="ignore"):  # The estimate's build has given them.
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

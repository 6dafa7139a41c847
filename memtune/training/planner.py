"""Choosing the fastest way to run a step that is predicted to fit and gives the same result."""

import bisect
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from memtune.backends.dataflow import Untraceable
from memtune.backends.steps import Mode, Steps, as_symbolic, map_tensors, rows_of
from memtune.budget.known_gpus import KNOWN_GPUS
from memtune.budget.limits import AIM, Budget
from memtune.core.spelling import spelled
from memtune.core.text import as_text, describe_error
from memtune.core.units import format_size
from memtune.errors import NoPlanError
from memtune.estimation.inputs import Inputs
from memtune.estimation.result import Estimate
from memtune.meters import heap
from memtune.training import averages, compiling
from memtune.training.equivalence import Check, varied_rows
from memtune.training.independence import Independence, NotIndependent
from memtune.training.peaks import Peaks
from memtune.training.plan import Plan
from memtune.training.recomputing import Recomputer
from memtune.training.splitting import OnePass, WholeLoss, micro_batches, take
from memtune.training.undoing import undone
from memtune.training.way import Way

_FORWARD_SHARE = 1 / 3  # Of a training step's time.
_SLOWDOWN_A_HALVING = 0.02
_MOST_SEGMENTS = (2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 32, 64)
_CHECK_ROWS = 3
_MOST_COMPILED_WAYS = 4


class Planner:
    """Plans one of a model's steps, for batches like one.

    Args:
        rows: The size of those batches, if `batch` has only their first few rows.

    Raises:
        Untraceable: If the step's memory cannot be predicted.
    """

    def __init__(
        self,
        steps: Steps,
        model: Any,
        mode: Mode,
        batch: Any,
        budget: Budget,
        inputs: Inputs,
        approximate: bool,
        rows: int | None = None,
    ) -> None:
        if (symbolic := as_symbolic(batch, rows)) is None:
            raise Untraceable("its inputs are ragged or sparse")
        self._steps, self._model, self._mode, self._batch = steps, model, mode, batch
        self._budget, self._approximate, self._rows = budget, approximate, rows_of(symbolic)
        with undone(steps, model) if steps.is_eager else contextlib.nullcontext():
            step, step_rows = steps.describe(model, mode, batch if steps.is_eager else symbolic)
        self._peaks = Peaks(steps, model, step, step_rows, self._rows, inputs, budget)
        self._estimates: dict[Way, Estimate] = {}
        self._plain = self._estimate(Way())
        self._notes: list[str] = []
        self._independence = Independence(steps, model, mode, batch, mode is Mode.TRAIN)

    def choose(self, aim: float = AIM, most: float = 1.0) -> tuple[Way, Plan]:
        """Returns the fastest way that takes at most `aim` of the budget, or else the leanest.

        Raises:
            NoPlanError: If even that takes more than `most` of it.
        """
        if self._peaks.share(self._plain) <= aim:
            return Way(), self._describe(Way())
        ways = [Way(), *self._split_ways(aim)]
        # No recomputation is faster than splitting in one pass.
        if not any(self._share(way) <= aim and not way.has_whole_loss for way in ways):
            ways += self._recomputing_ways(aim, ways[-1])

        def rank(way: Way) -> tuple[float, float]:
            return max(aim, self._share(way)), self._slowdown(way)

        ways.sort(key=rank)
        way = next(filter(self._gives_same_result, ways))
        vars(self).pop("_recomputing_check", None)  # It holds a copy of the gradients.
        heap.trim()
        plan = self._describe(way)
        if self._peaks.share(plan.estimate) > most:
            raise NoPlanError(self._why_nothing_fits(plan), plan.estimate)
        return way, plan

    def choose_by_compiling(self) -> Plan:
        """Like `choose`, for a named GPU, and the figures are its compiler's.

        Raises:
            NoPlanError: If no way that was tried compiles to within the budget.
        """
        plain = self.compiled(Way())
        plans = {Way(): dataclasses.replace(self._describe(Way()), estimate=plain)}
        aim, share, way = AIM, self._peaks.share(plain), Way()
        while share > (1 if way != Way() else AIM) and len(plans) <= _MOST_COMPILED_WAYS:
            aim = min(aim, AIM * self._share(way) / share)
            way, plan = self.choose(aim, math.inf)
            if way in plans:
                break
            plans[way] = dataclasses.replace(plan, estimate=self.compiled(way))
            share = self._peaks.share(plans[way].estimate)
        plan = min(plans.values(), key=lambda one: self._peaks.share(one.estimate))
        plan = dataclasses.replace(plan, plain=plain, notes=tuple(self._notes))
        if self._peaks.share(plan.estimate) > 1:
            raise NoPlanError(self._why_nothing_fits(plan), plan.estimate)
        return plan

    def compiled(self, way: Way) -> Estimate:
        """Returns what a way takes by the compiler of the budget's GPU, which has a name."""
        gpu = KNOWN_GPUS[self._budget.device]
        batch = as_symbolic(self._batch, self._rows)
        size = compiling.step_bytes(self._steps, self._model, self._mode, batch, way, gpu)
        return self._peaks.estimate(way.rows, way.segments, way.has_whole_loss, size)

    def split_step(self, way: Way, plain: Callable[[Any], Any]) -> Any:
        """Returns the function that runs a batch in micro-batches.

        Args:
            plain: Runs a batch as Keras does.
        """
        steps, rows, independence = self._steps, way.rows, way.independence
        assert rows is not None
        assert independence is not None

        def predict(batch: Any) -> Any:
            first, *others = (one for one, _ in micro_batches(batch, rows))
            with independence.still_holding(batch, rows, has_whole_loss=False):
                parts = [map_tensors(steps.to_host, plain(take(batch, first)))]
            parts += [map_tensors(steps.to_host, plain(take(batch, one))) for one in others]
            return map_tensors(lambda *outputs: steps.join_on_host(outputs), *parts)

        if self._mode is Mode.PREDICT:
            return predict
        kind = WholeLoss if way.has_whole_loss else OnePass
        return kind(steps, self._model, self._mode, rows, self.recomputer(way), independence)

    def recomputer(self, way: Way) -> Recomputer:
        """Returns what applies a way's segments."""
        return Recomputer(self._steps, self._model, way.segments)

    # Finding the ways.

    def _estimate(self, way: Way) -> Estimate:
        if way not in self._estimates:
            self._estimates[way] = self._peaks.estimate(way.rows, way.segments, way.has_whole_loss)
        return self._estimates[way]

    def _share(self, way: Way) -> float:
        return self._peaks.share(self._estimate(way))

    def _split_ways(self, aim: float) -> Iterator[Way]:
        if self._splitting is not None:
            yield self._with_most_rows(self._splitting, aim)

    def _with_most_rows(self, way: Way, aim: float) -> Way:
        """A size that divides the batch needs one trace fewer, so it wins if it is not far off."""

        def largest_fitting(sizes: Sequence[int]) -> int:
            def is_over(rows: int) -> bool:
                return self._share(dataclasses.replace(way, rows=rows)) > aim

            return sizes[max(0, bisect.bisect_left(sizes, True, key=is_over) - 1)]

        counts = range(2, self._rows + 1)
        even = sorted({math.ceil(self._rows / count) for count in counts})
        exact = largest_fitting([rows for rows in even if self._rows % rows == 0])
        larger = largest_fitting([exact, *(rows for rows in even if rows > 2 * exact)])
        return dataclasses.replace(way, rows=larger)

    def _recomputing_ways(self, aim: float, split: Way) -> list[Way]:
        if not self._peaks.can_recompute:
            if self._mode is Mode.TRAIN:
                self._note("Recomputing saves nothing under XLA on a CPU.")
            return []
        segmenter, total = self._peaks.segmenter()
        divisions = [tuple(segmenter.divide(total / count)) for count in _MOST_SEGMENTS]
        bases = [Way()] if split.rows is None or self._share(split) <= aim else [Way(), split]
        return [
            self._with_fewest_segments(dataclasses.replace(base, segments=segments), aim)
            for base in bases
            for segments in divisions
            if segments
        ]

    def _with_fewest_segments(self, way: Way, aim: float) -> Way:
        """The last layers' activations are needed first, so those are the ones to keep."""
        if self._share(way) > aim:
            return way
        options = [
            dataclasses.replace(way, segments=way.segments[:count])
            for count in range(1, len(way.segments) + 1)
        ]
        return options[bisect.bisect_left(options, True, key=lambda one: self._share(one) <= aim)]

    def _slowdown(self, way: Way) -> float:
        slowdown = 1.0
        if way.rows:
            slowdown += _SLOWDOWN_A_HALVING * math.log2(self._rows / way.rows)
            slowdown += _FORWARD_SHARE * (way.has_whole_loss and self._mode is Mode.TRAIN)
        if way.segments:
            recomputed = sum(one.saved_bytes for one in way.segments)
            slowdown += _FORWARD_SHARE * min(1, recomputed / self._activation_bytes)
        return slowdown

    @functools.cached_property
    def _activation_bytes(self) -> int:
        return self._peaks.segmenter()[1]

    # Checking them.

    def _gives_same_result(self, way: Way) -> bool:
        try:
            if way.independence:
                way.independence.require(self._rows, way.rows)
        except NotIndependent as reason:
            self._note(f"The batch is not split, because {reason}.")
            return False
        return not way.segments or self._recomputes_alike(way)

    @functools.cached_property
    def _splitting(self) -> Way | None:
        """The way to split a batch, if its rows are shown to be independent."""
        steps, model, mode, name = self._steps, self._model, self._mode, f"{self._mode}_step"
        if self._rows == 1:
            return None
        if mode is not Mode.PREDICT and averages.is_overridden(model, name):
            self._note(f"The batch is not split, because the model has its own {name}.")
            return None

        def split(independence: Independence, is_approximate: bool) -> Way:
            independence.require(self._rows)
            return Way(1, independence.needs_whole_loss(), (), is_approximate, independence)

        try:
            return split(self._independence, is_approximate=False)
        except NotIndependent as reason:
            # Beside batch statistics, whatever differs only in training is allowed too.
            if self._approximate and self._has_batch_statistics:
                with contextlib.suppress(NotIndependent):
                    return split(Independence(steps, model, mode, self._batch, False), True)
            self._note(f"The batch is not split, because {reason}.")
            return None

    @property
    def _has_batch_statistics(self) -> bool:
        return self._mode is Mode.TRAIN and self._independence.has_batch_statistics

    def _recomputes_alike(self, way: Way) -> bool:
        recomputed = tuple(f"{path}/" for one in way.segments for path in one.paths)
        for path, what in self._independence.effects():
            if not path or f"{path}/".startswith(recomputed):
                subject = f"the layer {path}" if path else "the model"
                self._note(f"Recomputing was ruled out, because {subject} {what}.")
                return False
        if self._recomputing_check is None:
            return False
        step = self.recomputer(way).wrap(self._model.train_step)
        try:
            difference = self._recomputing_check.difference(step)
        except Exception as error:
            difference = f"it raises {describe_error(error)}"
        if difference:
            self._note(f"Recomputing was ruled out, because then {difference}.")
        return difference is None

    @functools.cached_property
    def _recomputing_check(self) -> Check | None:
        try:
            batch = varied_rows(self._batch, self._check_rows())
            return Check(self._steps, self._model, batch, bool(self._budget.gpus))
        except Exception as error:
            self._note(
                f"Recomputing cannot be checked: on a few rows, it raises {describe_error(error)}."
            )
            return None

    def _check_rows(self) -> int:
        """Returns how many rows the check has room for. It runs eagerly, which takes more."""
        fitting = (
            rows
            for rows in range(_CHECK_ROWS, 1, -1)
            if 2 * rows < self._rows and self._share(Way(2 * rows)) <= AIM
        )
        return next(fitting, 1)

    # Describing them.

    def _note(self, text: str) -> None:
        if (text := as_text(text)) not in self._notes:
            self._notes.append(text)

    def _describe(self, way: Way) -> Plan:
        is_plain = way == Way()
        estimate = self._plain if is_plain else self._estimate(way)
        if not is_plain:
            of_check = self._estimate(Way(1)) if way.segments else estimate
            estimate = max(estimate, of_check, key=self._peaks.share)
            estimate = dataclasses.replace(estimate, leanest_bytes=self._plain.leanest_bytes)
        return Plan(
            self._rows,
            self._plain,
            estimate,
            way.rows,
            way.has_whole_loss,
            tuple((one.paths[0], one.paths[-1]) for one in way.segments),
            way.is_approximate,
            checked=not is_plain,
            slowdown=self._slowdown(way),
            notes=tuple(self._notes),
        )

    def _why_nothing_fits(self, plan: Plan) -> str:
        estimate, budget = plan.estimate, self._budget
        peak, limit = estimate.peak_bytes or 0, budget.describe_model_limit()
        if budget.fits(model=peak):
            peak = estimate.host_bytes or 0
            limit = budget.describe_ram_limit()
        part, mb = max(estimate.breakdown.items(), key=lambda item: item[1])
        way = f"with {plan.summary}" if plan.summary else "as it is"
        remedy = "Raise the budget, or use a smaller model or batch."
        if self._mode is Mode.TEST:
            remedy += " In fit, validation_batch_size sets the size of this batch."
        if self._has_batch_statistics and not self._approximate:
            remedy += f" With {spelled('approximate=True')}, batch statistics may be split too."
        facts = (
            f"A batch of {plan.batch_size} does not fit {limit}. The smallest peak that can be "
            f"reached is about {format_size(peak)}, {way}, and its largest part is the {part}, "
            f"{mb:.0f} MiB."
        )
        return " ".join(filter(None, [facts, estimate.provenance(), *plan.notes, remedy]))

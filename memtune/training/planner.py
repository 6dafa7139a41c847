"""Choosing the fastest way to run a step that is predicted to fit and gives the same result.

If none is, the leanest is tried. Only a lower bound refuses, or a measurement of that one.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from memtune.backends.dataflow import Untraceable
from memtune.backends.deferral import DeferredWeights
from memtune.backends.keras_weights import Weight, optimizer_state, optimizers_of
from memtune.backends.steps import Changed, Mode, Steps, rows_of
from memtune.budget.known_gpus import KNOWN_GPUS
from memtune.budget.limits import AIM, Budget
from memtune.compat import keras_steps, keras_tracing, versions
from memtune.core.text import as_text, describe_error
from memtune.core.units import MIB
from memtune.errors import MemtuneError, NoPlanError
from memtune.estimation import forecast
from memtune.estimation.inputs import Inputs
from memtune.estimation.result import Estimate
from memtune.training import refusals, store, undoing, updates
from memtune.training.costs import Costs, Prediction, Surroundings
from memtune.training.dividing import Divider, Rules
from memtune.training.independence import NotIndependent
from memtune.training.layout import size_of
from memtune.training.plan import Plan, Schedule, Span
from memtune.training.step import Stages
from memtune.training.survey import Kind, Survey, noting_entries

# Between these shares of the budget, the plain step is worth a trace of its own.
_CLEARLY_FITTING, _CLEARLY_OVER, _CLEARLY_OVER_ON_GPU = 0.4, 1.8, 3.0
_PARTS_OF_ROOM = (1.0, 0.8, 0.6, 0.45, 0.3, 0.2, 0.1, 0.05)
_PIECE_BYTES = 4 * MIB
_PIECE_BYTES_ON_GPU = 32 * MIB
# Of two plans that are over the aim, the faster is tried unless the other is this much leaner.
_NOTICEABLY = 0.02
_MOST_COMPILED_PLANS = 4


@dataclass(frozen=True)
class Setting:
    """What the plans of one call have in common.

    Attributes:
        around: Returns what else takes memory by now.
        after_program: See `Stage`.
    """

    steps: Steps
    tracer: DeferredWeights
    budget: Budget
    approximate: bool = False
    around: Callable[[], Surroundings] = Surroundings
    after_program: Callable[[], None] = lambda: None


class Planner:
    """Plans one of a model's steps, for batches like one of `KerasTensor`s.

    Attributes:
        stages: `None` if the step cannot run in stages.
        why_unknown: A clause, if the plain step's memory cannot be predicted.
    """

    def __init__(self, setting: Setting, model: Any, mode: Mode, batch: Any) -> None:
        self._setting, self._model, self._mode, self._batch = setting, model, mode, batch
        self._budget, self._notes = setting.budget, list[str]()
        self._tried: set[Schedule | None] = set()
        self._most_share = math.inf
        self.stages: Stages | None = None
        self.why_unknown: str | None = None

    def choose(self, aim: float = AIM) -> Plan:
        """Returns the fastest plan that takes at most `aim` of the budget, or else the leanest.

        Raises:
            NoPlanError: If no plan is left that may fit.
            Untraceable: If nothing is known of the step's memory.
        """
        plain = self._plain
        if None not in self._tried and self._is_safe(plain.estimate, aim):
            return self._describe(None, plain)
        self._around = self._setting.around()

        def rank(option: tuple[Schedule | None, Prediction]) -> tuple[bool, float]:
            return self._share(option[1].estimate) > good, option[1].slowdown

        while True:
            options = {None: plain, **dict(self._options(aim))}
            leanest = min(options.items(), key=lambda one: self._share(one[1].estimate))
            possible = {key: one for key, one in options.items() if self._is_possible(key, one)}
            if not possible:
                raise self.refusal(self._describe(*leanest))
            staged = [
                one for one in possible.items() if one[0] and self._share(one[1].estimate) <= aim
            ]
            least = min(self._share(one.estimate) for one in possible.values())
            good = aim if least <= aim else least * (1 + _NOTICEABLY)
            schedule, prediction = min(staged or possible.items(), key=rank)
            if schedule is None or self._is_shown(schedule):
                return self._describe(schedule, prediction)

    def predict(self) -> Plan:
        """Like `choose`, for a step that will not run, so that a prediction must refuse too."""
        plan = self.choose()
        if self._share(plan.estimate) > 1:
            raise self.refusal(plan)
        return plan

    def measured(self, plan: Plan) -> None:
        """Takes note that a plan has taken too much, so that only leaner ones are left."""
        self._tried.add(plan.schedule)
        self._most_share = min(self._most_share, 0.95 * self._share(plan.estimate))

    def rule_out(self, plan: Plan, reason: str) -> None:
        """Takes note that a plan has failed, for a reason that is given as a clause."""
        assert self.stages is not None
        assert plan.schedule is not None
        calls = self.stages.survey.calls
        starts = (calls[one.calls[0]] for one in plan.schedule.spans if one.calls)
        if self._rules.opens_layers and any(
            one.kind is Kind.LAYER and one.number > 1 for one in starts
        ):
            self._rules.opens_layers = False
        else:
            self.stages = None
            self._note(f"The step does not run in stages, because {reason}.")

    def refusal(self, plan: Plan, measured: str | None = None, peak: int = 0) -> NoPlanError:
        """Returns the error for a step whose leanest plan does not fit."""
        has_statistics = bool(self.stages and self._rules.with_statistics)
        may_approximate = has_statistics and not self._setting.approximate
        plan = dataclasses.replace(plan, notes=tuple(self._notes))
        message = refusals.explain(plan, self._budget, self._mode, may_approximate, measured, peak)
        return NoPlanError(message, plan.estimate)

    def choose_by_compiling(self) -> Plan:
        """Like `choose`, for a named GPU, and the figures are its compiler's."""
        plain = Prediction(self._with_surroundings(self._estimate(compiles=True)))
        self._survey()
        vars(self)["_plain"], aim = plain, AIM
        for _ in range(_MOST_COMPILED_PLANS):
            plan = self.choose(aim)
            if plan.schedule:
                plan = self._compiled(plan.schedule)
            if (share := self._share(plan.estimate)) <= 1:
                return plan
            aim *= AIM / share
        raise self.refusal(plan)

    def _compiled(self, schedule: Schedule) -> Plan:
        from memtune.backends.jax import executables

        assert self.stages is not None
        costs = Costs(self.stages.survey, self._budget, self._around)
        for span in schedule.spans:
            if span is schedule.head:
                stage, example = (head := self.stages.head(span)).stage, head.example()
            else:
                stage, (_, example, *_) = self.stages.stage(span)
            with undoing.tracing(self._setting.steps, self._model):
                program = stage.lowered(example, self._mode is Mode.TRAIN)
            size = executables.memory_on(KNOWN_GPUS[self._budget.device], program).size
            costs.compiled[span] = max(1, size)
        return self._describe(schedule, self._adjusted(costs.of(schedule)))

    # The plain step.

    @functools.cached_property
    def _plain(self) -> Prediction:
        self._survey()
        rough = self.stages and self._adjusted(self._costs.plain())
        most = _CLEARLY_OVER_ON_GPU if self._budget.gpus else _CLEARLY_OVER
        is_asked_for = self._setting.around is Surroundings  # `memtune.plan` shows the figure.
        if rough and not is_asked_for:
            share = self._share(rough.estimate)
            of_tensors = share - self._budget.share_used(ram=rough.overhead_bytes)
            if share <= _CLEARLY_FITTING or of_tensors > most:
                return rough
        try:
            estimate = self._with_surroundings(self._estimate())
        except Untraceable as reason:
            self.why_unknown = str(reason)
            if not rough:
                raise
            return rough
        return Prediction(estimate, overhead_bytes=rough.overhead_bytes if rough else 0)

    @functools.cached_property
    def _traced(self) -> tuple[Any, Any]:
        """The plain step, and the calls that it makes of layers."""
        steps, tracer, model = self._setting.steps, self._setting.tracer, self._model
        try:
            with undoing.tracing(steps, model), noting_entries(steps) as entries:
                if self._mode is Mode.TEST:
                    return tracer.trace_validation(model, self._batch), entries
                return tracer.trace(model, self._batch, self._mode is Mode.TRAIN), entries
        except (Untraceable, MemtuneError):
            raise
        except Exception as error:
            versions.refuse_if_missing(versions.PLANNING, error)
            raise Untraceable(f"tracing its step raised {describe_error(error)}") from error

    def _estimate(self, compiles: bool = False) -> Estimate:
        model, budget = self._model, self._budget
        state = optimizer_state(model) if self._mode is Mode.TRAIN else []
        weights = list(map(Weight.of, (*model.weights, *state)))
        asked = None if compiles else budget
        step = self._traced[0]
        del self._traced
        return forecast.of_step(model, weights, step, Inputs(), budget.device, asked, (), compiles)

    def _survey(self) -> None:
        steps, model, mode = self._setting.steps, self._model, self._mode
        try:
            entries = self._traced[1] if keras_steps.has_own(model, f"{mode}_step") else None
            if entries is None:
                keras_tracing.build_for(
                    model, self._batch, mode is not Mode.PREDICT, mode is Mode.TRAIN
                )
            survey = Survey(steps, model, mode, self._batch, entries)
        except (Changed, Untraceable, RuntimeError) as reason:
            self._note(f"The step does not run in stages, because {_as_clause(reason)}.")
        else:
            self.stages = Stages(survey, self._setting.after_program)
            self._rules = Rules(survey, self._setting.approximate)
            self._costs = Costs(survey, self._budget, self._setting.around())
            for effect in dict.fromkeys(one.effect for one in survey.calls if one.effect):
                self._note(f"Some layers are neither recomputed nor split, because {effect}.")
        self._around = self._setting.around()

    # The other plans.

    def _options(self, aim: float) -> Iterator[tuple[Schedule, Prediction]]:
        if self.stages is None:
            return
        self._costs.around = self._around
        seen: set[Schedule] = set()
        for piece_bytes in self._piece_sizes:
            for stages, head in self._divisions(aim, bool(piece_bytes)):
                offloading = (False, True) if stages and self._mode is Mode.TRAIN else (False,)
                for one in (Schedule(stages, head, each, piece_bytes) for each in offloading):
                    if one not in seen and (one.spans or piece_bytes):
                        seen.add(one)
                        yield one, self._adjusted(self._costs.of(one))

    def _divisions(
        self, aim: float, is_offloaded: bool
    ) -> Iterator[tuple[tuple[Span, ...], Span | None]]:
        assert self.stages is not None
        survey, rows = self.stages.survey, rows_of(self._batch)
        whole = self._costs.working(survey.calls[0].size, 1)
        room = min(whole, max(self._costs.room(aim, is_offloaded), 0.03 * whole))
        for part, share in itertools.product(_PARTS_OF_ROOM, dict.fromkeys((1, 1 / rows))):
            divider = Divider(survey, self._costs, self._rules, part * room, share)
            if survey.loss is None:
                yield divider.stages(None), None
                continue
            if model := divider.whole_model():
                yield (), model
            yield from ((divider.stages(head), head) for head in divider.heads())

    @functools.cached_property
    def _piece_sizes(self) -> list[int | None]:
        assert self.stages is not None
        optimizers, setting = optimizers_of(self._model), self._setting
        if self._mode is not Mode.TRAIN or not self._model.trainable_weights:
            return [None]
        built = (
            one for one in optimizers if one.built
        )  # A step of the model's own may use others.
        reasons = list(filter(None, map(updates.why_not_in_pieces, built)))
        if self.stages.survey.is_own and setting.steps.is_stateless:
            reasons.append("on JAX, a train_step of the model's own is given all of its state")
        for reason in reasons:
            self._note(f"The optimizer's state is not offloaded, because {reason}.")
        most = _PIECE_BYTES_ON_GPU if self._budget.gpus else _PIECE_BYTES
        size = max(2**16, int(min(most, self._budget.model_bytes / 200)))
        return [None] if reasons else [None, size]

    def _adjusted(self, prediction: Prediction) -> Prediction:
        return prediction._replace(estimate=self._with_surroundings(prediction.estimate))

    def _with_surroundings(self, estimate: Estimate) -> Estimate:
        around, on_gpu = getattr(self, "_around", Surroundings()), bool(self._budget.gpus)
        survey = self.stages and self.stages.survey
        batch = survey.outputs.size if survey and around.batches and not survey.is_own else 0
        of_ram = {
            "outputs": batch * around.batches,
            "checkpoint": 2 * self._largest_weight * around.saves_weights,
            "memory that the process holds already": around.ram_bytes,
        }
        more = {"memory that the GPU holds already": around.model_bytes} if on_gpu else of_ram
        peak = (estimate.peak_bytes or 0) + sum(more.values())
        low, high = estimate.range_bytes or (0, 0)
        return dataclasses.replace(
            estimate,
            peak_bytes=peak,
            least_bytes=(estimate.least_bytes or 0) + max(0, more.get("outputs", 0) - batch),
            range_bytes=estimate.range_bytes and (low, high + sum(more.values())),
            host_bytes=(estimate.host_bytes or 0) + sum(of_ram.values()) if on_gpu else peak,
            breakdown={
                **estimate.breakdown,
                **{key: one / MIB for key, one in more.items() if one},
            },
        )

    @functools.cached_property
    def _largest_weight(self) -> int:
        return max(map(size_of, self._model.weights), default=0)

    # Judging them.

    def _share(self, estimate: Estimate) -> float:
        return self._budget.share_used(model=estimate.peak_bytes, ram=estimate.host_bytes)

    def _is_safe(self, plain: Estimate, aim: float) -> bool:
        """On a GPU, a first step that runs out of memory is simply repeated."""
        high = plain.range_bytes[1] if plain.range_bytes and not self._budget.gpus else None
        return self._share(plain) <= aim and self._budget.fits(model=high)

    def _is_possible(self, schedule: Schedule | None, prediction: Prediction) -> bool:
        estimate = prediction.estimate
        if schedule in self._tried or not self._budget.fits(model=estimate.least_bytes):
            return False
        if self._share(estimate) > (self._most_share if schedule else max(self._most_share, 1.15)):
            return False
        size = prediction.offloaded_bytes
        if size > self._room_to_offload and not self._budget.is_absent:
            self._no_room = store.why_no_room(self._budget, size)
            return False
        return True

    @functools.cached_property
    def _room_to_offload(self) -> int:
        return store.room(self._budget)

    def _is_shown(self, schedule: Schedule) -> bool:
        """Shows that the slices give the same result, or learns what stands in the way."""
        assert self.stages is not None
        for span in (one for one in schedule.spans if one.size):
            try:
                if span is schedule.head:
                    self.stages.head(span).require_slices()
                else:
                    stage, layers = self.stages.stage(span)
                    stage.show_independence(*layers.inputs)
            except NotIndependent as reason:
                self._rules.learn(span, span is schedule.head, reason)
                is_of_loss = span is schedule.head and not reason.layer
                if span.axis == 0 and (span.has_two_passes or not is_of_loss):
                    who = (
                        "its loss or a metric"
                        if is_of_loss
                        else self.stages.survey.name(reason.layer)
                    )
                    self._note(
                        f"Not all of the step runs in micro-batches, because {who} {reason}."
                    )
                return False
        return True

    # Describing them.

    _no_room: str | None = None

    def _note(self, text: str) -> None:
        if (text := as_text(text)) not in self._notes:
            self._notes.append(text)

    def _describe(self, schedule: Schedule | None, prediction: Prediction) -> Plan:
        notes, segments = list(self._notes), []
        if self.stages and (schedule or not self._is_safe(self._plain.estimate, AIM)):
            survey = self.stages.survey
            if self._rules.with_statistics and not self._setting.approximate:
                notes.append("Layers with batch statistics run on the whole batch.")
            notes += filter(None, [self._no_room])
            for span in schedule.stages if schedule and self._mode is Mode.TRAIN else ():
                inside = survey.calls[span.calls[0] : survey.calls[span.calls[-1]].end]
                outermost = (
                    one
                    for one in inside
                    if one.number in span.calls or one.parent.number in span.calls
                )
                paths = [
                    survey.paths[id(one.operation)]
                    for one in outermost
                    if id(one.operation) in survey.paths
                ]
                paths = paths or [self._model.name]
                segments.append((paths[0], paths[-1]))
        estimate = dataclasses.replace(
            prediction.estimate,
            parameters=sum(math.prod(one.shape) for one in self._model.weights),
            leanest_bytes=self._plain.estimate.leanest_bytes or prediction.estimate.peak_bytes,
        )
        return Plan(
            *(rows_of(self._batch), self._plain.estimate, estimate, schedule, tuple(segments)),
            *(prediction.offloaded_bytes, prediction.slowdown, tuple(notes)),
            overhead_bytes=prediction.overhead_bytes,
        )


def _as_clause(error: Exception) -> str:
    is_ours = isinstance(error, Changed | Untraceable)
    return str(error) if is_ours else f"building it raises {describe_error(error)}"

"""The oracle that knows about pruning."""

import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import keras_tuner

from memtune.compat import tuner_hooks
from memtune.compat.tuner_hooks import Trial, TrialStatus
from memtune.core.budget import Budget
from memtune.core.patching import patched
from memtune.core.result import Reason, Status, TrialResult
from memtune.core.units import to_mib
from memtune.reporting import wording
from memtune.storage import records
from memtune.tuning.oracles import objectives
from memtune.tuning.oracles.objectives import MemoryObjective
from memtune.tuning.oracles.storage import StoredOracle

# Between a worker and its chief only metrics are sent whole, so a record goes as a metric's name.
_ENVELOPE = "memtune-record:"


def send_record(oracle: keras_tuner.Oracle, trial_id: str, record: TrialResult) -> None:
    """Tells an oracle, in this process or the chief's, that a run has started or how it ended."""
    oracle.update_trial(trial_id, {_ENVELOPE + json.dumps(records.to_json(record)): 0.0})


class Oracle(StoredOracle):
    """A `keras_tuner.Oracle` for which a pruned trial is not a failed one.

    A pruned trial does not use up `max_trials`, is not retried, is never among the best, and
    neither adds to a run of failures nor ends one. Its status is ``"STOPPED"``.

    It takes the arguments of `keras_tuner.Oracle`, and `objective` may name a peak. Subclass it and
    write `populate_space` as usual. An oracle that does not derive from it gains the same behaviour
    when a memtune tuner takes it.
    """

    def __init__(self, objective: Any = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(objectives.with_directions(objective), *args, **kwargs)
        self.learn_pruning()

    def learn_pruning(self) -> None:
        """Adds the state that this class needs to that of `keras_tuner.Oracle`."""
        self.memory_objectives = objectives.peaks_in(self.objective)
        self.objective: keras_tuner.Objective = objectives.ranking(self.objective)
        self.memory_records = {}
        self.lost_trials = set()
        self.memory_budget: Budget | None = None
        self.pruned_in_a_row = 0
        self._most_pruned_in_a_row: int | None = None
        self._second_chances: list[str] = []
        self._keep_checkpoints: int | None = None
        self._without_weights: set[str] = set()
        self.is_brief = False
        self.report_to(self._show_beginning, self._show_ending)

    def begin_search(self, most_pruned_in_a_row: int | None, keep_checkpoints: int | None) -> None:
        """Gets ready for a search that holds the project's lock."""
        self.recover()
        self.pruned_in_a_row = 0
        self._most_pruned_in_a_row = most_pruned_in_a_row
        self._keep_checkpoints = keep_checkpoints
        self._without_weights = set()
        self._second_chances = []
        for trial_id, record in self.pruned_records().items():
            if self._might_fit_now(record):
                self.give_second_chance(self.trials[trial_id])

    def give_second_chance(self, trial: Trial) -> None:
        """Lets a candidate that was pruned under a smaller budget run again, if there is room."""
        self._second_chances.append(trial.trial_id)

    def pruned_records(self) -> dict[str, TrialResult]:
        """Returns the records of the pruned trials, by trial id."""
        return {
            trial_id: self.memory_records.get(trial_id, TrialResult())
            for trial_id, trial in self.trials.items()
            if trial.status == TrialStatus.STOPPED
        }

    def uncounted_trials(self) -> set[str]:
        """Returns the trials that do not use up `max_trials`: the pruned, and the lost."""
        return self.lost_trials | self.pruned_records().keys()

    @property
    def has_given_up(self) -> bool:
        """Whether so many trials in a row were pruned that the search is over."""
        most = self._most_pruned_in_a_row
        return most is not None and self.pruned_in_a_row >= most

    @property
    def has_work_left(self) -> bool:
        """Whether a search might still run a trial."""
        return bool(self.retry_queue) or self.remaining_trials() != 0

    def create_trial(self, tuner_id: str) -> Trial:
        """See `keras_tuner.Oracle.create_trial`."""
        with tuner_hooks.holding(self):
            if tuner_id not in self.ongoing_trials and not self.retry_queue:
                if self.has_given_up:
                    self.tuner_ids.discard(tuner_id)
                    return Trial(self.get_space(), status=TrialStatus.STOPPED)
                if self._second_chances and self.remaining_trials() != 0:
                    self.retry_queue.append(self._second_chances.pop(0))
                    self.end_order.remove(self.retry_queue[-1])
            max_trials = self.max_trials
            if max_trials:
                self.max_trials: int | None = _Allowance(max_trials, len(self.uncounted_trials()))
            try:
                return super().create_trial(tuner_id)
            finally:
                self.max_trials = max_trials

    def remaining_trials(self) -> int | None:
        """Returns how many more trials may be run, not counting those that get pruned."""
        if not self.max_trials:
            return None
        return max(0, self.max_trials + len(self.uncounted_trials()) - len(self.trials))

    def update_trial(self, trial_id: str, metrics: Mapping[str, Any], step: float = 0) -> Trial:
        """See `keras_tuner.Oracle.update_trial`."""
        with tuner_hooks.holding(self):
            trial = self.trials[trial_id]
            metrics = dict(metrics or {})
            if (first := next(iter(metrics), "")).startswith(_ENVELOPE):
                self._take_record(trial, records.from_json(json.loads(first[len(_ENVELOPE) :])))
                return trial
            if not self.needs_objective():
                metrics.pop(self.objective.name, None)  # A placeholder; the peak comes later.
            for name in metrics:
                self._register(trial, name)
            if trial.status != TrialStatus.RUNNING:
                return super().update_trial(trial_id, metrics, step)
            # Its metrics are saved as it ends. If it never does, it starts over without them.
            with patched(self, "save_trial", lambda trial: None):
                return super().update_trial(trial_id, metrics, step)

    def _register(self, trial: Trial, name: str) -> None:
        if not trial.metrics.exists(name):
            is_objective = name == self.objective.name
            direction = self.objective.direction if is_objective else tuner_hooks.direction_of(name)
            trial.metrics.register(name, direction or "min")

    def _take_record(self, trial: Trial, record: TrialResult) -> None:
        if record.unfinished_runs:  # A run starts: nothing that an earlier one reported counts.
            earlier = self.memory_records.get(trial.trial_id, TrialResult()).unfinished_runs
            record = dataclasses.replace(record, unfinished_runs=earlier + 1)
            trial.metrics, trial.score, trial.message = type(trial.metrics)(), None, None
            self.save_trial(trial)
        self.save_record(trial.trial_id, record)

    def end_trial(self, trial: Any = None, *args: Any, **kwargs: Any) -> None:
        """See `keras_tuner.Oracle.end_trial`."""
        with tuner_hooks.holding(self):
            if not isinstance(trial, Trial):  # keras-tuner's older form: an id and a status.
                trial = self.trials[kwargs.get("trial_id", trial)]
                trial.status = kwargs.get("status", args[0] if args else TrialStatus.COMPLETED)
            record = self.memory_records.get(trial.trial_id, TrialResult())
            trial.message = trial.message or record.message
            if record.is_pruned:
                trial.status = TrialStatus.STOPPED
                self.pruned_in_a_row += 1
            elif trial.status == TrialStatus.COMPLETED:
                self.pruned_in_a_row = 0
            try:
                # The tuner saves next, and until then the trial's own file says that it has ended.
                with patched(self, "save", lambda: None):
                    super().end_trial(trial)
            except BaseException:
                self.save()
                raise
            finally:
                if self.trials[trial.trial_id].status != TrialStatus.INVALID:
                    self.on_final(self.trials[trial.trial_id])
            self._without_weights.discard(trial.trial_id)
            self.drop_checkpoints()

    def on_final(self, trial: Trial) -> None:
        """Is called once a trial has ended and will not be retried."""

    def drop_checkpoints(self) -> None:
        """Deletes the weights that `keep_checkpoints` has no room for, and nothing still needs."""
        if self._keep_checkpoints is None:
            return
        # The best under any budget stay too, for a search that resumes with a larger one.
        ranked = super().get_best_trials(self._keep_checkpoints)
        best = [*ranked, *self.get_best_trials(self._keep_checkpoints)]
        kept = {trial.trial_id for trial in best if trial.status == TrialStatus.COMPLETED}
        kept |= self.weights_still_needed()
        for trial_id in set(self.end_order) - kept - self._without_weights:
            self.delete_checkpoint(trial_id)
            self._without_weights.add(trial_id)

    def weights_still_needed(self) -> set[str]:
        """Returns the trials that others may yet go on training from."""
        return set()

    def needs_objective(self) -> bool:
        return not isinstance(self.objective, MemoryObjective)

    def score_trial(self, trial: Trial) -> None:
        """Scores a completed trial, and adds its peaks to its metrics at its best step."""
        record = self.memory_records.get(trial.trial_id, TrialResult())
        if self.needs_objective():
            super().score_trial(trial)
        else:
            histories = trial.metrics.metrics.values()
            trial.score = self.objective.score(record)
            trial.best_step = max((one.get_history()[-1].step for one in histories), default=0)
        peaks = {"peak_gpu_mb": record.peak_gpu_bytes, "peak_ram_mb": record.peak_ram_bytes}
        for name, size in peaks.items():
            if size is not None:
                trial.metrics.metrics.pop(name, None)
                trial.metrics.register(name, "min")
                trial.metrics.update(name, to_mib(size), step=trial.best_step or 0)

    def check_failures(self) -> None:
        # In the order of starting: failures are quick, and end ahead of the trials between them.
        last, most = self.trials[self.end_order[-1]], self.max_consecutive_failed_trials
        started = (self.trials[trial_id] for trial_id in self.start_order)
        unpruned = (trial for trial in started if trial.status != TrialStatus.STOPPED)
        runs = (list(run) for _, run in itertools.groupby(unpruned, _is_failure))
        if _is_failure(last) and most and any(last in run and len(run) >= most for run in runs):
            self.save_trial(last)
            # In keras-tuner's words, which users' programs and searches of the web look for.
            raise RuntimeError(
                f"Number of consecutive failures exceeded the limit of {most}.\n"
                + (last.message or "")
            )

    def get_best_trials(self, num_trials: int = 1) -> list[Trial]:
        """Returns the best trials, but none that is pruned, over the budget or scored infinite."""
        ranked = super().get_best_trials(len(self.trials))
        eligible = (trial for trial in ranked if self._may_be_best(trial))
        return [trial for _, trial in zip(range(num_trials), eligible, strict=False)]

    @property
    def best_trial_id(self) -> str | None:
        """The id of the best trial, if any has completed within the budget."""
        best = self.get_best_trials(1)
        return best[0].trial_id if best and best[0].status == TrialStatus.COMPLETED else None

    def _may_be_best(self, trial: Trial) -> bool:
        record, budget = self.memory_records.get(trial.trial_id, TrialResult()), self.memory_budget
        if trial.trial_id in self.lost_trials or has_infinite_score(trial):
            return False
        if trial.status != TrialStatus.COMPLETED or budget is None:
            return bool(trial.status != TrialStatus.STOPPED)
        if (
            here := budget.for_device(record.device)
        ) is None:  # Its figures say nothing of this one.
            return self.needs_objective()
        return here.allows(record)

    def _might_fit_now(self, record: TrialResult) -> bool:
        if self.memory_budget is None or record.device is None:
            return False
        budget = self.memory_budget.for_device(record.device)
        if budget is None or record.crowded_out:
            return True
        was = record.ram_budget_bytes if record.ran_out_of_ram else record.gpu_budget_bytes
        now = budget.ram_bytes if record.ran_out_of_ram else budget.gpu_bytes
        has_grown = was is not None and (now is None or now > was)
        return has_grown and budget.allows(record)

    def _show_beginning(self, trial: Trial, stock_report: Callable[[], None]) -> None:
        if self.is_brief:
            print(
                f"Trial id {trial.trial_id} begins: {wording.values(trial.hyperparameters.values)}"
            )
        else:
            stock_report()

    def _show_ending(self, trial: Trial, stock_report: Callable[[], None]) -> None:
        record = self.memory_records.get(trial.trial_id, TrialResult())
        if not record.is_pruned and not self.is_brief:
            stock_report()
        print(describe(trial, record))


def has_infinite_score(trial: Trial) -> bool:
    """Tells whether a trial failed for that reason."""
    return trial.score is not None and math.isinf(trial.score)


def _is_failure(trial: Trial) -> bool:
    # Programs return an infinite score to reject a candidate, and that does not stop keras-tuner.
    return trial.status == TrialStatus.FAILED and not has_infinite_score(trial)


def describe(trial: Trial, record: TrialResult) -> str:
    """Returns the line that says how a trial ended, with its peak against the budget."""
    if trial.status == TrialStatus.COMPLETED:
        return wording.trial_line(trial.trial_id, Status.COMPLETED, trial.score, record)
    status = Status.PRUNED if record.is_pruned else Status.FAILED
    record = record.ended_by(record.reason or Reason.ERROR, record.message)
    score = trial.score if records.fault_of_score(trial.score) else None
    return wording.trial_line(trial.trial_id, status, score, record)


class _Allowance(int):
    """`max_trials` plus the uncounted trials. keras-tuner pads ids to the length of its text."""

    _text: str

    def __new__(cls, max_trials: int, uncounted: int) -> Self:
        allowance = super().__new__(cls, max_trials + uncounted)
        allowance._text = str(max_trials)
        return allowance

    def __str__(self) -> str:
        return self._text

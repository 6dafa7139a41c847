"""One run of one trial, from the oracle's proposal to its record."""

import contextlib
import dataclasses
import sys
from typing import Any

import keras_tuner
from keras_tuner.errors import FailedTrialError, FatalError

from memtune.compat.tuner_hooks import Trial, TrialStatus
from memtune.core.budget import Budget
from memtune.core.result import Reason, TrialResult
from memtune.errors import DeviceError, ProjectError
from memtune.estimation.calibration import Calibration
from memtune.executors.base import Run
from memtune.executors.diagnosis import Outcome
from memtune.storage import epochs, files
from memtune.tuning.link import Desk
from memtune.tuning.oracles.base import send_record


class Attempt:
    """A trial that is about to run under some limits. The oracle knows from now on.

    Attributes:
        run: Once it has started.
    """

    def __init__(
        self,
        tuner: keras_tuner.Tuner,
        trial: Trial,
        budget: Budget,
        calibration: Calibration | None,
    ) -> None:
        self.trial = trial
        self.desk = Desk(tuner, trial)
        self.run: Run | None = None
        self._tuner, self._calibration = tuner, calibration
        self.begin(budget)

    def begin(self, budget: Budget) -> None:
        """Starts, or starts over on another machine, with nothing that has been reported so far."""
        self.budget = budget
        self.desk.refused_by = None
        self.desk.estimates.clear()
        self.desk.executions = 0
        epochs.forget(self._tuner.get_trial_dir(self.trial.trial_id))
        self._tell(dataclasses.replace(budget.blank_result(), unfinished_runs=1))

    def _tell(self, record: TrialResult) -> None:
        send_record(self._tuner.oracle, self.trial.trial_id, record)

    def foreseen(self, record: TrialResult) -> TrialResult:
        """Adds to a record what has been estimated."""
        estimates, room = self.desk.estimates, self.desk.refused_by
        if not (estimates and self._calibration):
            return record
        largest = estimates[-1] if room else max(estimates, key=lambda one: one.peak_bytes or 0)
        record = self._calibration.predict(
            dataclasses.replace(
                record,
                estimated_gpu_bytes=largest.peak_bytes if record.on_gpu else None,
                estimated_ram_bytes=largest.host_bytes,
                least_bytes=largest.least_bytes,
                no_prediction=largest.reason,
            )
        )
        if room is None:
            return record
        # The message gives the prediction that the table does, which earlier trials have corrected.
        refusal = dataclasses.replace(
            largest, peak_bytes=record.model_predicted_bytes
        ).why_too_large(room)
        return dataclasses.replace(record, peak_is_lower_bound=True).ended_by(
            Reason.PREDICTED, refusal
        )

    @property
    def outcome(self) -> Outcome | None:
        """How the run ended, once it has."""
        return self.run.outcome if self.run else None

    def record(self, outcome: Outcome) -> TrialResult:
        """Returns the record of a run that has ended.

        Raises:
            BaseException: What the trial raised, if that ends a search.
        """
        if outcome.error is not None and _ends_the_search(outcome.error):
            raise outcome.error
        return self.foreseen(dataclasses.replace(outcome.record, parameters=self.desk.parameters))

    def conclude(self, record: TrialResult, error: BaseException | None) -> None:
        """Gives the oracle the record, and sets the trial's status as keras-tuner would."""
        self._clear_up()
        done, planned = self.desk.executions, self._tuner.executions_per_trial
        if is_left_behind := record.is_pruned and 0 < done < planned:
            record = dataclasses.replace(record, message=_left_behind(done, planned, record))
        self._tell(record)
        self.trial.message = record.message or self.trial.message
        self.trial.status = _status(record, error)
        if self._calibration:
            self._calibration.learn(record)
        if is_left_behind or (record.reason is not None and not record.is_pruned):
            print(record.message, file=sys.stderr)

    def abandon(self) -> None:
        """Ends the run with no result, and notes that the search did not die of it."""
        self._clear_up()
        with contextlib.suppress(ProjectError):
            self._tell(self.budget.blank_result())

    def _clear_up(self) -> None:
        if self.run is not None:
            self.run.close()
        files.remove_partial_files(self._tuner.get_trial_dir(self.trial.trial_id))
        if self.desk.declared is not None:
            self.trial.hyperparameters = self.desk.declared


def _left_behind(done: int, planned: int, record: TrialResult) -> str:
    return (
        f"The model fitted in {done} of its {planned} executions and not in the next, so memory "
        "was left behind between them. keras-tuner keeps what HyperModel.fit returns, and a "
        "History keeps its model: return the metrics instead, and look for a list or a cache that "
        f"grows. {record.message}"
    )


def _ends_the_search(error: BaseException) -> bool:
    is_fatal = isinstance(error, FatalError | ProjectError | DeviceError)
    return is_fatal or not isinstance(error, Exception)


def _status(record: TrialResult, error: BaseException | None) -> Any:
    if record.reason is None:
        return TrialStatus.COMPLETED
    if record.is_pruned:
        return TrialStatus.STOPPED
    return TrialStatus.FAILED if isinstance(error, FailedTrialError) else TrialStatus.INVALID

"""The result and the score of a trial that did not train to its end."""

import dataclasses
import math
import warnings

import keras_tuner
from keras_tuner.engine.trial import Trial

from memtune.core.result import Reason, TrialResult
from memtune.reporting import wording
from memtune.tuning.curve import Curve
from memtune.tuning.monitor import EpochMonitor

_ENDINGS = {
    Reason.UNPROMISING: "Stopped as unpromising",
    Reason.DEADLINE: "Stopped for the search's time limit",
}
# A returned score within this share of the best epoch's is taken to measure the same thing.
_SAME_SCORE = 0.02


class EarlyEnds:
    """Settles the trials of one search that were stopped.

    It warns once if some of them are scored by their epochs, and other trials by something else.
    """

    def __init__(self, oracle: keras_tuner.Oracle) -> None:
        self._oracle = oracle
        self._scored_by_epochs: str | None = None
        self._difference: str | None = None
        self._has_warned = False

    def settle(self, trial: Trial, result: TrialResult, run: EpochMonitor) -> TrialResult | None:
        """Marks a run that left out some training, and scores it if its own code could not.

        Returns:
            `None` if the time limit has left it with nothing to keep.
        """
        was_killed = result.reason is Reason.DEADLINE
        reason = run.stopped_by or (Reason.DEADLINE if was_killed else None)
        # Code that expects every epoch may raise. If that is its own fault, it will raise again.
        has_raised = result.reason is Reason.ERROR and reason is Reason.DEADLINE
        if reason is None or not (result.status.has_score or has_raised):
            return result
        message = f"{_ENDINGS[reason]} after {wording.epochs(run.count)}."
        has_returned = run.has_returned and not (was_killed or has_raised)
        if not (has_returned or trial.metrics.exists(self._oracle.objective.name)):
            if run.curve.score is None:
                return None
            self._oracle.update_trial(trial.trial_id, *run.curve.result(run.is_in_execution))
            self._scored_by_epochs = trial.trial_id
            self._warn_if_mixed()
            message += " Its score is that of its best epoch."
        peak = result.peak_gpu_bytes or run.curve.reading.peak_gpu_bytes  # A kill leaves none.
        result = dataclasses.replace(result, peak_gpu_bytes=peak, peak_is_lower_bound=False)
        return result.ended_by(reason, message)

    def note_completed(self, trial_id: str, score: float, curve: Curve) -> None:
        """Takes note of the score that a completed trial returned."""
        if curve.score is None or not math.isfinite(score):
            return
        if not math.isclose(score, curve.score, rel_tol=_SAME_SCORE):
            self._difference = (
                f"trial {trial_id} returned {score:.4g} where its epochs gave {curve.score:.4g}"
            )
            self._warn_if_mixed()

    def _warn_if_mixed(self) -> None:
        if self._scored_by_epochs and self._difference and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"Trial {self._scored_by_epochs} was stopped before your code could return a "
                f"score, so it has that of its best epoch. But {self._difference}, so the scores "
                "of stopped trials cannot be compared with the others. Put the value that you "
                "return into each epoch's logs, under the objective's name.",
                stacklevel=2,
            )

"""The result of a trial that did not train to its end."""

import dataclasses
import sys

import keras_tuner
from keras_tuner.engine.trial import Trial

from memtune.core.result import Reason, TrialResult
from memtune.reporting import wording
from memtune.tuning.monitor import EpochMonitor

_ENDINGS = {
    Reason.UNPROMISING: "Stopped as unpromising",
    Reason.DEADLINE: "Stopped for the search's time limit",
}


def settle(
    oracle: keras_tuner.Oracle, trial: Trial, result: TrialResult, run: EpochMonitor
) -> TrialResult | None:
    """Marks a run that left out some training, and scores it if its own code could not.

    Returns:
        `None` if the time limit has left it with nothing to keep.
    """
    was_killed, has_raised = result.reason is Reason.DEADLINE, result.reason is Reason.ERROR
    reason = run.stopped_by or (Reason.DEADLINE if was_killed else None)
    if reason is None or not (result.status.has_score or has_raised):
        return result
    epochs = wording.epochs(run.count)
    if has_raised and reason is Reason.UNPROMISING:
        cause = f"stop_early ended its fit after {epochs}, which its code may not expect."
        return dataclasses.replace(result, message=f"{cause}\n{result.message}")
    message = f"{_ENDINGS[reason]} after {epochs}."
    has_returned = run.has_returned and not (was_killed or has_raised)
    if not (has_returned or trial.metrics.exists(oracle.objective.name)):
        if run.kept.score is None:
            return None
        oracle.update_trial(trial.trial_id, *run.kept.result(run.whole_executions))
        result = dataclasses.replace(result, scored_executions=run.whole_executions)
        message += " Its score is that of its best epoch."
    if has_raised:  # Code that expects every epoch may raise, and the trial's work is not lost.
        message += f" Its code then raised an exception.\n{result.message}"
        print(f"memtune: Trial {trial.trial_id}: {message}", file=sys.stderr)
    peak = result.peak_gpu_bytes or run.curve.reading.peak_gpu_bytes  # A kill leaves none.
    result = dataclasses.replace(result, peak_gpu_bytes=peak, peak_is_lower_bound=False)
    return result.ended_by(reason, message)

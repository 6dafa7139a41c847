"""The result of a trial that did not train to its end, and what any trial's score means."""

import dataclasses
import sys

import keras_tuner

from memtune.core import scores
from memtune.core.result import STOPS, Reason, TrialResult
from memtune.reporting import wording
from memtune.tuning.monitor import EpochMonitor

_TIME_LIMITS = (Reason.DEADLINE, Reason.TIMEOUT)


def reported_score(oracle: keras_tuner.Oracle, trial_id: str) -> float | None:
    """Returns the score that a running trial has so far. A worker's is with its chief."""
    metrics, name = oracle.get_trial(trial_id).metrics, oracle.objective.name
    return float(metrics.get_best_value(name)) if metrics.exists(name) else None


def settle(
    oracle: keras_tuner.Oracle, trial_id: str, result: TrialResult, run: EpochMonitor
) -> TrialResult | None:
    """Marks a run that left out some training, and scores it if its own code could not.

    Returns:
        `None` if the search's time limit has left it with nothing to keep.
    """
    was_killed, has_raised = result.reason in _TIME_LIMITS, result.reason is Reason.ERROR
    reason = run.stopped_by or (result.reason if was_killed else None)
    if reason is None or not (result.status.has_score or was_killed or has_raised):
        return result
    epochs = wording.epochs(run.count)
    if has_raised and reason is Reason.UNPROMISING:
        cause = f"stop_early ended its fit after {epochs}, which its code may not expect."
        return dataclasses.replace(result, message=f"{cause}\n{result.message}")
    if reason is Reason.TIMEOUT and not run.count:
        return result
    message = f"{STOPS[reason]} after {epochs}."
    has_returned = run.has_returned and not (was_killed or has_raised)
    if not has_returned and reported_score(oracle, trial_id) is None:
        if run.kept.score is None:
            return _without_score(result, message) if reason is Reason.TIMEOUT else None
        oracle.update_trial(trial_id, *run.kept.result(run.whole_executions))
        result = dataclasses.replace(result, scored_executions=run.whole_executions)
        message += " Its score is that of its best epoch."
    if has_raised:  # Code that expects every epoch may raise, and the trial's work is not lost.
        message += f" Its code then raised an exception.\n{result.message}"
        print(f"memtune: Trial {trial_id}: {message}", file=sys.stderr)
    peak = result.peak_gpu_bytes or run.curve.reading.peak_gpu_bytes  # A kill leaves none.
    result = dataclasses.replace(result, peak_gpu_bytes=peak, peak_is_lower_bound=False)
    return result.stopped_by(reason, message)


def _without_score(result: TrialResult, message: str) -> TrialResult:
    if result.reason is Reason.TIMEOUT:
        return result
    message = f"{message} None of them has a score to keep.\n{result.message or ''}"
    return result.ended_by(Reason.TIMEOUT, message.strip())


def with_meaning(
    result: TrialResult, score: float, direction: str, run: EpochMonitor
) -> TrialResult:
    """Adds to a result how its score follows from its epochs."""
    curve = run.kept if result.scored_executions else run.curve
    epochs = curve.scored(result.scored_executions)
    found = scores.match(score, epochs, direction, run.has_returned_history)
    return dataclasses.replace(result, **found._asdict())

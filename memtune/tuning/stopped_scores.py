"""Making a score that was taken from a trial's epochs comparable with scores that were returned.

A trial that is stopped in its first fold has that fold's score. If the other folds are harder, or
the user's code subtracts a penalty, it could outrank the very trial that it was stopped for.
"""

import dataclasses
import math
import statistics
import warnings
from typing import NamedTuple

import keras_tuner

from memtune.core.result import Status, TrialResult
from memtune.tuning.curve import Curve
from memtune.tuning.oracles.base import send_record, send_score

# Scores within this share of each other are taken to measure the same thing.
_SAME_SCORE = 0.02


class _Completed(NamedTuple):
    trial_id: str
    score: float
    bests: list[float]

    def over(self, executions: int) -> float:
        """Returns the score that it would have had, if stopped after so many executions."""
        return statistics.fmean(self.bests[:executions])


class StoppedScores:
    """Corrects each such score at most once, as soon as a completed trial shows the need."""

    def __init__(self, oracle: keras_tuner.Oracle) -> None:
        self._oracle = oracle
        self._sign = 1 if oracle.objective.direction == "max" else -1
        self._completed: list[_Completed] = []
        self._uncorrected: dict[str, tuple[float, TrialResult]] = {}
        self._difference: str | None = None
        self._has_warned = False

    def note(self, trial_id: str, record: TrialResult, score: float, curve: Curve) -> None:
        """Takes note of a trial that has ended with a score."""
        if not math.isfinite(score):
            return
        if record.scored_executions:
            self._uncorrected[trial_id] = score, record
            affected = [trial_id]
        elif record.status is Status.COMPLETED and math.isfinite(epochs := _score_of(curve)):
            self._completed.append(_Completed(trial_id, score, curve.bests))
            affected = list(self._uncorrected)
            if not math.isclose(score, epochs, rel_tol=_SAME_SCORE):
                self._difference = (
                    f"trial {trial_id} returned {score:.4g} where its epochs gave {epochs:.4g}"
                )
        else:
            return
        for stopped in affected if self._completed else ():
            self._warn_if_mixed(stopped)
            self._correct(stopped)

    def _correct(self, trial_id: str) -> None:
        """Takes from a score what the leader lost between the same executions and its end."""
        score, record = self._uncorrected[trial_id]
        executions, sign = record.scored_executions or 1, self._sign
        leader = max(self._completed, key=lambda one: sign * one.over(executions))
        then, now = leader.over(executions), leader.score
        overtakes = sign * now < sign * score <= sign * then
        is_unfair = sign * now < sign * then and not math.isclose(now, then, rel_tol=_SAME_SCORE)
        if not (overtakes or is_unfair):
            return
        del self._uncorrected[trial_id]
        message = (
            f"{record.message} That was {score:.4g}, and is corrected by {now - then:+.4g}, since "
            f"the same executions of trial {leader.trial_id} gave {then:.4g} and it returned "
            f"{now:.4g}."
        )
        send_score(self._oracle, trial_id, score + (now - then))
        corrected = dataclasses.replace(record, message=message, scored_executions=None)
        send_record(self._oracle, trial_id, corrected)

    def _warn_if_mixed(self, stopped: str) -> None:
        if self._difference and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"Trial {stopped} was stopped before your code could return a score, so it is "
                f"scored by its best epoch. But {self._difference}, so the scores of stopped "
                "trials are only roughly comparable with the others. Put the value that you "
                "return into each epoch's logs, under the objective's name.",
                stacklevel=2,
            )


def _score_of(curve: Curve) -> float:
    return math.nan if curve.score is None else curve.score

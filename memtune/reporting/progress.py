"""How scores changed: within each trial, and over the whole search."""

import collections
import math

from memtune.reporting.project import Project, ranked_behind
from memtune.storage import epochs
from memtune.storage.epochs import Epoch
from memtune.storage.records import SavedTrial

Curve = list[tuple[int, float]]
"""Scores, each with its epoch, which is counted from 1 over all of an execution's fits."""


def score_of(epoch: Epoch, objective: str) -> float | None:
    """Returns an epoch's score if it has a finite one. Format 1 has it only in the logs."""
    score = epoch.logs.get(objective) if epoch.score is None else epoch.score
    return score if isinstance(score, int | float) and math.isfinite(score) else None


def curves(project: Project) -> list[tuple[SavedTrial, Curve]]:
    """Returns a curve for each execution of each trial, if any of its epochs has a score."""
    found, objective = [], project.objective.name
    for trial in project.trials:
        scores: dict[int, list[float | None]] = collections.defaultdict(list)
        for epoch in epochs.read_trial(project.path / f"trial_{trial.trial_id}"):
            scores[epoch.execution].append(score_of(epoch, objective))
        for execution in scores.values():
            if curve := [(n, one) for n, one in enumerate(execution, start=1) if one is not None]:
                found.append((trial, curve))
    return found


def scores_over_time(project: Project) -> list[tuple[float, float]]:
    """Returns the seconds of searching after which each score was known, and that score.

    Format 1 has only each trial's own seconds, so its trials are taken to have run in turn.
    """
    points, total, behind = [], 0.0, ranked_behind(project.trials)
    for trial in project.trials:
        total += trial.record.seconds or 0
        is_ranked = trial.trial_id not in behind
        if trial.score is not None and trial.record.seconds is not None and is_ranked:
            points.append((trial.record.search_seconds or total, trial.score))
    return sorted(points)

"""The rule of `stop_early=True`, on curves alone."""

import math

import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st

from memtune.tuning.oracles.pruner import DefaultPruner

SCORES = st.floats(-5, 5) | st.just(math.nan)


def epochs_trained(curves, direction="maximize"):
    study = optuna.create_study(direction=direction, pruner=DefaultPruner())
    counts = []
    for curve in curves:
        trial = study.ask()
        for step, score in enumerate(curve):
            trial.report(score, step)
            if trial.should_prune():
                break
        study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        counts.append(step + 1)
    return counts


def best(curve):
    return max((score for score in curve if not math.isnan(score)), default=-math.inf)


@given(st.lists(st.lists(SCORES, min_size=1, max_size=8), min_size=1, max_size=6))
def test_no_leader_is_stopped_nor_any_trial_before_its_third_epoch(curves):
    counts = epochs_trained(curves)
    for place, (curve, count) in enumerate(zip(curves, counts, strict=True)):
        if count < len(curve):
            earlier = [one[: min(count, n)] for one, n in zip(curves[:place], counts, strict=False)]
            assert count >= 3
            assert best(curve[:count]) < max(map(best, earlier))
    mirrored = [[-4 * score for score in curve] for curve in curves]
    assert epochs_trained(mirrored, "minimize") == counts


@pytest.mark.parametrize(
    ("curve", "count"),
    [
        ([0.1, 0.3, 0.66, 0.78, 0.9, 0.95], 6),
        ([0.66, 0.66, 0.66, 0.78, 0.9, 0.95], 3),
        ([0.7, 0.75, 0.75, 0.75, 0.75, 0.75], 4),
    ],
    ids=["catching up", "flat", "overtaken"],
)
def test_a_trial_that_is_behind_goes_on_only_while_it_catches_up(curve, count):
    assert epochs_trained([[0.5, 0.6, 0.7, 0.8, 0.85, 0.9], curve]) == [6, count]


def test_if_the_best_trial_started_slowly_others_may_too():
    fast, slow = [0.6, 0.6, 0.6, 0.6, 0.6], [0.0, 0.1, 0.5, 0.7, 0.9]
    assert epochs_trained([fast, slow, [0.5, 0.5, 0.55, 0.8, 0.95]]) == [5, 5, 5]

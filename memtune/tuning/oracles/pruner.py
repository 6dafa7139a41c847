"""The pruner of `stop_early=True`."""

import math

import optuna
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

COSTS = "memtune_costs"
"""The user attribute with a trial's other objectives so far, of each of which less is better."""

# The first epochs say little about the final score.
_LEAST_EPOCHS = 3
# A trial is credited with this share of what it has gained in the latter half of its epochs.
_CREDIT = 0.5
_STATES = (TrialState.RUNNING, TrialState.PRUNED, TrialState.COMPLETE)


class DefaultPruner(optuna.pruners.BasePruner):
    """Stops a trial that is behind where the best trial was at that epoch, and is not catching up.

    It compares with that one trial, and not with whichever was ahead at each epoch. So if the best
    trial so far started slowly, others may do so too. The leader is never behind it.
    """

    def __init__(self) -> None:
        self._final_bests: dict[int, float] = {}

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        step, scores = trial.last_step, trial.intermediate_values
        if step is None or step + 1 < _LEAST_EPOCHS or len(scores) < 2:
            return False
        sign = 1 if study.direction is StudyDirection.MAXIMIZE else -1
        others = study.get_trials(deepcopy=False, states=_STATES)
        rivals = [one for one in others if one.number != trial.number]
        if COSTS in trial.user_attrs:
            rivals = [one for one in rivals if _is_as_cheap(one, trial)]
        if not rivals:
            return False
        rival = max(rivals, key=lambda one: self._best_of_all_epochs(one, sign))
        best = _best(trial, sign)
        earlier = _best(trial, sign, max(step // 2, min(scores)))
        credit = _CREDIT * (best - earlier) if math.isfinite(earlier) else 0.0
        return best + credit < _best(rival, sign, step)

    def _best_of_all_epochs(self, trial: FrozenTrial, sign: int) -> float:
        if (best := self._final_bests.get(trial.number)) is None:
            best = _best(trial, sign)
            if trial.state is not TrialState.RUNNING:
                self._final_bests[trial.number] = best
        return best


def _is_as_cheap(other: FrozenTrial, trial: FrozenTrial) -> bool:
    """A trial that takes less memory than all better ones belongs to the Pareto front."""
    pairs = zip(other.user_attrs.get(COSTS, ()), trial.user_attrs[COSTS], strict=False)
    return all(theirs <= ours for theirs, ours in pairs)


def _best(trial: FrozenTrial, sign: int, until: float = math.inf) -> float:
    """Returns a trial's best score up to a step, with the sign that makes more better."""
    scores = trial.intermediate_values.items()
    signed = (sign * score for step, score in scores if step <= until and math.isfinite(score))
    return max(signed, default=-math.inf)

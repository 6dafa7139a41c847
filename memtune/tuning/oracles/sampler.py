"""The sampler that `OptunaSearch` uses with `stop_early=True`, unless it is given another.

A poor trial costs a few epochs, but each new leader trains in full. A search is therefore shortest
if it reaches a good score in few improvements, which takes a model of how the score changes.
"""

import math
from typing import Any

import numpy as np
import optuna
from numpy.typing import NDArray
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

Array = NDArray[np.float64]
Space = dict[str, BaseDistribution]

# The first trials are drawn from wider ranges and then clipped, since the ends of a range tell most
# about a hyperparameter's effect.
_FIRST_TRIALS, _FIRST_WIDTH = 10, 1.5
# Beyond this many trials, the model sees only the best and the latest.
_MODELLED_TRIALS = 100
_CANDIDATES, _PARENTS, _STEP = 300, 4, 0.2
_LENGTH_SCALE, _NOISE = 0.6, 0.02


class NearBestSampler(optuna.samplers.TPESampler):
    """Varies the best trials, and lets a Gaussian process choose among the results.

    It leaves to TPE what that model does not cover: conditional hyperparameters, several
    objectives, and a second draw for a trial whose first was too large or had been tried.
    """

    def __init__(self, seed: int) -> None:
        super().__init__(seed=seed, n_startup_trials=_FIRST_TRIALS)
        self._generator = np.random.default_rng(seed)
        self._last_trial: int | None = None
        self._is_first_draw = False

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: Space
    ) -> dict[str, Any]:
        self._is_first_draw, self._last_trial = trial.number != self._last_trial, trial.number
        has_model = search_space and len(study.directions) == 1 and not _is_starting(study)
        if has_model and self._is_first_draw:
            return self._propose(study, search_space)
        return super().sample_relative(study, trial, search_space)

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        is_range = not isinstance(param_distribution, CategoricalDistribution)
        if is_range and self._is_first_draw and _is_starting(study):
            place = 0.5 + _FIRST_WIDTH * self._generator.uniform(-0.5, 0.5)
            return _param_at(param_distribution, place)
        return super().sample_independent(study, trial, param_name, param_distribution)

    def _propose(self, study: optuna.Study, space: Space) -> dict[str, Any]:
        """Returns the candidate with the most expected improvement."""
        # A trial that failed counts as the worst, or its region would stay unknown and inviting.
        ended = study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.FAIL))
        ended = [one for one in ended if space.items() <= one.distributions.items()]
        sign = -1 if study.direction is StudyDirection.MAXIMIZE else 1
        ranks = stats.rankdata([sign * one.values[0] if one.values else math.inf for one in ended])
        # Ranks are free of the score's scale, and the logarithm spreads out the best of them.
        merits = -np.log((ranks - 0.5) / len(ended))
        merits = (merits - merits.mean()) / (merits.std() or 1)
        half = _MODELLED_TRIALS // 2
        best, rest = np.split(np.argsort(ranks, kind="stable"), [half])
        kept = np.concatenate([best, np.sort(rest)[-half:]])
        tried = _places(space, [ended[index].params for index in kept])
        candidates = self._vary(space, tried[:_PARENTS])

        kernel = kernels.Matern(_LENGTH_SCALE * math.sqrt(len(space)), nu=2.5)
        process = GaussianProcessRegressor(kernel, alpha=_NOISE, optimizer=None)
        process.fit(_features(space, tried), merits[kept])
        points = _features(space, _places(space, candidates))
        mean, spread = process.predict(points, return_std=True)
        lead = (mean - merits.max()) / spread
        improvement = spread * (lead * stats.norm.cdf(lead) + stats.norm.pdf(lead))
        return candidates[int(improvement.argmax())]

    def _vary(self, space: Space, parents: Array) -> list[dict[str, Any]]:
        places = self._generator.normal(self._generator.choice(parents, _CANDIDATES), _STEP)
        for column, distribution in zip(places.T, space.values(), strict=True):
            if isinstance(distribution, CategoricalDistribution):  # A choice has no neighbours.
                column[:] = self._generator.random(_CANDIDATES)
        return [
            dict(zip(space, map(_param_at, space.values(), row), strict=True))
            for row in places.tolist()
        ]


def _is_starting(study: optuna.Study) -> bool:
    return len(study.get_trials(deepcopy=False, states=(TrialState.COMPLETE,))) < _FIRST_TRIALS


def _features(space: Space, places: Array) -> Array:
    """Gives each choice a column of its own, so that any two are as far apart as a range's ends."""
    columns = []
    for column, distribution in zip(places.T, space.values(), strict=True):
        if isinstance(distribution, CategoricalDistribution):
            count = len(distribution.choices)
            columns.append(np.eye(count)[(column * count).astype(int)] / math.sqrt(2))
        else:
            columns.append(column)
    return np.column_stack(columns)


def _places(space: Space, trials: list[dict[str, Any]]) -> Array:
    return np.array([[_place_of(space[name], one[name]) for name in space] for one in trials])


def _place_of(distribution: BaseDistribution, param: Any) -> float:
    """Returns where a parameter lies in its distribution, from 0 to 1."""
    if isinstance(distribution, CategoricalDistribution):
        return (distribution.to_internal_repr(param) + 0.5) / len(distribution.choices)
    assert isinstance(distribution, IntDistribution | FloatDistribution)
    scale = math.log if distribution.log else float
    low, high = scale(distribution.low), scale(distribution.high)
    return (scale(param) - low) / (high - low)


def _param_at(distribution: BaseDistribution, place: float) -> Any:
    """Returns the parameter that is nearest to a place."""
    if isinstance(distribution, CategoricalDistribution):
        return distribution.choices[int(place * len(distribution.choices))]
    assert isinstance(distribution, IntDistribution | FloatDistribution)
    low, high, step = distribution.low, distribution.high, distribution.step
    value = low * (high / low) ** place if distribution.log else low + (high - low) * place
    if step:
        value = low + round((value - low) / step) * step
    value = min(max(value, low), high)
    return int(value) if isinstance(distribution, IntDistribution) else float(value)

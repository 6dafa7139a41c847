"""A model of which values fit the budget, learned from the trials so far.

The best model is often the largest, so a sampler tends to propose values that are over the budget,
and a pruned trial has no score from which it could learn better. Each proposal is therefore checked
against this model first. A proposal that it rejects never becomes a trial.
"""

import collections
import itertools
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import keras_tuner
import numpy as np
from numpy.typing import NDArray

from memtune.budget.limits import Budget
from memtune.core.result import Reason, TrialResult
from memtune.tuning.oracles.base import Oracle

Values = dict[str, Any]
Array = NDArray[np.float64]

# A proposal is rejected from this chance of being over budget, so that the boundary itself is still
# tried. The threshold is halved for each of the latest trials that was over budget.
_THRESHOLD, _LATEST_TRIALS = 0.5, 4
_MOST_DRAWS = 8
_STEP_LENGTHS = np.geomspace(0.01, 1.5, 24)
_RANDOM_DRAWS = 64
_MOST_TRIALS = 300
# Standard deviations of the logarithm of a need: as measured, as predicted, and if only bounded.
_MEASURED, _PREDICTED, _BOUNDED = 0.04, 0.15, 0.3


def load_of(record: TrialResult, budget: Budget | None) -> float | None:
    """Returns a trial's need as a share of the budget that it comes nearest to, if it has one."""
    was = Budget(gpu_limits=(record.gpu_budget_bytes or 0,), ram_bytes=record.ram_budget_bytes)
    budget = (budget and budget.for_device(record.device)) or was
    gpu, ram = record.peak_gpu_bytes or 0, record.peak_ram_bytes or 0
    if record.is_pruned:
        gpu = max(gpu, record.predicted_gpu_bytes or 0)
        ram = max(ram, record.predicted_ram_bytes or 0)
    load = budget.share_used(gpus=[gpu], ram=ram)
    if record.rescue and record.leanest_bytes and not record.is_pruned:
        # A plan fills the budget whatever the model, so what matters is how small it could be.
        load = min(load, budget.share_used(model=record.leanest_bytes) or load)
    if record.reason is Reason.OUT_OF_MEMORY and not record.crowded_out:
        return max(load, 1.0)  # Of the GPU or the machine, whatever the budget.
    return load or None


class _Load(NamedTuple):
    """The share of a budget that some values took, and the uncertainty of its logarithm."""

    values: Mapping[str, Any]
    share: float
    noise: float


class _LoadModel:
    """A Gaussian process for the logarithm of the share that is taken of one budget.

    Needs multiply: twice the width or the batch is about twice the memory. So the model is linear
    in the logarithms of the hyperparameters, with a smooth term for what is left.
    """

    def __init__(self, space: Sequence[Any], trials: Sequence[_Load]) -> None:
        from scipy import stats  # These take a second to import.
        from sklearn.gaussian_process import GaussianProcessRegressor, kernels

        self._space = space
        self._latest_misses = sum(one.share >= 1 for one in trials[-_LATEST_TRIALS:])
        self.threshold: float = _THRESHOLD / 2**self._latest_misses
        points = self._points(one.values for one in trials)
        loads = np.log([one.share for one in trials])
        noise = np.array([one.noise for one in trials])
        kernel = 2.0 * kernels.DotProduct(1.0) + 0.1 * kernels.RBF(0.7)
        self._process = GaussianProcessRegressor(kernel, alpha=noise**2, optimizer=None)
        # A trial that was stopped needed more than it had: as much more as the others suggest.
        is_bound, guesses = noise == _BOUNDED, loads + _BOUNDED * (noise == _BOUNDED)
        for _ in range(5 if is_bound.any() else 0):
            means = self._process.fit(points, guesses).predict(points[is_bound])
            gaps = (loads[is_bound] - means) / _BOUNDED
            beyond = np.exp(stats.norm.logpdf(gaps) - stats.norm.logsf(gaps))
            guesses[is_bound] = means + _BOUNDED * beyond
        self._process.fit(points, guesses)
        self._chance_above = stats.norm.sf
        self._tried, self._missed = points, loads >= 0

    def chances(self, proposals: Sequence[Values]) -> Array:
        """Returns each proposal's chance of being over budget."""
        points = self._points(proposals)
        means, deviations = self._process.predict(points, return_std=True)
        chances: Array = self._chance_above(-means / np.hypot(deviations, _MEASURED))
        if self._latest_misses > _LATEST_TRIALS // 2:
            # Memory may jump here, which no smooth model follows. Keeping nearer to a trial that
            # fitted than to any that did not finds the jump by bisection.
            distances = np.linalg.norm(points[:, None] - self._tried, axis=2)
            chances = np.maximum(chances, _THRESHOLD * self._missed[distances.argmin(axis=1)])
        return chances

    def way_down(self, values: Values) -> list[Values]:
        """Returns points ever further from some values, where the share falls fastest."""
        start = np.array([place_of(hp, values) for hp in self._space])
        nudges = 0.25 * np.eye(len(start))
        around = [values_at(self._space, start + nudge) for nudge in (*nudges, *-nudges)]
        up, down = self._process.predict(self._points(around)).reshape(2, -1)
        slope = (up - down) / (np.linalg.norm(up - down) or 1)
        return [values_at(self._space, start - far * slope) for far in _STEP_LENGTHS]

    def _points(self, proposals: Iterable[Mapping[str, Any]]) -> Array:
        rows = [[x for hp in self._space for x in _features(hp, one)] for one in proposals]
        return np.array([[0.0, *row] for row in rows])


class MemoryModel:
    """A model for each budget that a trial has been over: that of memory, or of a cost."""

    def __init__(self, models: Sequence[_LoadModel]) -> None:
        self._models = models
        self.threshold = min(one.threshold for one in models)

    @classmethod
    def learn(cls, oracle: Oracle) -> Self | None:
        """Returns what a memtune oracle's trials tell; `None` until one has been over budget."""
        trials = []
        budget, deployment = oracle.memory_budget, oracle.deployment
        for trial_id in oracle.end_order[-_MOST_TRIALS:]:
            record = oracle.result_of(trial_id)
            is_comparable = budget is None or budget.for_device(record.device)
            if is_comparable and (record.status.has_score or record.is_pruned):
                trials.append((oracle.trials[trial_id].hyperparameters.values, record))
        ends = [one.need_bytes for _, one in trials if one.is_pruned and one.need_bytes]
        least = min(ends, default=None)
        loads: dict[str, list[_Load]] = collections.defaultdict(list)
        for values, record in trials:
            if share := load_of(record, budget) or _load_without_budget(record, least):
                loads["memory"].append(_Load(values, share, _noise(record, share)))
            for name, share in deployment.shares_used(record).items():
                if share:
                    loads[name].append(_Load(values, share, _MEASURED))
        binding = [own for own in loads.values() if any(one.share >= 1 for one in own)]
        space = oracle.hyperparameters.space
        return cls([_LoadModel(space, own) for own in binding]) if binding else None

    def may_fit(self, proposals: Sequence[Values]) -> NDArray[np.bool_]:
        """Tells which proposals are likely enough to fit to be worth a trial."""
        return self.chances(proposals) < self.threshold

    def chances(self, proposals: Sequence[Values]) -> Array:
        """Returns each proposal's chance of being over the budget that it is likeliest to pass."""
        return np.asarray(np.max([one.chances(proposals) for one in self._models], axis=0), float)

    def nearest_that_fit(self, values: Values) -> list[Values]:
        """Returns the nearest points that may fit, on the way down from the tightest budget."""
        way = max(self._models, key=lambda one: one.chances([values])[0]).way_down(values)
        return list(itertools.compress(way, self.may_fit(way)))[:3]


def choose(
    model: MemoryModel | None, draws: Iterable[Values], oracle: Oracle, anywhere: bool = True
) -> Values | None:
    """Returns untried values that are worth a trial; `None` if the space has no untried ones.

    They are the first of a few draws that may fit, or else one of those made just small enough, or
    else the likeliest to fit of some random ones.

    Args:
        anywhere: If not, they are one of the draws, or `None` if all of those have been tried.
    """
    dropped = []
    for values in itertools.islice(draws, _MOST_DRAWS):
        if oracle.is_untried(values) and (model is None or model.may_fit([values])[0]):
            return values
        dropped.append(values)
    if not anywhere:
        return next(filter(oracle.is_untried, dropped), None)
    if model is None:
        return oracle.draw_untried_values()
    smaller = (one for values in dropped for one in model.nearest_that_fit(values))
    if nearest := next(filter(oracle.is_untried, smaller), None):
        return nearest
    others: list[Values] = list(
        itertools.islice(iter(oracle.draw_untried_values, None), _RANDOM_DRAWS)
    )
    return others[np.maximum(model.chances(others), model.threshold).argmin()] if others else None


def _load_without_budget(record: TrialResult, least_end: int | None) -> float | None:
    """Takes the least need at which the GPU or the machine ran out as the budget."""
    need = record.need_bytes if record.is_pruned else record.model_peak_bytes
    return need / least_end if need and least_end else None


def _noise(record: TrialResult, load: float) -> float:
    if not record.is_pruned:
        return _MEASURED
    is_predicted = (record.model_predicted_bytes or 0) > (record.model_peak_bytes or 0)
    return _PREDICTED if is_predicted and load > 1 else _BOUNDED


def _value_of(hp: Any, values: Mapping[str, Any]) -> Any:
    """The same name may be declared again, as something else, under another condition."""
    return values.get(hp.name) if all(one.is_active(values) for one in hp.conditions) else None


def _features(hp: Any, values: Mapping[str, Any]) -> list[float]:
    """Returns numbers from -0.5 to 0.5. An inactive hyperparameter counts as its least value."""
    value = _value_of(hp, values)
    presence = [0.5 * (value is not None)] if hp.conditions else []
    options = [hp.min_value, hp.max_value] if hasattr(hp, "min_value") else list(hp.values)
    if not all(isinstance(option, numbers.Real) and math.isfinite(option) for option in options):
        return [*presence, *(0.7 * (value == option) for option in options)]
    low, high = min(options), max(options)
    if not isinstance(value, numbers.Real) or low == high:
        return [*presence, -0.5]
    shift = 0 if low > 0 else (high - low) / 4 - low
    share = math.log(max(float(value) + shift, low + shift) / (low + shift))
    return [*presence, share / math.log((high + shift) / (low + shift)) - 0.5]


def place_of(hp: Any, values: Mapping[str, Any]) -> float:
    """Returns where a hyperparameter's value lies in its range, from 0 to 1."""
    value = _value_of(hp, values)
    try:
        return float(hp.value_to_prob(hp.default if value is None else value))
    except (TypeError, ValueError):  # The range has changed since.
        return float(hp.value_to_prob(hp.default))


def values_at(space: Sequence[Any], places: Iterable[float]) -> Values:
    """Returns the active hyperparameters' values at some places: the reverse of `place_of`."""
    active = keras_tuner.HyperParameters()
    for hp, place in zip(space, places, strict=True):
        if active.is_active(hp):
            active.values[hp.name] = hp.prob_to_value(min(max(float(place), 0.0), 1 - 1e-9))
    values: Values = active.values
    return values

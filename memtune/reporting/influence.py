"""Finds how much each hyperparameter affects a trial's memory."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Without this penalty, two correlated hyperparameters could get huge effects that cancel out.
_RIDGE = 0.01
_FEWEST_TRIALS = 4


class Effect(NamedTuple):
    """With the other values fixed, going from `low` to `high` multiplies memory by `factor`."""

    name: str
    factor: float
    low: Any
    high: Any


def find(values: Sequence[Mapping[str, Any]], sizes: Sequence[float]) -> list[Effect]:
    """Fits the logarithm of the sizes by a sum of one effect for each hyperparameter.

    Returns:
        The effects, strongest first. There are none if too few trials have run to separate them.
    """
    names = dict.fromkeys(name for trial in values for name in trial)
    columns = {name: [trial.get(name) for trial in values] for name in names}
    # Hyperband adds values such as "tuner/epochs", which the user did not choose.
    varied = {n: c for n, c in columns.items() if len(set(c)) > 1 and not n.startswith("tuner/")}
    if not varied or len(sizes) < max(_FEWEST_TRIALS, len(varied) + 2):
        return []
    terms = {name: _terms(column) for name, column in varied.items()}
    design, logs = np.hstack(list(terms.values())), np.log(sizes)
    gram = design.T @ design + _RIDGE * np.eye(design.shape[1])
    weights = np.linalg.solve(gram, design.T @ (logs - logs.mean()))
    ends = np.cumsum([block.shape[1] for block in terms.values()])
    effects = []
    for (name, block), own in zip(terms.items(), np.split(weights, ends[:-1]), strict=True):
        effect, column = block @ own, varied[name]
        factor = float(np.exp(np.ptp(effect)))
        effects.append(Effect(name, factor, column[effect.argmin()], column[effect.argmax()]))
    return sorted(effects, key=lambda one: -one.factor)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def _terms(column: Sequence[Any]) -> NDArray[Any]:
    """Returns one term for all numeric values, and one for each other value, "inactive" too."""
    is_number = np.array([_is_number(value) for value in column])
    others = dict.fromkeys(v for v, is_one in zip(column, is_number, strict=True) if not is_one)
    terms = [np.array([value == other for value in column], float) for other in others]
    if is_number.any():
        known = np.array([v for v, is_one in zip(column, is_number, strict=True) if is_one], float)
        known = np.log(known) if known.min() > 0 else known
        terms.append(np.zeros(len(column)))
        terms[-1][is_number] = (known - known.mean()) / (np.ptp(known) or 1)
    block = np.array(terms).T
    centred: NDArray[Any] = block - block.mean(axis=0)
    return centred

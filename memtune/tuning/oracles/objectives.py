"""Objectives: their directions, and the peaks of memory and deployment costs among them."""

import re
from collections.abc import Mapping
from typing import Any

import keras
import keras_tuner
from keras_tuner.engine.metrics_tracking import infer_metric_direction

from memtune.budget.deployment import COSTS
from memtune.core.result import TrialResult
from memtune.core.timeline import Reading
from memtune.core.units import to_mib
from memtune.errors import ArgumentError

_PEAKS = {
    "peak_gpu_mb": "peak_gpu_mb",
    "peak_ram_mb": "peak_ram_mb",
    "max_gpu_mb": "peak_gpu_mb",
    "max_ram_mb": "peak_ram_mb",
}
_COSTS = {spelling: name for name in COSTS for spelling in (name, f"max_{name}")}
COLUMNS = _PEAKS | _COSTS
"""The column that each name for a figure of memtune's own means."""

_SHORT_LOSS_NAMES = ("bce", "mae", "mape", "mse", "msle", "BCE", "MAE", "MAPE", "MSE", "MSLE")
_WORD_START = re.compile("(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])")
_METRIC_CLASSES = {
    spelling: kind
    for name, kind in vars(keras.metrics).items()
    if isinstance(kind, type)
    for spelling in (name, _WORD_START.sub("_", name).lower())
}


class _Cost(keras_tuner.Objective):
    """A deployment cost. A plain `Objective` of the same name may be the user's own metric."""


class MemoryObjective(keras_tuner.Objective):
    """Peaks or costs alone. No epoch reports them, so the last epoch counts as the best."""

    def __init__(self, peaks: list[str]) -> None:
        super().__init__(peaks[0] if len(peaks) == 1 else "multi_objective", "min")
        self.peaks = peaks

    def has_value(self, logs: Mapping[str, float]) -> bool:
        return False

    def get_value(self, logs: Mapping[str, float]) -> float:
        return 0.0

    def better_than(self, a: float, b: float) -> bool:
        return a <= b

    def score(self, record: TrialResult) -> float:
        """Returns a finished trial's score, or NaN if a figure is unknown."""
        figures = (figure_of(peak, record) for peak in self.peaks)
        return sum(float("nan") if figure is None else figure for figure in figures)


def figure_of(column: str, record: TrialResult) -> float | None:
    """Returns a figure as an objective means it: without a GPU, the GPU's peak is the host's."""
    if column in COSTS:
        cost: float | None = getattr(record, column)
        return cost
    return to_mib(record.model_peak_bytes if column == "peak_gpu_mb" else record.peak_ram_bytes)


def figure_so_far(column: str, record: TrialResult, reading: Reading) -> float:
    """Returns a figure of a trial that is running, or 0 if it is unknown. A peak is in bytes."""
    if column in COSTS:
        return figure_of(column, record) or 0
    on_gpu = reading.peak_gpu_bytes if column == "peak_gpu_mb" else None
    return on_gpu or reading.peak_ram_bytes or 0


def peaks_in(objective: keras_tuner.Objective) -> list[str]:
    """Returns the peaks and the costs that an objective names."""
    if isinstance(objective, MemoryObjective):
        return objective.peaks
    return list(dict.fromkeys(COLUMNS[one.name] for one in parts_of(objective) if _is_ours(one)))


def _is_ours(objective: keras_tuner.Objective) -> bool:
    return objective.name in _PEAKS or isinstance(objective, _Cost)


def possible_costs(objective: keras_tuner.Objective) -> list[str]:
    """Returns the parts of an objective that are costs, unless trials report them as metrics."""
    parts = [] if isinstance(objective, MemoryObjective) else parts_of(objective)
    return [one.name for one in parts if one.name in _COSTS and one.direction == "min"]


def with_costs(objective: keras_tuner.Objective, names: list[str]) -> keras_tuner.Objective:
    """Returns an objective in which some of the `possible_costs` are costs."""
    parts = parts_of(objective)
    return _sum_of([_Cost(one.name, "min") if one.name in names else one for one in parts])


def parts_of(objective: keras_tuner.Objective) -> list[keras_tuner.Objective]:
    """Returns the objectives that one is the sum of, or else that one."""
    return list(getattr(objective, "objectives", [objective]))


def direction_of(metric: str) -> str | None:
    """Infers "min" or "max" as keras-tuner does, but without starting the backend.

    Given a metric's name, keras-tuner creates the metric and its variables. Given its class, it
    comes to the same answer without them.
    """
    name = metric.removeprefix("val_").removeprefix("weighted_")
    if name in _SHORT_LOSS_NAMES:
        return "min"
    known = keras.saving.get_custom_objects().get(name) or _METRIC_CLASSES.get(name)
    direction: str | None = infer_metric_direction(known or metric)
    return direction


def with_directions(objective: Any) -> Any:
    """Turns names into `Objective`s. keras-tuner knows no peaks, and would start the backend."""
    if isinstance(objective, list | tuple):
        return [with_directions(one) for one in objective]
    if not isinstance(objective, str):
        return objective
    direction = "min" if objective in _PEAKS else direction_of(objective)
    if direction is None and objective in _COSTS:
        return _Cost(objective, "min")
    return keras_tuner.Objective(objective, direction) if direction else objective


def ranking(objective: keras_tuner.Objective) -> keras_tuner.Objective:
    """Returns what epochs and trials are ranked by: the objectives that trials report, if any.

    keras-tuner would add them all up, and megabytes would outweigh an accuracy.

    Raises:
        ArgumentError: If a peak is to be maximised.
    """
    parts = parts_of(objective)
    memory = [part for part in parts if _is_ours(part)]
    others = [part for part in parts if not _is_ours(part)]
    for part in memory:
        if part.direction != "min":
            raise ArgumentError(
                f'objective "{part.name}" is a peak of memory, so its direction can only be "min"; '
                f"got {part.direction!r}."
            )
    if not memory:
        return objective
    if not others:
        return MemoryObjective(peaks_in(objective))
    return _sum_of(others)


def _sum_of(parts: list[keras_tuner.Objective]) -> keras_tuner.Objective:
    # keras-tuner's class for several objectives is private, but an oracle makes one of a list.
    return parts[0] if len(parts) == 1 else keras_tuner.Oracle(parts, seed=1).objective

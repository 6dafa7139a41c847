"""Peaks as objectives."""

from collections.abc import Mapping
from typing import Any

import keras_tuner

from memtune.compat import tuner_hooks
from memtune.core.result import TrialResult
from memtune.core.units import to_mib
from memtune.errors import ArgumentError

_PEAKS = {
    "peak_gpu_mb": "peak_gpu_mb",
    "peak_ram_mb": "peak_ram_mb",
    "max_gpu_mb": "peak_gpu_mb",
    "max_ram_mb": "peak_ram_mb",
}


class MemoryObjective(keras_tuner.Objective):
    """Memory alone. It is known only once a trial is over, so the last epoch counts as the best."""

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
        """Returns a finished trial's score in MiB, or NaN if a peak is unknown."""
        figures = (peak_mb(peak, record) for peak in self.peaks)
        return sum(float("nan") if figure is None else figure for figure in figures)


def peak_mb(peak: str, record: TrialResult) -> float | None:
    """Returns a peak as an objective means it: without a GPU, the GPU's is the host's."""
    return to_mib(record.model_peak_bytes if peak == "peak_gpu_mb" else record.peak_ram_bytes)


def peaks_in(objective: keras_tuner.Objective) -> list[str]:
    """Returns the peaks that an objective names."""
    if isinstance(objective, MemoryObjective):
        return objective.peaks
    return list(dict.fromkeys(_PEAKS[one.name] for one in _parts(objective) if one.name in _PEAKS))


def _parts(objective: keras_tuner.Objective) -> list[keras_tuner.Objective]:
    is_several = isinstance(objective, tuner_hooks.MultiObjective)
    return list(objective.objectives) if is_several else [objective]


def with_directions(objective: Any) -> Any:
    """Turns names into `Objective`s. keras-tuner knows no peaks, and would start the backend."""
    if isinstance(objective, list | tuple):
        return [with_directions(one) for one in objective]
    if not isinstance(objective, str):
        return objective
    direction = "min" if objective in _PEAKS else tuner_hooks.direction_of(objective)
    return keras_tuner.Objective(objective, direction) if direction else objective


def ranking(objective: keras_tuner.Objective) -> keras_tuner.Objective:
    """Returns what epochs and trials are ranked by: the objectives that are not memory, if any.

    keras-tuner would add them all up, and megabytes would swamp an accuracy.

    Raises:
        ArgumentError: If a peak is to be maximised.
    """
    parts = _parts(objective)
    memory = [part for part in parts if part.name in _PEAKS]
    others = [part for part in parts if part.name not in _PEAKS]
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
    return others[0] if len(others) == 1 else tuner_hooks.MultiObjective(others)

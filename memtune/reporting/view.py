"""Prepares a search's figures for the charts, which show one device and use MiB."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from memtune.core.result import CPU, Reason, Status, TrialResult
from memtune.core.units import MIB, to_mib
from memtune.reporting.project import Objective
from memtune.reporting.table import undominated
from memtune.storage.records import SavedTrial


@dataclass(frozen=True)
class View:
    """The trials whose memory can be compared.

    Attributes:
        device: The device that they ran on, or `None` if no trial has memory figures.
        left_out: How many trials ran on another device, or without memtune.
    """

    trials: Sequence[SavedTrial]
    objective: Objective
    device: str | None
    left_out: int

    @classmethod
    def of(
        cls, trials: Sequence[SavedTrial], objective: Objective, device: str | None = None
    ) -> Self:
        """Keeps the trials of one device. The default is the device with the most trials."""
        devices = [trial.record.device for trial in trials if trial.record.device]
        device = device or statistics.mode(devices or [None])
        kept = [trial for trial in trials if device and trial.record.device == device]
        return cls(kept, objective, device, len(trials) - len(kept))

    @property
    def memory_name(self) -> str:
        """The name of the memory that holds the models."""
        return "host memory" if self.device in (None, CPU) else "GPU memory"

    @property
    def budget_mb(self) -> float | None:
        """The last trial's budget for the memory that holds the models."""
        record = self.trials[-1].record if self.trials else TrialResult()
        return to_mib(record.gpu_budget_bytes if record.on_gpu else record.ram_budget_bytes)

    def having(self, status: Status) -> list[SavedTrial]:
        """Returns the trials that have this status and a known `size_mb`."""
        return [trial for trial in self.trials if trial.status is status and size_mb(trial)]

    @property
    def scored(self) -> list[SavedTrial]:
        """The trials that have both a score and a peak."""
        return [trial for trial in self.trials if trial.score is not None and size_mb(trial)]

    def front(self) -> list[str]:
        """Returns the trials that no other beats in both score and memory, smallest first."""
        sign = -1 if self.objective.direction == "max" else 1
        costs = {one.trial_id: (size_mb(one), sign * (one.score or 0)) for one in self.scored}
        return sorted(undominated(costs), key=costs.__getitem__)


def size_mb(trial: SavedTrial) -> float:
    """Returns a trial's peak, or its lower bound if it never trained, or 0 if neither is known."""
    record = trial.record
    size = record.least_bytes if record.reason is Reason.PREDICTED else record.model_peak_bytes
    return (size or 0) / MIB


def likely_mb(trial: SavedTrial) -> float:
    """Returns `size_mb`, or the predicted peak if that is higher and the trial stopped early."""
    record = trial.record
    predicted = (record.model_predicted_bytes or 0) / MIB if record.peak_is_lower_bound else 0
    return max(size_mb(trial), predicted)

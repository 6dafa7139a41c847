"""Correcting a search's estimates by the peaks that its finished trials really had."""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from memtune.core.result import TrialResult

# The uncorrected estimate counts for as much as this many finished trials of the same size.
_PRIOR_TRIALS = 0.25


class Calibration:
    """The errors of the estimates so far. It changes predictions, and never what is certain.

    Errors depend on size: a small trial's is mostly overhead, and a large one's is proportional.
    So an estimate is scaled by the ratios of earlier trials, weighted by how near they were to it.
    """

    def __init__(self, records: Iterable[TrialResult] = ()) -> None:
        self._records = list(records)

    def learn(self, record: TrialResult) -> None:
        """Takes in a trial that has ended."""
        self._records.append(record)

    def predict(self, record: TrialResult) -> TrialResult:
        """Fills in a record's predicted peaks from its estimated ones."""
        peers = [one for one in self._records if one.device == record.device]
        peers = [one for one in peers if not one.peak_is_lower_bound]
        gpu = [(one.estimated_gpu_bytes, one.peak_gpu_bytes) for one in peers]
        ram = [(one.estimated_ram_bytes, one.peak_ram_bytes) for one in peers]
        return dataclasses.replace(
            record,
            predicted_gpu_bytes=_correct(record.estimated_gpu_bytes, gpu),
            predicted_ram_bytes=_correct(record.estimated_ram_bytes, ram),
        )


def _correct(estimate: int | None, pairs: list[tuple[int | None, int | None]]) -> int | None:
    known = [(estimated, measured) for estimated, measured in pairs if estimated and measured]
    if not estimate or not known:
        return estimate
    estimated, measured = np.log(known).T
    weights = np.exp(-2 * np.abs(estimated - math.log(estimate)))
    error = weights @ (measured - estimated) / (weights.sum() + _PRIOR_TRIALS)
    return round(estimate * math.exp(error))

"""Presents the predicted peaks of some random candidates, as a DataFrame and as printed text."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from memtune.budget.limits import Budget
from memtune.core.result import Reason, TrialResult
from memtune.core.text import as_plain_lines, as_text
from memtune.core.units import MIB, format_size, to_mib
from memtune.reporting import columns, wording
from memtune.reporting.columns import Column

_ANSWERS = {True: "yes", False: "no", None: "?"}


class Candidate(NamedTuple):
    """Hyperparameter values, their prediction, and whether it fits (`None` if that is unknown)."""

    values: Mapping[str, Any]
    record: TrialResult
    fits: bool | None

    @property
    def peak_bytes(self) -> int | None:
        """The predicted peak on the model's device, which is the GPU or else RAM."""
        return self.record.model_predicted_bytes

    @property
    def message(self) -> str | None:
        """Why there is no prediction, or why the model is too large for this whole machine."""
        return self.record.message or self.record.no_prediction


def _by_size(candidates: Sequence[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda one: one.peak_bytes or math.inf)


def as_table(candidates: Sequence[Candidate]) -> pd.DataFrame:
    """Returns one row for each candidate, the smallest first."""
    rows = [
        {
            "fits": one.fits,
            "predicted_gpu_mb": to_mib(one.record.predicted_gpu_bytes),
            "predicted_ram_mb": to_mib(one.record.predicted_ram_bytes),
            "lower_bound_mb": to_mib(one.record.least_bytes),
            "parameters": one.record.parameters,
            "message": as_plain_lines(one.message),
            **{f"hp_{name}": value for name, value in one.values.items()},
        }
        for one in _by_size(candidates)
    ]
    figures = ("predicted_gpu_mb", "predicted_ram_mb", "lower_bound_mb", "parameters")
    return pd.DataFrame(rows).astype({"fits": "boolean", **dict.fromkeys(figures, float)})


def show(candidates: Sequence[Candidate], budget: Budget) -> None:
    """Prints each candidate's predicted peak, and the share that fits."""
    ordered = _by_size(candidates)
    peaks = [f"{one.peak_bytes / MIB:.0f}" if one.peak_bytes else "" for one in ordered]
    own = [
        Column("row", list(map(str, range(len(ordered))))),
        Column("est. GPU" if budget.gpus else "est. RAM", peaks),
        Column("fits", [_ANSWERS[one.fits] for one in ordered], is_numeric=False),
    ]
    columns.show(
        f"Estimated peak memory in MiB, on {as_text(budget.device)}",
        [*own, *columns.of_hyperparameters([one.values for one in ordered], own)],
        ["yellow" if one.fits is False else None for one in ordered],
        _totals(candidates, budget),
    )


def _totals(candidates: Sequence[Candidate], budget: Budget) -> list[str]:
    lines = []
    if known := [one.fits for one in candidates if one.fits is not None]:
        where = budget.describe_model_limit()
        if any(one.record.reason is Reason.DEPLOYMENT for one in candidates):
            where += " and the deployment budgets"
        share = sum(known) / len(known)
        lines.append(f"{sum(known)} of {len(known)} ({share:.0%}) are predicted to fit in {where}.")
    if peaks := sorted(one.peak_bytes for one in candidates if one.peak_bytes):
        half, most = (format_size(peaks[math.ceil(part * len(peaks)) - 1]) for part in (0.5, 0.9))
        lines.append(
            f"Half need at most {half}, nine in ten {most}, and all {format_size(peaks[-1])}."
        )
    unknown = [one.record for one in candidates if one.fits is None]
    if failed := [one.message for one in unknown if one.message]:
        cause = as_text(failed[0].strip().splitlines()[-1])
        lines.append(f"{len(failed)} failed before training, the first with: {cause}")
    return lines + wording.missing_predictions(unknown)

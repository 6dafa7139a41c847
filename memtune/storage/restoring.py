"""Filling in what a trial's record lacks, from its ``trial.json`` and its epochs.

A record may be damaged or missing, and keras-tuner's trials have none. Nothing here writes a file.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from memtune.core import scores
from memtune.core.result import CPU, STOPS, Status, TrialResult
from memtune.core.scores import Scored
from memtune.core.units import MIB
from memtune.storage import epochs


def metrics_equal_to_score(state: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields the name and direction of each metric whose value at the best step is the score."""
    for name, metric in state["metrics"]["metrics"].items():
        for seen in metric["observations"]:
            if seen["step"] == state["best_step"] and seen["value"]:
                # `statistics.fmean` raises for infinities of both signs.
                mean = sum(seen["value"]) / len(seen["value"])
                if math.isclose(mean, state["score"], rel_tol=1e-6):
                    yield name, metric["direction"]


def scored_epochs(state: Mapping[str, Any], folder: Path) -> tuple[str, str, list[Scored]] | None:
    """Returns the name and direction of a completed trial's objective, and its scored epochs."""
    objectives = sorted(metrics_equal_to_score(state), key=lambda one: one[0][:4] != "val_")
    if not objectives:
        return None
    (name, direction), scored = objectives[0], []
    for epoch in epochs.read_trial(folder, lambda problem: None):
        score = epoch.logs.get(name) if epoch.score is None else epoch.score
        if isinstance(score, int | float):
            scored.append(Scored(epoch.execution, epoch.epoch, score))
    return name, direction, scored


def with_meaning(record: TrialResult, state: Mapping[str, Any], folder: Path) -> TrialResult:
    """Returns a record that says whether its trial was cut short, and what its score means.

    Args:
        state: The contents of ``trial.json``.
    """
    is_lacking = state["status"] == "COMPLETED" and record.score_formulas is None
    if not is_lacking or not (found := scored_epochs(state, folder)):
        return record
    _, direction, scored = found
    executions = list(dict.fromkeys(one.execution for one in scored))
    message = state.get("message") or ""
    for reason, words in STOPS.items():
        if record.status is Status.COMPLETED and message.startswith(words):  # Its record is lost.
            record = record.stopped_by(reason, message)
            record = dataclasses.replace(record, scored_executions=len(executions) or None)
    scored = [one for one in scored if one.execution in executions[: record.scored_executions]]
    return dataclasses.replace(record, **scores.match(state["score"], scored, direction)._asdict())


def with_peaks(record: TrialResult, state: Mapping[str, Any]) -> TrialResult:
    """Gives a lost record the peaks that memtune adds to each completed trial's metrics."""
    if record.device or record.peak_ram_bytes is not None or state["status"] != "COMPLETED":
        return record
    metrics = state["metrics"]["metrics"]
    gpu, ram = (_most_bytes(metrics.get(name)) for name in ("peak_gpu_mb", "peak_ram_mb"))
    device = CPU if gpu is None and ram is not None else None
    return dataclasses.replace(record, device=device, peak_gpu_bytes=gpu, peak_ram_bytes=ram)


def _most_bytes(metric: Mapping[str, Any] | None) -> int | None:
    sizes = (one for seen in metric["observations"] for one in seen["value"]) if metric else ()
    return max((round(one * MIB) for one in sizes if 0 <= one < math.inf), default=None)

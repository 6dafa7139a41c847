"""Filling in what a trial's record lacks, from its ``trial.json`` and its epochs.

A record may be damaged or missing, or be from before format 3. Nothing here writes a file.
"""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from memtune.core import scores
from memtune.core.result import CPU, STOPS, Status, TrialResult
from memtune.core.units import MIB
from memtune.storage import epochs

# Format 2 shifted some stopped trials' scores, and gave the measured one in the message.
_SHIFT = re.compile(r" That was (\S+), and is corrected by \S+ since .*? and it returned \S+\.")


def metrics_equal_to_score(state: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields the name and direction of each metric whose value at the best step is the score."""
    for name, metric in state["metrics"]["metrics"].items():
        for seen in metric["observations"]:
            if seen["step"] == state["best_step"] and seen["value"]:
                # `statistics.fmean` raises for infinities of both signs.
                mean = sum(seen["value"]) / len(seen["value"])
                if math.isclose(mean, state["score"], rel_tol=1e-6):
                    yield name, metric["direction"]


def with_meaning(record: TrialResult, state: dict[str, Any], folder: Path) -> TrialResult:
    """Returns a record that says whether its trial was cut short, and what its score means.

    Args:
        state: The contents of ``trial.json``. A shifted score in it is put back as measured.
    """
    if state["status"] != "COMPLETED" or record.score_formulas is not None:
        return record
    objectives = sorted(metrics_equal_to_score(state), key=lambda one: one[0][:4] != "val_")
    if not objectives:
        return record
    name, direction = objectives[0]
    scored = []
    for epoch in epochs.read_trial(folder, lambda problem: None):
        score = epoch.logs.get(name) if epoch.score is None else epoch.score
        if isinstance(score, int | float):
            scored.append(scores.Scored(epoch.execution, epoch.epoch, score))
    executions = list(dict.fromkeys(one.execution for one in scored))
    message = state.get("message") or ""
    for reason, words in STOPS.items():
        if record.status is Status.COMPLETED and message.startswith(words):  # Its record is lost.
            record = record.stopped_by(reason, message)
            record = dataclasses.replace(record, scored_executions=len(executions) or None)
    if record.status is Status.STOPPED and (shift := _SHIFT.search(record.message or "")):
        count, state["score"] = _as_measured(shift[1], scored, direction)
        for seen in state["metrics"]["metrics"][name]["observations"]:
            seen["value"] = [state["score"]]
        message = _SHIFT.sub("", record.message or "")
        record = dataclasses.replace(record, message=message, scored_executions=count)
    scored = [one for one in scored if one.execution in executions[: record.scored_executions]]
    return dataclasses.replace(record, **scores.match(state["score"], scored, direction)._asdict())


def _as_measured(rounded: str, scored: list[scores.Scored], direction: str) -> tuple[int, float]:
    """Returns how many executions' best epochs have this average, and that average in full."""
    by_execution: dict[int, list[float]] = {}
    for one in scored:
        by_execution.setdefault(one.execution, []).append(one.score)
    bests = [(max if direction == "max" else min)(own) for own in by_execution.values()]
    means = ((count, sum(bests[:count]) / count) for count in range(1, len(bests) + 1))
    return next((one for one in means if f"{one[1]:.4g}" == rounded), (1, float(rounded)))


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

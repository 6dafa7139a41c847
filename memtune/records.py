"""A project directory's trials, memtune's and stock keras-tuner's, read without keras-tuner.

Each trial's folder holds keras-tuner's ``trial.json`` and, beside it, ``memtune.json``. The record
is written first and ``trial.json`` last, so ``trial.json`` alone decides whether a trial is over.
"""

import dataclasses
import enum
import math
import os
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from memtune import lock
from memtune.errors import ProjectError
from memtune.files import StrPath, reading_json, write_json
from memtune.timeline import Point

FORMAT_VERSION = 1
CPU = "cpu"

_RECORD_NAME = "memtune.json"


class Status(enum.StrEnum):
    """Where a trial stands."""

    COMPLETED = "completed"
    PRUNED = "pruned"
    FAILED = "failed"
    RUNNING = "running"
    INTERRUPTED = "interrupted"


class Reason(enum.StrEnum):
    """Why a trial was pruned or failed."""

    PREDICTED = "predicted"
    OVER_BUDGET = "over_budget"
    OUT_OF_MEMORY = "out_of_memory"
    ERROR = "error"
    CRASHED = "crashed"
    TIMEOUT = "timeout"

    @property
    def prunes(self) -> bool:
        """Whether a trial that ends for this reason is pruned rather than failed."""
        return self in (Reason.PREDICTED, Reason.OVER_BUDGET, Reason.OUT_OF_MEMORY)


@dataclass(frozen=True)
class Record:
    """What memtune knows of one run of a trial. Unknown figures are `None`, never zero.

    Attributes:
        reason: Why the run did not complete; `None` if it did, or has not ended.
        estimated_gpu_bytes: What was predicted before earlier trials corrected it; RAM likewise.
        least_bytes: What the model was known to need for certain, of the memory that it lives in.
        device: The card's name, or `CPU`.
        signal: The name of the signal that ended a crashed trial.
        crowded_out: Whether it ran out of memory because of another process.
        unfinished_runs: How often the trial was started and its search never heard of again.
        timeline: Its host memory, and what the driver saw it hold of a card, as it ran.
    """

    reason: Reason | None = None
    message: str | None = None
    peak_gpu_bytes: int | None = None
    peak_ram_bytes: int | None = None
    peak_is_lower_bound: bool = False
    gpu_process_bytes: int | None = None
    predicted_gpu_bytes: int | None = None
    predicted_ram_bytes: int | None = None
    estimated_gpu_bytes: int | None = None
    estimated_ram_bytes: int | None = None
    least_bytes: int | None = None
    device: str | None = None
    gpu_budget_bytes: int | None = None
    ram_budget_bytes: int | None = None
    parameters: int | None = None
    seconds: float | None = None
    signal: str | None = None
    crowded_out: bool = False
    unfinished_runs: int = 0
    timeline: tuple[Point, ...] = dataclasses.field(default=(), repr=False)

    @property
    def is_pruned(self) -> bool:
        """Whether the run ended for want of memory."""
        return self.reason is not None and self.reason.prunes

    @property
    def on_gpu(self) -> bool:
        """Whether the run had a GPU."""
        return self.device not in (None, CPU)

    @property
    def model_peak_bytes(self) -> int | None:
        """The peak of the memory that the model lives in: the card's, or without one the host's."""
        return self.peak_gpu_bytes if self.on_gpu else self.peak_ram_bytes

    @property
    def model_predicted_bytes(self) -> int | None:
        """What that peak was predicted to be."""
        return self.predicted_gpu_bytes if self.on_gpu else self.predicted_ram_bytes

    @property
    def ran_out_of_ram(self) -> bool:
        """Whether it was host memory, and not the card's, that a pruned run had too little of."""
        ram, budget = self.peak_ram_bytes or 0, self.ram_budget_bytes
        return not self.on_gpu or (budget is not None and ram > budget)

    @property
    def need_bytes(self) -> int | None:
        """The least that a pruned run would have needed, of the memory that it ran out of."""
        if self.reason is Reason.PREDICTED:
            return self.least_bytes
        return self.peak_ram_bytes if self.ran_out_of_ram else self.peak_gpu_bytes

    @property
    def budget_bytes(self) -> int | None:
        """The budget on the card if there was one, else the budget of host memory."""
        return self.gpu_budget_bytes or self.ram_budget_bytes

    def to_json(self) -> dict[str, Any]:
        """Returns the record as it is stored."""
        return {"format": FORMAT_VERSION, **vars(self)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        """Reads a stored record. Fields that it does not know are additions, and are skipped."""
        known = {field.name for field in dataclasses.fields(cls)}
        values = {name: value for name, value in data.items() if name in known}
        for name, value in values.items():
            if name.endswith("_bytes") and not isinstance(value, int | None):
                raise TypeError(f"{name} is {value!r}, not a whole number")
        if values.get("reason") is not None:
            values["reason"] = Reason(values["reason"])
        values["timeline"] = tuple(map(Point._make, values.get("timeline", ())))
        return cls(**values)


@dataclass(frozen=True)
class SavedTrial:
    """One trial of a project directory.

    Attributes:
        scored_by: The name and direction of each metric whose value at the best step is its score.
    """

    trial_id: str
    status: Status
    score: float | None
    values: Mapping[str, Any]
    record: Record
    scored_by: tuple[tuple[str, str], ...] = ()


def write_record(trial_dir: StrPath, record: Record) -> None:
    """Saves a trial's record in its folder."""
    write_json(Path(trial_dir, _RECORD_NAME), record.to_json())


def read_record(trial_dir: StrPath) -> Record:
    """Reads a trial's record. A trial of stock keras-tuner has an empty one.

    Raises:
        ProjectError: If the file is damaged, or a newer memtune wrote it.
    """
    path = Path(trial_dir, _RECORD_NAME)
    if not path.exists():
        return Record()
    with reading_json(path, "Delete it to keep the trial without its memory figures.") as data:
        if data["format"] > FORMAT_VERSION:
            raise ProjectError(
                f"{path} has format {data['format']}, and this memtune reads formats up to "
                f"{FORMAT_VERSION}. Upgrade memtune to open this project."
            )
        return Record.from_json(data)


def trial_files(project_dir: StrPath) -> list[Path]:
    """Returns each trial's ``trial.json``, in the order in which the trials were created."""
    paths = Path(project_dir).glob("trial_*/trial.json")
    return sorted(paths, key=lambda path: (len(path.parent.name), path.parent.name))


def damaged_trial_remedy(trial_file: Path) -> str:
    """Says what to do about a ``trial.json`` that cannot be read."""
    return f"Restore it, or delete {trial_file.parent}{os.sep} to go on without that trial."


def read_trials(
    project_dir: StrPath, on_damage: Callable[[ProjectError], None] | None = None
) -> list[SavedTrial]:
    """Reads every trial of a finished or running project.

    Raises:
        ProjectError: If a trial cannot be read, unless `on_damage` takes the error instead.
    """
    unfinished = Status.RUNNING if lock.is_searching(project_dir) else Status.INTERRUPTED
    trials = []
    for path in trial_files(project_dir):
        try:
            trials.append(_read_trial(path, unfinished))
        except ProjectError as error:
            if on_damage is None:
                raise
            on_damage(error)
    return trials


_FINISHED = {"COMPLETED": Status.COMPLETED, "STOPPED": Status.PRUNED, "FAILED": Status.FAILED}


def _read_trial(path: Path, unfinished: Status) -> SavedTrial:
    with reading_json(path, damaged_trial_remedy(path)) as state:
        status = _FINISHED.get(state["status"], unfinished)
        record = read_record(path.parent)
        if status is unfinished:
            record = dataclasses.replace(record, reason=None)
        elif status is Status.FAILED and record.reason is None:
            is_nan = state["score"] is not None and math.isnan(state["score"])
            message = state["message"] or ("Its objective was NaN." if is_nan else None)
            record = dataclasses.replace(record, reason=Reason.ERROR, message=message)
        score = state["score"] if status is Status.COMPLETED else None
        values = dict(state["hyperparameters"]["values"])
        scored_by = () if score is None else tuple(_metrics_equal_to(score, state))
        return SavedTrial(state["trial_id"], status, score, values, record, scored_by)


def _metrics_equal_to(score: float, state: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, metric in state["metrics"]["metrics"].items():
        for seen in metric["observations"]:
            is_best = seen["step"] == state["best_step"]
            if is_best and math.isclose(statistics.fmean(seen["value"]), score, rel_tol=1e-6):
                yield name, metric["direction"]

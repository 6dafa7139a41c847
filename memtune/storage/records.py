"""A project directory's trials, memtune's and keras-tuner's, read without keras-tuner.

Each trial's folder holds keras-tuner's ``trial.json`` and, beside it, ``memtune.json``. The record
is written first and ``trial.json`` last, so ``trial.json`` alone decides whether a trial is over.
"""

import contextlib
import dataclasses
import math
import os
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memtune.core.result import Reason, Status, TrialResult
from memtune.core.text import as_text
from memtune.core.timeline import Point
from memtune.errors import ProjectError
from memtune.storage import epochs, lock, restoring
from memtune.storage.files import StrPath, reading_json, write_json

FORMAT_VERSION = 3

CHECKPOINT_FILE = "checkpoint.weights.h5"
TRIAL_FILE = "trial.json"
ORACLE_FILE = "oracle.json"
ORACLE_REMEDY = (
    "Restore it, or delete it to have the search resume from the trials' own files, which are "
    "unharmed."
)

# The statuses with which keras-tuner saves a trial that is over.
FINISHED = ("COMPLETED", "STOPPED", "FAILED")

_RECORD_NAME = "memtune.json"
_NUMBER = int | float


def to_json(record: TrialResult) -> dict[str, Any]:
    """Returns a result as it is stored."""
    return {"format": FORMAT_VERSION, **vars(record)}


def from_json(data: Mapping[str, Any]) -> TrialResult:
    """Reads a stored result. Fields that it does not know are additions, and are skipped."""
    kinds = {field.name: field.type for field in dataclasses.fields(TrialResult)}
    values = {name: value for name, value in data.items() if name in kinds}
    for name, words in (("status", Status), ("reason", Reason)):
        if values.get(name) is not None:
            values[name] = words(values[name])
    timeline = tuple(map(Point._make, values.pop("timeline", ())))
    for name, value in values.items():
        _check(name, value, _NUMBER | None if kinds[name] == float | None else kinds[name])
        if isinstance(value, _NUMBER) and not 0 <= value < 2**64:
            raise ValueError(f"{name} cannot be {value!r}")
    for point in timeline:
        for figure in (point.seconds, point.ram_bytes or 0, point.gpu_bytes or 0):
            _check("a figure of the timeline", figure, _NUMBER)
    record = TrialResult(**values, timeline=timeline)
    if record.reason and "status" not in values:  # A file may give only the reason.
        return record.ended_by(record.reason, record.message)
    return record


def _check(name: str, value: object, kind: Any) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} cannot be {value!r}")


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
    record: TrialResult
    scored_by: tuple[tuple[str, str], ...] = ()


Warn = Callable[[object], None]


def warn(problem: object) -> None:
    """Warns of something that is wrong with a project's files."""
    warnings.warn(as_text(problem), stacklevel=2)


def write_record(trial_dir: StrPath, record: TrialResult) -> None:
    """Saves a trial's record in its folder."""
    write_json(Path(trial_dir, _RECORD_NAME), to_json(record))


def forget_record(trial_dir: StrPath) -> None:
    """Deletes the record of a trial that is not over, if that can be done."""
    with contextlib.suppress(OSError):
        Path(trial_dir, _RECORD_NAME).unlink()


def read_record(trial_dir: StrPath, warn: Warn = warn) -> TrialResult:
    """Reads a trial's record. It is empty for keras-tuner's trials, and if the file is damaged.

    Raises:
        ProjectError: If a newer memtune wrote it.
    """
    path = Path(trial_dir, _RECORD_NAME)
    if not os.path.lexists(path):
        return TrialResult()
    remedy = (
        "The trial is kept without its memory figures, and a budget applies to the peaks in its "
        f"{TRIAL_FILE}. Restore the file, or delete it."
    )
    try:
        with reading_json(path, remedy) as data:
            if (version := data["format"]) <= FORMAT_VERSION:
                return from_json(data)
    except ProjectError as error:
        warn(error)
        return TrialResult()
    raise ProjectError(
        f"{path} has format {version}, and this memtune reads formats up to {FORMAT_VERSION}. "
        "Upgrade memtune to open this project."
    )


def trial_files(project_dir: StrPath) -> list[Path]:
    """Returns each trial's ``trial.json``, in the order in which the trials were created."""
    paths = Path(project_dir).glob(f"trial_*/{TRIAL_FILE}")
    return sorted(paths, key=lambda path: (len(path.parent.name), path.parent.name))


@contextlib.contextmanager
def reading_trial(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the contents of a ``trial.json``.

    Raises:
        ProjectError: If the file is damaged, or the block finds that it is.
    """
    remedy = f"Restore it, or delete {path.parent}{os.sep} to go on without that trial."
    with reading_json(path, remedy) as state:
        _check("trial_id", state["trial_id"], str)
        _check("message", state.get("message"), str | None)
        if state["status"] not in (*FINISHED, "RUNNING", "IDLE", "INVALID", None):
            raise ValueError(f"status cannot be {state['status']!r}")
        is_scored = state["status"] == "COMPLETED"
        _check("score", state["score"], _NUMBER if is_scored else _NUMBER | None)
        _check("values", state["hyperparameters"]["values"], dict)
        yield state


def lost_trials(project_dir: StrPath, started: Collection[str], warn: Warn = warn) -> list[str]:
    """Returns the ids of the trials whose ``trial.json`` is gone, with a warning for each.

    Args:
        started: The trials that ``oracle.json`` lists.
    """
    recorded = Path(project_dir).glob(f"trial_*/{_RECORD_NAME}")
    lost = []
    for trial_id in sorted({*started, *(one.parent.name[len("trial_") :] for one in recorded)}):
        path = Path(project_dir, f"trial_{trial_id}", TRIAL_FILE)
        if not os.path.exists(path):
            lost.append(trial_id)
            otherwise = ", or else delete its folder" if os.path.exists(path.parent) else ""
            warn(
                f"{path} is missing, so trial {trial_id} is left out and does not count towards "
                f"max_trials. Restore the file to have the trial back{otherwise}."
            )
    return lost


def read_trials(project_dir: StrPath, warn: Warn = warn) -> list[SavedTrial]:
    """Reads every trial of a finished or running project, and warns of each file that it cannot.

    Without its ``trial.json`` a trial is left out. Without its record it has no memory figures.
    """
    unfinished = Status.RUNNING if lock.is_searching(project_dir) else Status.INTERRUPTED
    lost_trials(project_dir, _started_trials(project_dir, warn), warn)
    trials = []
    for path in trial_files(project_dir):
        try:
            trials.append(read_trial(path, unfinished, warn))
        except ProjectError as error:
            warn(error)
    return trials


def has_lost_oracle(project_dir: StrPath) -> bool:
    """Tells whether a project has trials, but no ``oracle.json``."""
    return not os.path.exists(Path(project_dir, ORACLE_FILE)) and bool(trial_files(project_dir))


def _started_trials(project_dir: StrPath, warn: Warn) -> list[str]:
    path = Path(project_dir, ORACLE_FILE)
    if has_lost_oracle(project_dir):
        warn(f"{path} is missing, so there may have been more trials than those that were found.")
    elif os.path.exists(path):
        try:
            with reading_json(path, ORACLE_REMEDY) as state:
                _check("hyperparameters", state["hyperparameters"], dict)
                _check("start_order", state.get("start_order", []), list)
                return list(map(str, state.get("start_order", [])))
        except ProjectError as error:
            warn(error)
    return []


def fault_of_score(score: float | None) -> str | None:
    """Says why a score cannot be ranked, if it is NaN or infinite."""
    if score is None or math.isfinite(score):
        return None
    return f"Its objective was {'NaN' if math.isnan(score) else float(score)}."


def reconcile(record: TrialResult, keras_tuner_status: str | None) -> TrialResult:
    """Returns a trial's record, corrected where it cannot describe how the trial ended.

    To keras-tuner, "STOPPED" means pruned, and the record says why. If that is missing, is damaged
    or gives no cause, the trial still reads as pruned. A pruned record is out of date if
    keras-tuner has run the trial again since. A trial that stopped early fails if it has no score.
    """
    if record.status is Status.STOPPED and keras_tuner_status not in ("COMPLETED", "RUNNING"):
        record = dataclasses.replace(record, status=Status.COMPLETED, reason=None, message=None)
    elif record.status is Status.INTERRUPTED and keras_tuner_status in FINISHED:
        record = dataclasses.replace(record, status=Status.COMPLETED)
    if keras_tuner_status == "STOPPED":
        if record.status is Status.COMPLETED:
            return dataclasses.replace(record, status=Status.PRUNED, counts=False)
    elif record.is_pruned and keras_tuner_status in FINISHED:
        return dataclasses.replace(record, status=Status[keras_tuner_status], counts=True)
    return record


def read_trial(path: Path, unfinished: Status, warn: Warn) -> SavedTrial:
    """Reads the trial of a ``trial.json``. If it is not over, its status is `unfinished`.

    Raises:
        ProjectError: If that file is damaged.
    """
    with reading_trial(path) as state:
        try:
            record = read_record(path.parent, warn)
        except ProjectError as error:
            warn(error)
            record = TrialResult()
        record = restoring.with_meaning(reconcile(record, state["status"]), state, path.parent)
        ended = {"COMPLETED": Status.COMPLETED, "FAILED": Status.FAILED, "STOPPED": record.status}
        status = ended.get(state["status"], unfinished)
        fault = fault_of_score(state["score"])
        if status is Status.COMPLETED and fault:  # keras-tuner completes an infinite score.
            status, record = Status.FAILED, reconcile(record, "FAILED")
        elif status is Status.COMPLETED and record.status is Status.STOPPED:
            status = Status.STOPPED
        if record.epochs is None:
            record = dataclasses.replace(record, epochs=epochs.count(path.parent) or None)
        if status is unfinished:
            record = dataclasses.replace(record, status=status, reason=None, counts=True)
        elif status is Status.FAILED and record.reason is None:
            record = record.ended_by(Reason.ERROR, state.get("message") or fault)
        score = state["score"] if status.has_score else None
        values = dict(state["hyperparameters"]["values"])
        scored_by = () if score is None else tuple(restoring.metrics_equal_to_score(state))
        return SavedTrial(state["trial_id"], status, score, values, record, scored_by)

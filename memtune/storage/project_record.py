"""The two files that say what a project was searched on: its own, and one for each trial."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memtune.errors import ProjectError
from memtune.storage import files, records
from memtune.storage.files import StrPath

PROJECT_FILE = "memtune-project.json"
COPIES_FOLDER = "memtune-checkpoints"
MODEL_FILE = "memtune-model.json"

_REMEDY = "Restore it, or delete it to go on without comparing what it records."


@dataclass(frozen=True)
class ProjectRecord:
    """What all of a project's scores have in common. `None` is what is not known.

    Attributes:
        id: It changes when the project is overwritten.
        objective: The direction of each objective by which trials are ranked.
        arguments: A description of each argument of `search` that affects a score.
        code: A description of the user's own `run_trial` and `HyperModel.fit`.
    """

    id: str | None = None
    objective: dict[str, str] | None = None
    arguments: dict[str, Any] | None = None
    code: dict[str, Any] | None = None


@dataclass
class ModelRecord:
    """What one trial made of its hyperparameters.

    Attributes:
        read: The names of those that it read.
        read_in_build, read_before_fit: The same, in `build`, and by the first `Model.fit`.
        built: A description of the model that `build` returned.
        fitted, fit: If the user's own code calls `Model.fit`, descriptions of the first call's
            model and arguments.
    """

    read: list[str]
    read_in_build: list[str] | None = None
    read_before_fit: list[str] | None = None
    built: dict[str, Any] | None = None
    fitted: dict[str, Any] | None = None
    fit: dict[str, Any] | None = None


def write(project_dir: StrPath, record: ProjectRecord) -> None:
    """Replaces a project's record."""
    _write(Path(project_dir, PROJECT_FILE), record)


def read(project_dir: StrPath) -> ProjectRecord:
    """Reads a project's record. It is empty in keras-tuner's projects, and before format 3."""
    kinds = {"id": str, "objective": dict, "arguments": dict, "code": dict}
    return ProjectRecord(**_read(Path(project_dir, PROJECT_FILE), kinds))


def write_model(trial_dir: StrPath, record: ModelRecord) -> None:
    """Replaces a trial's record."""
    _write(Path(trial_dir, MODEL_FILE), record)


def read_model(project_dir: StrPath, trial_id: str) -> ModelRecord | None:
    """Reads a trial's record, if it has one."""
    kinds = dict.fromkeys(("read", "read_in_build", "read_before_fit"), list)
    path = Path(project_dir, f"trial_{trial_id}", MODEL_FILE)
    fields = _read(path, {**kinds, **dict.fromkeys(("built", "fitted", "fit"), dict)})
    return ModelRecord(**{**fields, "read": fields["read"] or []}) if fields else None


def _write(path: Path, record: object) -> None:
    files.write_json(path, {"format": records.FORMAT_VERSION, **vars(record)})


def _read(path: Path, kinds: Mapping[str, type]) -> dict[str, Any]:
    if not os.path.lexists(path):
        return {}
    with files.reading_json(path, _REMEDY) as data:
        if (version := data["format"]) <= records.FORMAT_VERSION:
            for name, kind in kinds.items():
                if data[name] is not None and not isinstance(data[name], kind):
                    raise TypeError(f"{name} cannot be {type(data[name]).__name__}")
            return {name: data[name] for name in kinds}
    raise ProjectError(f"{path} has format {version}. Upgrade memtune to open this project.")

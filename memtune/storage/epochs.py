"""The logs of each epoch of a trial: one line of JSON an epoch, added as the epoch ends."""

import json
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from memtune.core.timeline import Reading
from memtune.storage.files import StrPath, cannot_write

_NAME = "epochs.jsonl"


class Epoch(NamedTuple):
    """One epoch, by Keras's count, of one execution of a trial.

    Attributes:
        score: The objective's value, if the logs have it.
        reading: The trial's time and memory as the epoch ended.
    """

    execution: int
    epoch: int
    logs: dict[str, Any]
    score: float | None = None
    reading: Reading = Reading()


def append(trial_dir: StrPath, epoch: Epoch) -> None:
    """Saves one more epoch in a trial's folder."""
    path = Path(trial_dir, _NAME)
    data = epoch._asdict()
    data |= data.pop("reading")._asdict()
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(data) + "\n")
    except OSError as error:
        raise cannot_write(path, error) from error


def forget(trial_dir: StrPath) -> None:
    """Deletes the epochs of a trial that starts over."""
    path = Path(trial_dir, _NAME)
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        raise cannot_write(path, error) from error


def count(trial_dir: StrPath) -> int:
    """Returns how many epochs a trial has saved."""
    return sum(line.endswith(b"\n") and not line.isspace() for line in _lines(trial_dir))


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)


def read(project_dir: StrPath) -> Iterator[tuple[str, Epoch]]:
    """Yields each epoch of a project with its trial's id, and warns of those that are damaged."""
    folders = Path(project_dir).glob("trial_*/")
    for folder in sorted(folders, key=lambda one: (len(one.name), one.name)):
        for epoch in read_trial(folder):
            yield folder.name.removeprefix("trial_"), epoch


def read_trial(trial_dir: StrPath, warn: Callable[[str], None] = _warn) -> Iterator[Epoch]:
    """Yields each epoch of one trial."""
    for number, line in enumerate(_lines(trial_dir), start=1):
        try:
            data = json.loads(line)
            reading = [data.get(name) for name in Reading._fields]
            fields = data["execution"], data["epoch"], data["logs"], data.get("score"), reading
            epoch = msgspec.convert(fields, Epoch)
        except (ValueError, LookupError, AttributeError):
            # A last line without its end is being written, or was when the search was killed.
            if line.endswith(b"\n") and line.strip():
                path = Path(trial_dir, _NAME)
                warn(f"Line {number} of {path} is damaged, so that epoch is left out.")
        else:
            yield epoch


def _lines(trial_dir: StrPath) -> list[bytes]:
    try:
        return Path(trial_dir, _NAME).read_bytes().splitlines(keepends=True)
    except FileNotFoundError:
        return []

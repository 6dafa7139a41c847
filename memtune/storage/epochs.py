"""The logs of each epoch of a trial: one line of JSON an epoch, added as the epoch ends."""

import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from memtune.storage.files import StrPath, cannot_write

_NAME = "epochs.jsonl"


class Epoch(NamedTuple):
    """One epoch, by Keras's count, of one execution of a trial."""

    execution: int
    epoch: int
    logs: dict[str, Any]


def append(trial_dir: StrPath, epoch: Epoch) -> None:
    """Saves one more epoch in a trial's folder."""
    path = Path(trial_dir, _NAME)
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(epoch._asdict()) + "\n")
    except OSError as error:
        raise cannot_write(path, error) from error


def forget(trial_dir: StrPath) -> None:
    """Deletes the epochs of a trial that starts over."""
    path = Path(trial_dir, _NAME)
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        raise cannot_write(path, error) from error


def read(project_dir: StrPath) -> Iterator[tuple[str, Epoch]]:
    """Yields each epoch of a project with its trial's id, and warns of those that are damaged."""
    paths = Path(project_dir).glob(f"trial_*/{_NAME}")
    for path in sorted(paths, key=lambda path: (len(path.parent.name), path.parent.name)):
        for number, line in enumerate(path.read_bytes().splitlines(keepends=True), start=1):
            try:
                data = json.loads(line)
                epoch = Epoch(int(data["execution"]), int(data["epoch"]), dict(data["logs"]))
            except (ValueError, LookupError, TypeError):
                # A last line without its end is being written, or was when the search was killed.
                if line.endswith(b"\n") and line.strip():
                    message = f"Line {number} of {path} is damaged, so that epoch is left out."
                    warnings.warn(message, stacklevel=2)
            else:
                yield path.parent.name.removeprefix("trial_"), epoch

"""``search.json``: what the latest search of a project was asked to do, for those who watch it."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import msgspec

from memtune.errors import ProjectError
from memtune.storage import files
from memtune.storage.files import StrPath

_NAME = "search.json"


class SearchSettings(NamedTuple):
    """The settings of one call of `search`.

    Attributes:
        ends_at: The `time.time()` of its time limit, if it has one.
    """

    objective: str
    direction: str
    max_trials: int | None
    ends_at: float | None


def write(project_dir: StrPath, settings: SearchSettings) -> None:
    """Replaces the file."""
    files.write_json(Path(project_dir, _NAME), settings._asdict())


def read(project_dir: StrPath) -> SearchSettings | None:
    """Returns `None` if the file is missing or damaged: no result depends on it."""
    with (
        contextlib.suppress(ProjectError),
        files.reading_json(Path(project_dir, _NAME), "") as data,
    ):
        return msgspec.convert([data[name] for name in SearchSettings._fields], SearchSettings)
    return None

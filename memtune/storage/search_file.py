"""``search.json``: what the latest search of a project was asked to do, for those who watch it."""

import contextlib
from pathlib import Path
from typing import NamedTuple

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
        most, ends_at = data["max_trials"], data["ends_at"]
        return SearchSettings(
            str(data["objective"]),
            str(data["direction"]),
            int(most) if most else None,
            float(ends_at) if ends_at else None,
        )
    return None

"""Leaving the best trial's file at the path of a `ModelCheckpoint` with `save_best_only`.

Each trial has a callback of its own, so that file would be the best epoch of whichever trial saved
last. A trial therefore keeps a copy in its folder, for as long as it may be the best.
"""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

import keras_tuner
from keras_tuner.engine.trial import TrialStatus

from memtune.storage import files
from memtune.storage.files import StrPath
from memtune.storage.project_record import COPIES_FOLDER, checkpoint_copy


def forget(trial_dir: StrPath) -> None:
    """Deletes a trial's copies."""
    shutil.rmtree(Path(trial_dir, COPIES_FOLDER), ignore_errors=True)


class SharedCheckpoints:
    """Those of one search."""

    def __init__(self, tuner: keras_tuner.Tuner) -> None:
        self._oracle, self._project = tuner.oracle, Path(tuner.project_dir)
        self._writers: dict[str, set[Path]] = {}
        self._best: Path | None = None
        earlier = (self._project / f"trial_{one}" for one in self._oracle.memory_records)
        self._holders = {one for one in earlier if (one / COPIES_FOLDER).exists()}

    def note(self, trial_id: str, paths: Iterable[str]) -> None:
        """Takes note of the paths that a trial has written, once it is no longer running."""
        folder = self._project / f"trial_{trial_id}"
        self._holders.discard(folder)
        for path in paths:
            self._writers.setdefault(path, set()).add(folder)
            self._holders.add(folder)
        if self._writers:
            first = self._oracle.get_best_trials(1)
            scored = (one.trial_id for one in first if one.status == TrialStatus.COMPLETED)
            self._best = next((self._project / f"trial_{one}" for one in scored), None)
            for other in self._holders - {self._best}:
                forget(other)
            self._holders &= {self._best}

    def leave_best(self) -> None:
        """Puts the best trial's file at each path that another trial has written."""
        if best := self._best:
            for path, writers in self._writers.items():
                if (
                    writers != {best}
                    and os.path.exists(path)
                    and checkpoint_copy(path, best).exists()
                ):
                    files.copy(checkpoint_copy(path, best), path, writer=str(os.getpid()))

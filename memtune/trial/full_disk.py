"""Telling a full disk from a trial's own fault. It ends the search, and the trial runs again.

h5py may raise anything when a write fails, or crash later on, and the user's code may catch the
error. So a trial looks for room before it saves, and tells its monitor of a failure at once.
"""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras_tuner

from memtune.backends.keras_weights import Weight, layer_paths
from memtune.compat import keras_files, keras_fit, trial_hooks
from memtune.core.result import Reason
from memtune.errors import ProjectError, TransferError
from memtune.executors.diagnosis import Outcome
from memtune.process import oom
from memtune.process.channel import Handle
from memtune.storage import files
from memtune.storage.files import StrPath

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
# A disk on which a write has just failed has less room than this.
_PROBE_BYTES = 2**14
# What a file takes beside the values: for the model, and for each of its layers and variables.
_FILE_BYTES, _ENTRY_BYTES = 2**16, 2**12


def _named_in(text: str) -> OSError | None:
    codes = (code for code in _NO_ROOM if os.strerror(code) in text)
    return next((OSError(code, os.strerror(code)) for code in codes), None)


def _text_of(error: BaseException) -> str:
    return "\n".join(one.text for one in oom.symptoms_of(error))


def _probe(folder: StrPath) -> OSError | None:
    """Writes a little, since only that shows a quota."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(os.urandom(_PROBE_BYTES))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        return error if error.errno in _NO_ROOM else None
    return None


def _as_error(error: BaseException | None, cause: OSError, trial_id: str) -> ProjectError:
    if isinstance(error, ProjectError):
        return error
    path = getattr(error, "filename", None)
    return files.cannot_write(path or f"a file of trial {trial_id}", cause)


def raise_if_cause(outcome: Outcome, trial_id: str, trial_dir: StrPath) -> None:
    """Raises `ProjectError` if a run has ended for want of room on a disk.

    What the run was writing must not have been deleted yet.
    """
    reason, error = outcome.result.reason, outcome.error
    if outcome.failure:  # TensorFlow raises the same class for a disk as for memory.
        cause = _named_in("\n".join(one.text for one in outcome.failure.symptoms))
    else:
        cause = _named_in(outcome.result.message or "") if reason is Reason.CRASHED else None
    if reason in (Reason.ERROR, Reason.CRASHED):
        cause = cause or _probe(trial_dir)
    if reason is Reason.CRASHED:  # Native code that is writing to a user's path says nothing.
        cause = cause or _probe(os.curdir)
    if cause:
        raise _as_error(error, cause, trial_id) from error


@contextlib.contextmanager
def watching(tuner: keras_tuner.Tuner, trial_id: str, monitor: Handle) -> Iterator[None]:
    """Covers a trial's own code.

    Args:
        monitor: The trial's `EpochMonitor`.
    """

    def report(error: ProjectError) -> ProjectError:
        with contextlib.suppress(TransferError):  # This is a process that the trial has started.
            monitor.call("note_write_error", str(error))
        return error

    def call(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except Exception as error:
            if cause := _named_in(_text_of(error)):
                report(_as_error(error, cause, trial_id))
            raise

    def save_if_room(save: Callable[[Any], Any], model: Any, path: Any) -> Any:
        if not isinstance(path, str | os.PathLike):
            return save(path)
        if cause := _lacks_room(model, Path(path)):
            raise report(files.cannot_write(path, cause))
        try:
            return save(path)
        except Exception as error:
            if cause := _named_in(_text_of(error)) or _probe(Path(path).parent):
                raise report(files.cannot_write(path, cause)) from error
            raise

    with (
        keras_files.around_saving(save_if_room),
        keras_fit.around_fit(call),
        trial_hooks.around_execution(tuner, call),
    ):
        yield


def _lacks_room(model: Any, path: Path) -> OSError | None:
    try:
        free = shutil.disk_usage(path.parent).free
        freed = path.stat().st_size if path.exists() else 0
    except OSError:  # It is a URL, or Keras will say what is wrong.
        return None
    variables = [*model.weights, *getattr(getattr(model, "optimizer", None), "variables", ())]
    entries = len(variables) + len(layer_paths(model))
    size = sum(Weight.of(one).size for one in variables) + _FILE_BYTES + entries * _ENTRY_BYTES
    if size <= free + freed:
        return None
    # Some network drives always say that they have no room.
    return OSError(errno.ENOSPC, "") if free else _probe(path.parent)

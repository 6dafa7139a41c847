"""Telling a full disk from a trial's own fault. It ends the search, and the trial runs again.

h5py may raise anything when a write fails, or crash later on, and the user's code may catch the
error. So a trial looks for room before it saves, and tells its monitor of a failure at once.
"""

import contextlib
import errno
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras_tuner

from memtune.backends.keras_weights import Weight, layer_paths
from memtune.compat import keras_files, keras_fit, trial_hooks
from memtune.errors import ProjectError, TransferError
from memtune.process import oom
from memtune.process.channel import Handle
from memtune.storage import files, room

# What a file takes beside the values: for the model, and for each of its layers and variables.
_FILE_BYTES, _ENTRY_BYTES = 2**16, 2**12


def _text_of(error: BaseException) -> str:
    return "\n".join(one.text for one in oom.symptoms_of(error))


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

    @contextlib.contextmanager
    def reporting_errors(call: object = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if cause := room.lack_named_in(_text_of(error)):
                report(room.as_error(error, cause, trial_id))
            raise

    def execute(fit: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with reporting_errors():
            return fit(*args, **kwargs)

    def save_if_room(save: Callable[[Any], Any], model: Any, path: Any) -> Any:
        if not isinstance(path, str | os.PathLike):
            return save(path)
        if cause := _lacks_room(model, Path(path)):
            raise report(files.cannot_write(path, cause))
        try:
            return save(path)
        except Exception as error:
            if cause := room.lack_named_in(_text_of(error)) or room.probe(Path(path).parent):
                raise report(files.cannot_write(path, cause)) from error
            raise

    with (
        keras_files.around_saving(save_if_room),
        keras_fit.listening(reporting_errors),
        trial_hooks.around_execution(tuner, execute),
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
    return OSError(errno.ENOSPC, "") if free else room.probe(path.parent)

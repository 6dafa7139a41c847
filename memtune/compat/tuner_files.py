"""Patches of how keras-tuner writes, reads and deletes the files of a project."""

import contextlib
import errno
import os
import pkgutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras

from memtune.compat.features import Feature
from memtune.core.patching import patched
from memtune.errors import MissingFileError, ProjectError
from memtune.storage import files
from memtune.storage.records import CHECKPOINT_FILE

_IO = "keras_tuner.src.backend.io"
_UTILS = "keras_tuner.src.utils"
_SAVER = "keras_tuner.src.engine.tuner_utils:SaveBestEpoch"

_BUILD_CONFIG_FILE = "build_config.json"
_REMEDY = "Restore it, or delete the trial's folder to go on without that trial."

OVERWRITING = Feature(
    "keep the old project until the new tuner has found its search space",
    (f"{_IO}:rmtree",),
    "overwrite=True deletes it at once, as in keras-tuner.",
)
CHECKPOINTS = Feature(
    "replace a trial's checkpoint in one step",
    (f"{_SAVER}._save_model",),
    "A trial that is killed as it saves may leave a damaged one, estimates leave out the memory "
    "that saving takes, and a custom loop that is stopped early does not save its last epoch.",
)
BUILD_CONFIGS = Feature(
    f"replace a trial's {_BUILD_CONFIG_FILE} in one step",
    (f"{_UTILS}:save_json", f"{_UTILS}:load_json"),
    "A trial that is killed as it saves may leave a damaged one, and the error will not name it.",
)


def checkpoint_callbacks() -> tuple[Any, ...]:
    """Returns the classes of the callbacks with which keras-tuner saves a trial's weights."""
    return () if CHECKPOINTS.missing else (pkgutil.resolve_name(_SAVER),)


def deleting_nothing(overwrite: bool) -> contextlib.AbstractContextManager[None]:
    """Keeps a tuner's constructor from deleting the project for `overwrite=True`."""
    if not (overwrite and OVERWRITING.is_available()):
        return contextlib.nullcontext()
    return patched(pkgutil.resolve_name(_IO), "rmtree", lambda path: None)


@contextlib.contextmanager
def replacing_files() -> Iterator[None]:
    """Has keras-tuner replace a trial's checkpoint and build config in one step each."""
    with contextlib.ExitStack() as stack:
        for callback_class in checkpoint_callbacks():
            stack.enter_context(_replacing_checkpoints(callback_class))
        if not BUILD_CONFIGS.missing:
            stack.enter_context(
                patched(pkgutil.resolve_name(_UTILS), "save_json", files.write_json)
            )
        yield


@contextlib.contextmanager
def around_checkpoints(wrapper: Callable[..., None]) -> Iterator[None]:
    """Turns such a callback's `on_epoch_end` into `wrapper(end, callback, epoch, logs)`."""
    with contextlib.ExitStack() as stack:
        for kind in checkpoint_callbacks():

            def wrapped(*args: Any, end: Any = kind.on_epoch_end, **kwargs: Any) -> None:
                wrapper(end, *args, **kwargs)

            stack.enter_context(patched(kind, "on_epoch_end", wrapped))
        yield


def save_build_config(callback: Any) -> None:
    """Saves what loading the callback's checkpoint needs. keras-tuner waits for `fit` to return."""
    if isinstance(callback.model, keras.Model):
        path = Path(callback.filepath).with_name(_BUILD_CONFIG_FILE)
        files.write_json(path, callback.model.get_build_config())


def _replacing_checkpoints(callback_class: Any) -> contextlib.AbstractContextManager[None]:
    save_in_place = callback_class._save_model

    def save(callback: Any) -> None:
        if getattr(callback.model.save_weights, "__func__", None) is keras.Model.save_weights:
            with (
                files.replacing(callback.filepath) as partial,
                patched(callback, "filepath", os.fspath(partial)),
            ):
                save_in_place(callback)
            return
        # A model's own method may derive other names from this one, so it gets the real one.
        try:
            save_in_place(callback)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
                raise
            raise files.cannot_write(callback.filepath, error) from error

    return patched(callback_class, "_save_model", save)


@contextlib.contextmanager
def naming_damaged_files() -> Iterator[None]:
    """If a trial's model cannot be loaded, raises an error that names the file and the remedy."""
    load_weights = keras.Model.load_weights

    def load_or_explain(model: keras.Model, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return load_weights(model, filepath, *args, **kwargs)
        except OSError as error:
            if Path(filepath).name != CHECKPOINT_FILE:
                raise
            if isinstance(error, FileNotFoundError):
                raise _missing(filepath) from error
            raise ProjectError(f"{filepath} is damaged ({error}). {_REMEDY}") from error

    with patched(keras.Model, "load_weights", load_or_explain), _naming_damaged_build_configs():
        yield


def _naming_damaged_build_configs() -> contextlib.AbstractContextManager[None]:
    if BUILD_CONFIGS.missing:
        return contextlib.nullcontext()
    utils = pkgutil.resolve_name(_UTILS)
    load_json = utils.load_json

    def read_or_explain(path: Any) -> Any:
        if Path(path).name != _BUILD_CONFIG_FILE:
            return load_json(path)
        if not os.path.exists(path):
            raise _missing(path)
        with files.reading_json(path, _REMEDY) as config:
            return config

    return patched(utils, "load_json", read_or_explain)


def _missing(path: Any) -> MissingFileError:
    return MissingFileError(
        f"{path} is missing: it was deleted, or the trial never saved it. Restore it, or train "
        "the model again from the trial's hyperparameters."
    )

"""Signs that a disk is full."""

import errno
import os
import tempfile

from memtune.errors import ProjectError
from memtune.storage import files
from memtune.storage.files import StrPath

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
# A disk on which a write has just failed has less room than this.
_PROBE_BYTES = 2**14


def lack_named_in(text: str) -> OSError | None:
    """Returns the error of a full disk, if some text holds the system's words for it."""
    codes = (code for code in _NO_ROOM if os.strerror(code) in text)
    return next((OSError(code, os.strerror(code)) for code in codes), None)


def probe(folder: StrPath) -> OSError | None:
    """Writes a little, since only that shows a quota."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(os.urandom(_PROBE_BYTES))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        return error if error.errno in _NO_ROOM else None
    return None


def as_error(error: BaseException | None, cause: OSError, trial_id: str) -> ProjectError:
    """Returns what to raise for an error that a full disk has caused."""
    if isinstance(error, ProjectError):
        return error
    path = getattr(error, "filename", None)
    return files.cannot_write(path or f"a file of trial {trial_id}", cause)

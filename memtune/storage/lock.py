"""One search at a time in a project directory.

The lock is the operating system's, so it ends with its holder however that process ends.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from memtune.errors import ProjectError
from memtune.storage.files import StrPath, cannot_write

_NAME = "memtune.lock"

# `is_searching` holds the lock for an instant, and a search must not be refused for that.
_PATIENCE_SECONDS = 0.5


@contextlib.contextmanager
def searching(project_dir: StrPath) -> Iterator[None]:
    """Holds the project for one search.

    Raises:
        ProjectError: If another search holds it.
    """
    path = Path(project_dir, _NAME)
    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=_PATIENCE_SECONDS)
    except filelock.Timeout:
        raise _in_use(project_dir) from None
    except OSError as error:
        raise cannot_write(path, error) from error
    try:
        yield
    finally:
        lock.release()


def refuse_if_searching(project_dir: StrPath) -> None:
    """Raises if a live search holds the project."""
    if is_searching(project_dir):
        raise _in_use(project_dir)


def _in_use(project_dir: StrPath) -> ProjectError:
    return ProjectError(
        f"Another search is running in {project_dir}. Wait for it to end, or give this one "
        "another project_name."
    )


def is_searching(project_dir: StrPath) -> bool:
    """Tells whether a live search holds the project."""
    path = Path(project_dir, _NAME)
    if not path.exists():
        return False
    try:
        with filelock.FileLock(path, blocking=False):
            return False
    except filelock.Timeout:
        return True
    except OSError:  # A read-only copy of a project, in which nothing can be running.
        return False

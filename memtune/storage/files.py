"""Reading and writing a project's files so that no crash leaves one half written."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from memtune.errors import ProjectError

StrPath = str | os.PathLike[str]

_PARTIAL = ".partial."


@contextlib.contextmanager
def replacing(path: StrPath, writer: str = "") -> Iterator[Path]:
    """Yields a name to write to, and then moves that file over `path` in one step.

    The name ends as `path` does, since Keras picks a file's format by its ending.

    Args:
        writer: Sets that name apart, if other processes may be replacing the same file.

    Raises:
        ProjectError: If the file cannot be written. `path` then keeps its old contents.
    """
    target = Path(path)
    partial = target.with_name(_PARTIAL + writer + target.name)
    try:
        yield partial
        if not os.path.lexists(partial):  # Of a multi-worker strategy, only the chief saves.
            return
        with partial.open("r+b") as written:
            os.fsync(written.fileno())
        partial.replace(target)
    except OSError as error:
        raise cannot_write(target, error) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def copy(source: StrPath, path: StrPath, writer: str = "") -> None:
    """Replaces `path` with a copy of a file, as `replacing` does."""
    with replacing(path, writer) as partial:
        partial.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, partial)


def scratch(folder: StrPath) -> Path:
    """Returns the name of a folder in another, for files that `remove_partial_files` deletes."""
    return Path(folder, f"{_PARTIAL}scratch")


def cannot_write(path: StrPath, error: OSError) -> ProjectError:
    """Returns the error for a failed write, with the remedy."""
    cause = os.strerror(error.errno) if error.errno else str(error)
    name = str(path).replace(os.sep + _PARTIAL, os.sep)
    return ProjectError(
        f"Cannot write {name}: {cause}. Make room on that disk, or make the directory writable, "
        "and run the search again: it resumes with every finished trial."
    )


def remove_partial_files(folder: StrPath) -> None:
    """Deletes what a killed process was writing in a folder."""
    shutil.rmtree(scratch(folder), ignore_errors=True)
    for leftover in Path(folder).glob(f"{_PARTIAL}*"):
        if not leftover.is_dir():
            leftover.unlink(missing_ok=True)


def read_tree(folder: Path, root: Path) -> dict[str, bytes]:
    """Returns the whole files below a folder, by their paths from `root`."""
    names = (path.relative_to(root) for path in folder.rglob("*") if path.is_file())
    whole = (name for name in names if not any(one.startswith(_PARTIAL) for one in name.parts))
    return {name.as_posix(): (root / name).read_bytes() for name in whole}


def write_tree(root: StrPath, contents: Mapping[str, bytes]) -> None:
    """Writes what `read_tree` has read, each file in one step."""
    for name, data in contents.items():
        with replacing(Path(root, name)) as partial:
            partial.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(data)


def write_json(path: StrPath, data: object) -> None:
    """Replaces `path` with `data` as JSON, unless that is what it holds."""
    text = json.dumps(data).encode()
    with contextlib.suppress(OSError):  # Reading costs far less than waiting for the disk.
        if Path(path).read_bytes() == text:
            return
    with replacing(path) as partial:
        partial.write_bytes(text)


@contextlib.contextmanager
def reading_json(path: StrPath, remedy: str) -> Iterator[dict[str, Any]]:
    """Yields the object in a JSON file, and blames the file if its contents make no sense.

    Raises:
        ProjectError: If the file cannot be read or parsed, or the block finds a field missing or
            of the wrong type. The message names the file and ends with `remedy`.
    """
    try:
        yield json.loads(Path(path).read_bytes())
    except OSError as error:
        raise ProjectError(f"Cannot read {path}: {error.strerror}. {remedy}") from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ProjectError(
            f"{path} is damaged ({type(error).__name__}: {error}). {remedy}"
        ) from error

"""Where tensors wait while they are offloaded: in the host's RAM, or in a file.

The file has no name, so no other user can open it, and it is gone however the process ends.
"""

import errno
import math
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from memtune.backends.steps import Steps, as_matrix
from memtune.budget.limits import Budget
from memtune.core.text import as_text
from memtune.core.units import MIB, format_size
from memtune.errors import BudgetError
from memtune.meters.machine import Machine

_IN_RAM = ("tmpfs", "ramfs")
_ADDED_AT_ONCE = MIB  # It stays in the processor's cache.
_REMEDY = "Set TMPDIR to a folder on a disk with enough room"


def is_in_ram(budget: Budget) -> bool:
    """Tells whether tensors are offloaded to RAM, which is if that is not what is limited."""
    return bool(budget.gpus) and not budget.ram_bytes


def room(budget: Budget) -> int:
    """Returns how many bytes can be offloaded."""
    if is_in_ram(budget):
        machine = Machine()
        return max(0, machine.free_bytes() - machine.spare_bytes)
    return shutil.disk_usage(folder).free if (folder := _folder()) else 0


def why_no_room(budget: Budget, size: int) -> str:
    """Says that so many bytes cannot be, and the remedy."""
    need, free = f"Offloading needs {format_size(size)}", format_size(room(budget))
    if is_in_ram(budget):
        return f"{need} of RAM, and {free} is free. Free some, or set max_ram_mb to use files."
    folder = _folder()
    fact = f"{as_text(folder)} has {free}" if folder else "every temporary folder is in RAM"
    return f"{need} of disk, and {fact}. {_REMEDY}."


def _folder() -> str | None:
    """Returns the first folder for temporary files that is on a disk."""
    kinds = {Path(one.mountpoint): one.fstype for one in psutil.disk_partitions(all=True)}
    for folder in (tempfile.gettempdir(), "/var/tmp", os.path.expanduser("~")):
        path = Path(folder).resolve()
        kind = next((kinds[one] for one in (path, *path.parents) if one in kinds), None)
        if kind not in _IN_RAM and os.access(path, os.W_OK):
            return folder
    return None


class Store:
    """Hands out blocks. The file's room is used again once all of them are gone."""

    def __init__(self, in_ram: bool) -> None:
        self._in_ram, self._lock = in_ram, threading.Lock()
        self._file: Any = None
        self._end = self._size = 0
        self._blocks: weakref.WeakSet[Block] = weakref.WeakSet()

    def block(self, shape: Sequence[int], dtype: Any) -> "Block":
        """Returns room for an array, whose values are not defined.

        Raises:
            BudgetError: If the disk is full.
        """
        if self._in_ram or np.dtype(dtype).kind in "OSU":
            return Block(shape, dtype, np.empty(shape, dtype))
        block = _FileBlock(shape, dtype, self, self._end if self._blocks else 0)
        self._end = block.offset + block.size
        self._reserve()
        self._blocks.add(block)
        return block

    def put(self, array: Any) -> "Block":
        """Returns a block with a copy of an array."""
        block = self.block(array.shape, array.dtype)
        block.write(array)
        return block

    def mapped(self, blocks: Sequence[Any]) -> list[Any]:
        """Returns arrays that are the file's own pages. Changes to them do not reach the file."""
        whole = np.memmap(self._file, np.uint8, "c", shape=self._size).view(np.ndarray)
        return [
            whole[one.offset :][: one.size].view(one.dtype).reshape(one.shape) for one in blocks
        ]

    def _reserve(self) -> None:
        if self._file is None:
            self._file = tempfile.TemporaryFile(buffering=0, dir=_folder())  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        if (more := self._end - self._size) <= 0:
            return
        try:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self._file.fileno(), self._size, more)
            else:
                self._file.truncate(self._end)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            message = f"The disk has no room to offload {format_size(self._end)}. {_REMEDY}."
            raise BudgetError(message) from error
        self._size = self._end

    def transfer(self, method: str, offset: int, array: Any) -> None:
        """Calls the file's "readinto" or "write" until all of a contiguous array is done."""
        rest = memoryview(array.reshape(-1).view(np.uint8))
        with self._lock:
            self._file.seek(offset)
            while rest:
                if not (count := getattr(self._file, method)(rest)):
                    raise OSError(errno.EIO, "The file of offloaded tensors has been cut short")
                rest = rest[count:]


class Block:
    """One array in a store. `rows` are those of `as_matrix`, and `None` is all of it."""

    def __init__(self, shape: Sequence[int], dtype: Any, array: Any = None) -> None:
        self.shape, self.dtype, self._array = tuple(shape), np.dtype(dtype), array
        self.size = math.prod(shape) * self.dtype.itemsize

    def _read_into(self, array: Any, start: int) -> None:
        array.reshape(-1)[:] = self._array.reshape(-1)[start : start + array.size]

    def _write_from(self, array: Any, start: int) -> None:
        self._array.reshape(-1)[start : start + array.size] = array.reshape(-1)

    def _start(self, rows: range | None) -> int:
        return rows.start * as_matrix(self.shape)[1] if rows else 0

    def _shape(self, rows: range | None) -> tuple[int, ...]:
        return (len(rows), as_matrix(self.shape)[1]) if rows else self.shape

    def array(self, rows: range | None = None) -> Any:
        """Returns a new NumPy array."""
        self._read_into(array := np.empty(self._shape(rows), self.dtype), self._start(rows))
        return array

    def tensor(self, steps: Steps, rows: range | None = None) -> Any:
        """Returns a new tensor."""
        start = self._start(rows)
        return steps.from_array(
            self._shape(rows), self.dtype, lambda array: self._read_into(array, start)
        )

    def write(self, array: Any, rows: range | None = None) -> None:
        """Replaces the values."""
        self._write_from(array, self._start(rows))

    def add(self, array: Any, rows: range | None = None) -> None:
        """Adds to the values."""
        flat, count = array.reshape(-1), _ADDED_AT_ONCE // self.dtype.itemsize
        room = np.empty(min(count, flat.size), self.dtype)
        for start in range(0, flat.size, count):
            part = flat[start : start + count]
            self._read_into(total := room[: part.size], self._start(rows) + start)
            self._write_from(np.add(total, part, out=total), self._start(rows) + start)


class _FileBlock(Block):
    def __init__(self, shape: Sequence[int], dtype: Any, store: Store, offset: int) -> None:
        super().__init__(shape, dtype)
        self._store, self.offset = store, -(-offset // 64) * 64

    def _read_into(self, array: Any, start: int) -> None:
        self._store.transfer("readinto", self.offset + start * self.dtype.itemsize, array)

    def _write_from(self, array: Any, start: int) -> None:
        at = self.offset + start * self.dtype.itemsize
        self._store.transfer("write", at, np.ascontiguousarray(array))


def pieces(shape: Sequence[int], size: int, most_bytes: int) -> Iterator[range | None]:
    """Divides an array of so many bytes into rows that are as alike as they can be."""
    if size <= most_bytes or not shape:
        yield None
        return
    length = as_matrix(shape)[0]
    count = math.ceil(length / math.ceil(size / most_bytes))
    yield from (range(at, min(at + count, length)) for at in range(0, length, count))

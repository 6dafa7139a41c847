"""Measures the shared memory that some processes have made, segment by segment.

A segment takes RAM whether or not any process has touched its pages, as when a worker has filled
it and sent it on. So its size comes from its file, and from the page tables only where it has none.
"""

import contextlib
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence

from memtune.meters import mappings
from memtune.meters.mappings import FileId
from memtune.meters.procfs import read_fields, read_text

INPUTS_NAME = "memtune-arrays"
"""The name of the segment that holds a search's arrays, which is the caller's and never counts."""

_FOLDER = "/dev/shm/"
_PATH = rf"/(?:dev/shm/|memfd:(?!{INPUTS_NAME})|dev/zero \(|SYSV)|\[anon_shmem:"
_IS_SEGMENT = re.compile(_PATH).match
_MAPPED = re.compile(rf"\n(\w+)-(\w+) \S+ (\w+) (\w+):(\w+) (\d+) +((?:{_PATH}).*)".encode())
_BLOCK_BYTES = 512
# The pause after looking for segments, as a multiple of the time that it took.
_PAUSE = 5


class SharedMemory:
    """Follows the segments that some processes have open or mapped, or have left under a name.

    Attributes:
        mappers: The processes that map a segment whose size only their page tables can tell.
    """

    def __init__(self) -> None:
        self.mappers: set[int] = set()
        self._sizes: dict[FileId, int] = {}
        self._at_start: dict[FileId, int] = {}
        self._unsized: set[FileId] = set()
        self._names: set[str] = set()
        self._older: dict[str, int] = {}
        self._resident: Mapping[int, int] = {}
        self._on_machine = self._freed = 0
        self._next_look = 0.0

    def count_from_now(self) -> None:
        """Leaves out what has been found so far, and the named segments that others have made."""
        self._at_start, self._names = dict(self._sizes), set()
        with contextlib.suppress(OSError), os.scandir(_FOLDER) as entries:
            self._older = {entry.name: entry.inode() for entry in entries}

    @property
    def held_bytes(self) -> int:
        """What the segments have taken since then."""
        grown = sum(max(0, size - self._at_start.get(one, 0)) for one, size in self._sizes.items())
        return max(0, grown - self._freed)

    def update(self, resident: Mapping[int, int], is_thorough: bool) -> bool:
        """Follows the segments. Returns whether the page tables of the `mappers` have news.

        Args:
            resident: How much shared memory each process has touched.
            is_thorough: If not, it looks only as often as is cheap. Meanwhile, whatever shared
                memory is freed on the machine is taken to have been theirs.
        """
        on_machine = read_fields("/proc/meminfo").get("Shmem", 0)
        self._freed = max(0, self._on_machine - on_machine)
        is_unchanged = (resident, on_machine) == (self._resident, self._on_machine)
        if is_unchanged or not (is_thorough or time.monotonic() >= self._next_look):
            return False
        began, before = time.thread_time(), self._resident
        self._resident, self._on_machine, self._freed = resident, on_machine, 0
        self._find(resident)
        self._next_look = time.monotonic() + _PAUSE * (time.thread_time() - began)
        return any(resident[pid] != before.get(pid) for pid in self.mappers)

    def _find(self, pids: Iterable[int]) -> None:
        sizes = dict(self._measure(self._names))
        unsized: dict[FileId, dict[int, int]] = {}
        for pid in pids:
            sizes.update(self._measure(_descriptors(pid)))
            for one, length, paths in _mapped(pid):
                if one not in sizes and not self._is_older(paths[0], one):
                    sizes.update(found for found in self._measure(paths) if found[0] == one)
                    lengths = unsized.setdefault(one, {})
                    lengths[pid] = max(length, lengths.get(pid, 0))
        self._unsized = unsized.keys() - sizes.keys()
        # A segment keeps its pages for as long as it exists, also when their writer has gone.
        self._sizes = sizes | {one: self._sizes.get(one, 0) for one in self._unsized}
        may_grow = (one for one in self._unsized if self._sizes[one] < max(unsized[one].values()))
        self.mappers = {pid for one in may_grow for pid in unsized[one]}
        self._names = set(filter(os.path.exists, self._names))

    def add_pages(
        self, tables: Mapping[int, Sequence[mappings.Mapping]], doubt: Mapping[int, int]
    ) -> None:
        """Sizes the segments that have no file to ask, from the page tables of the `mappers`.

        Args:
            doubt: By how much each one's shared memory changed while the tables were being read.
        """
        for segment in self._unsized:
            own = {pid: [one for one in tables[pid] if one.file == segment] for pid in tables}
            largest = max((one.resident for found in own.values() for one in found), default=0)
            shares = (sum(one.proportional for one in own[pid]) - doubt[pid] for pid in own)
            in_all = sum(max(0, share) for share in shares)
            self._sizes[segment] = max(self._sizes[segment], largest, in_all)

    def _measure(self, paths: Iterable[str]) -> Iterator[tuple[FileId, int]]:
        for path in list(paths):
            with contextlib.suppress(OSError):
                name = os.readlink(path) if path.startswith("/proc/") else path
                if not _IS_SEGMENT(name):
                    continue
                status = os.stat(path)
                one = status.st_dev, status.st_ino
                # Meanwhile, a descriptor may have been closed and given to another file.
                if (path == name or os.readlink(path) == name) and not self._is_older(name, one):
                    self._names |= {name} if name.startswith(_FOLDER) else set()
                    yield one, status.st_blocks * _BLOCK_BYTES

    def _is_older(self, name: str, one: FileId) -> bool:
        first, is_inside, _ = name.removeprefix(_FOLDER).partition("/")
        was_there = first in self._older if is_inside else self._older.get(first) == one[1]
        return was_there and one not in self._at_start


def _descriptors(pid: int) -> list[str]:
    with contextlib.suppress(OSError):
        return [f"/proc/{pid}/fd/{number}" for number in os.listdir(f"/proc/{pid}/fd")]
    return []


def _mapped(pid: int) -> Iterator[tuple[FileId, int, list[str]]]:
    """Yields each segment, its least length, its name, and a link that only root may follow."""
    for *span, major, minor, inode, name in _MAPPED.findall(read_text(f"/proc/{pid}/maps")):
        start, end, offset = (int(number, 16) for number in span)
        paths = [os.fsdecode(name), f"/proc/{pid}/map_files/{start:x}-{end:x}"]
        yield mappings.file_id(major, minor, inode), offset + end - start, paths

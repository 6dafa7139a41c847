"""Measures the RAM that a process and its descendants hold.

The figure is anonymous memory, resident or swapped out, plus shared memory that the process
created. File pages are left out: a forked process maps its libraries again as it touches them, and
the kernel can drop them at any time.
"""

import contextlib
import math
import os
import threading
import time
import weakref
from typing import NamedTuple, Protocol

import psutil

from memtune.meters.procfs import read_fields

FORK_SERVER_MODULE = "memtune.executors.fork_server"

_SCAN_SECONDS = 0.01
# Until it calls exec, a child of vfork shows its parent's memory, which would then count twice.
_FIRST_ROLLUP_SECONDS = 0.1
# Reading /proc/PID/smaps_rollup walks the page tables, and takes about 20 ms.
_ROLLUP_SECONDS = 1.0


class Reading(NamedTuple):
    """One process's memory, in bytes. `high_water` is the highest sum of the other three."""

    anonymous: int
    shared: int = 0
    files: int = 0
    high_water: int = 0


def read_process(pid: int) -> Reading | None:
    """Returns a process's memory, or `None` once it has ended."""
    status = read_fields(f"/proc/{pid}/status")
    if "RssAnon" in status:
        anonymous = status["RssAnon"] + status.get("VmSwap", 0)
        return Reading(anonymous, status["RssShmem"], status["RssFile"], status["VmHWM"])
    return _read_portably(pid)


def _read_portably(pid: int) -> Reading | None:
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        info = process.memory_info()
    except psutil.Error:
        return None
    # Windows reports private memory. Other systems report only the resident size.
    held: int = getattr(info, "private", info.rss)
    return Reading(held) if held else None


class OpenMeter(Protocol):
    """A meter that must read this process's high-water mark before anything resets it."""

    def sample(self) -> object:
        """Reads the process's memory."""


open_meters: "weakref.WeakSet[OpenMeter]" = weakref.WeakSet()


class HostMeter:
    """Measures a process and the children that it starts from now on.

    Args:
        pid: The process. Every figure counts from what it holds now.
        borrowed_bytes: Shared memory that the process maps but does not own, such as its inputs.
        older_children: Whether the growth of children that it already has counts too.

    Attributes:
        peak_bytes: The most that any sample found, or that the kernel saw between two samples.
    """

    def __init__(self, pid: int, borrowed_bytes: int = 0, older_children: bool = False) -> None:
        self.peak_bytes = 0
        self.pid = pid
        self._borrowed = borrowed_bytes
        self._last = read_process(pid) or Reading(0)
        self._baseline = self._owned(self._last)
        self._children: dict[int, _Child] = {}
        self._seen = set(psutil.pids())
        self._next_scan = 0.0
        self._held_before_discount: int | None = None
        self._lock = threading.RLock()
        for child in psutil.Process(pid).children(recursive=True) if older_children else ():
            if reading := read_process(child.pid):
                self._children[child.pid] = _Child(child.pid, reading, first_rollup=math.inf)
        if pid == os.getpid():
            open_meters.add(self)

    @property
    def children(self) -> list[int]:
        """The descendants that were alive at the last sample."""
        return list(self._children)

    def sample(self) -> int | None:
        """Updates the peak, and returns the bytes held now, or `None` if the process has ended."""
        with self._lock:
            children = self._sample_children()
            reading = read_process(self.pid)
            if reading is None:
                return None
            if self._held_before_discount is not None:
                self._baseline = self._owned(reading) - self._held_before_discount
                self._last = reading
            own = self._owned(reading) - self._baseline
            held = max(0, own) + children
            self.peak_bytes = max(self.peak_bytes, held, own + self._spike(reading))
            self._last = reading
            return held

    def discount(self, holds: bool) -> None:
        """While `holds` is true, memory that the process itself takes is not counted."""
        with self._lock:
            self.sample()
            self._held_before_discount = self._owned(self._last) - self._baseline if holds else None

    def _owned(self, reading: Reading) -> int:
        return reading.anonymous + max(0, reading.shared - self._borrowed)

    def _spike(self, now: Reading) -> int:
        """Returns how far above `now` the process went since the last sample, if that is known.

        The high-water mark includes file pages, so it says nothing when those have just shrunk.
        """
        last = self._last
        if now.high_water <= last.high_water or now.files < last.files or now.shared < last.shared:
            return 0
        return max(0, now.high_water - now.anonymous - now.shared - now.files)

    def _sample_children(self) -> int:
        now = time.monotonic()
        if now >= self._next_scan:
            self._next_scan = now + _SCAN_SECONDS
            self._find_children(now)
        total = 0
        for pid, child in list(self._children.items()):
            reading = read_process(pid)
            if reading is None:
                del self._children[pid]
            else:
                total += child.held(reading, now)
        return total

    def _find_children(self, now: float) -> None:
        alive = set(psutil.pids())
        for pid in sorted(alive - self._seen):
            if self._is_descendant(pid) and (reading := read_process(pid)):
                self._children[pid] = _Child(pid, reading, now + _FIRST_ROLLUP_SECONDS)
        self._seen = alive

    def _is_descendant(self, pid: int) -> bool:
        with contextlib.suppress(psutil.Error, OSError):
            parent = psutil.Process(pid).ppid()
            if parent == self.pid or parent in self._children:
                return True
            # An orphan has lost its parent, but not its process group.
            return hasattr(os, "getpgid") and os.getpgid(pid) == self.pid
        return False


class _Child:
    """Measures a descendant, without the pages that it shares with the process that forked it."""

    def __init__(self, pid: int, first: Reading, first_rollup: float) -> None:
        self._pid = pid
        self._inherited = first.anonymous
        self._next_rollup = first_rollup
        self._is_fork_server = _is_fork_server(pid)

    def held(self, reading: Reading, now: float) -> int:
        if now >= self._next_rollup:
            self._next_rollup = now + _ROLLUP_SECONDS
            self._inherited = self._read_inherited(reading)
            self._is_fork_server = _is_fork_server(self._pid)
        self._inherited = min(self._inherited, reading.anonymous)
        return 0 if self._is_fork_server else reading.anonymous - self._inherited

    def _read_inherited(self, reading: Reading) -> int:
        rollup = read_fields(f"/proc/{self._pid}/smaps_rollup")
        if "Pss_Anon" not in rollup:
            # On other systems than Linux, children are not forked and inherit no pages.
            return self._inherited if psutil.LINUX else 0
        # Private_Dirty includes shared-memory pages that no other process maps. A page that another
        # does map counts at most half in Pss_Shmem, which gives a lower bound for the former.
        private_shmem = max(0, 2 * rollup["Pss_Shmem"] - reading.shared)
        private = min(rollup["Pss_Anon"], rollup["Private_Dirty"] - private_shmem)
        return rollup["Anonymous"] - max(0, private)


def _is_fork_server(pid: int) -> bool:
    """Tells a fork server, which only holds imports and is not counted, from its forks."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        family = (process, psutil.Process(process.ppid()))
        own, parents = (FORK_SERVER_MODULE in " ".join(one.cmdline()) for one in family)
        return own and not parents
    return False


def reset_high_water() -> bool:
    """Lowers this process's high-water mark to its present size. Tells whether the kernel let it.

    Each meter in `open_meters` samples before and after, so that a nested block hides no spike.
    """
    _sample_all()
    try:
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")
    except OSError:
        return False
    _sample_all()
    return True


def _sample_all() -> None:
    for meter in list(open_meters):
        meter.sample()


# After a fork, the meters would still measure the parent, and their locks may be held.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=open_meters.clear)

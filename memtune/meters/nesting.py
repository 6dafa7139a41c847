"""Gives each of several nested blocks its own GPU peak.

An allocator records only one peak. So before a new block resets it, every open block reads it.
"""

import itertools
import threading
import weakref
from typing import NamedTuple, Protocol

from memtune.core.timeline import Reading


class GpuUse(NamedTuple):
    """The bytes that an allocator has in use on one GPU, and the most since its last reset."""

    current: int
    peak: int


class Program(NamedTuple):
    """The bytes that a compiler has planned for one call."""

    arguments: int
    temporary: int
    outputs: int


class Allocator(Protocol):
    """The part of a backend that reads and resets peaks."""

    can_reset_peaks: bool

    def gpu_use(self) -> list[GpuUse]:
        """Returns the memory in use on each GPU."""

    def reset_gpu_peaks(self) -> None:
        """Lowers each peak to what is in use now, if it can."""


_lock = threading.RLock()
_open: "weakref.WeakSet[GpuPeaks]" = weakref.WeakSet()


class GpuPeaks:
    """Records the peak on each GPU from now on, for as long as this object exists."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._peaks: list[int] = []
        self._earlier: list[int] = []
        self._scratch: list[int] = []
        self._programs: set[Program] = set()
        with _lock:
            self.restart()
            _open.add(self)

    def restart(self) -> tuple[int, ...]:
        """Returns the peaks so far, and forgets them."""
        with _lock:
            for other in list(_open):
                other.at_least()
            peaks, self._peaks = tuple(self._peaks), []
            self._allocator.reset_gpu_peaks()
            if not self._allocator.can_reset_peaks:
                self._earlier = [use.peak for use in self._allocator.gpu_use()]
            self._read()
            return peaks

    def at_least(self) -> tuple[int, ...]:
        """Returns the peaks. If an older, higher peak hides one, it gives the highest reading."""
        return self._read()

    def for_certain(self) -> tuple[int, ...]:
        """Returns the same, without anything that may yet turn out to be scratch memory."""
        return self._read()

    def leave_out_rise(self) -> None:
        """Takes any rise since the last reading for scratch memory, which hides the peak."""
        with _lock:
            known = itertools.zip_longest(self._peaks, self._earlier, fillvalue=0)
            pairs = zip(self._allocator.gpu_use(), known, strict=False)
            self._scratch = [use.peak * (use.peak > max(seen)) for use, seen in pairs]

    def expect(self, program: Program) -> None:
        """Takes note of a program that may be about to run, and may run again at any time."""
        with _lock:
            self._programs.add(program)
            self._read(program)

    def _read(self, about_to_run: Program | None = None) -> tuple[int, ...]:
        with _lock:
            uses = self._allocator.gpu_use()
            self._peaks += [0] * (len(uses) - len(self._peaks))
            earlier, scratch = ([*one, *[0] * len(uses)] for one in (self._earlier, self._scratch))
            for gpu, use in enumerate(uses):
                seen = use.peak if use.peak > earlier[gpu] else use.current
                if use.peak == scratch[gpu]:
                    # One that needs more than the peak has not run, as when a plan replaces it.
                    sizes = (
                        one.temporary + one.outputs * (one == about_to_run)
                        for one in self._programs
                        if sum(one) <= use.peak
                    )
                    seen = min(use.peak, use.current + max(sizes, default=0))
                self._peaks[gpu] = max(self._peaks[gpu], seen)
            return tuple(self._peaks)

    def exactly(self) -> tuple[int, ...]:
        """Returns the peaks, or an empty tuple if an older, higher peak hides any of them."""
        peaks = self.at_least()
        is_hidden = any(peak < old for peak, old in zip(peaks, self._earlier, strict=False))
        return () if is_hidden else peaks

    def added_to(self, reading: Reading) -> Reading:
        """Returns a reading with the figures of the fullest GPU."""
        in_use = max((use.current for use in self._allocator.gpu_use()), default=None)
        return reading._replace(gpu_bytes=in_use, peak_gpu_bytes=max(self.at_least(), default=None))

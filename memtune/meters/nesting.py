"""An allocator has one peak, and blocks that nest each want their own.

So before the peak is reset for a new block, every block that is open takes note of it.
"""

import itertools
import threading
import weakref
from typing import NamedTuple, Protocol


class GpuUse(NamedTuple):
    """The bytes that an allocator has in use on one GPU, and the most since its last reset."""

    current: int
    peak: int


class Allocator(Protocol):
    """A backend, as far as peaks go."""

    can_reset_peaks: bool

    def gpu_use(self) -> list[GpuUse]:
        """Reads each GPU."""

    def reset_gpu_peaks(self) -> None:
        """Lowers each peak to what is in use now, if it can."""


_turn = threading.RLock()
_open: "weakref.WeakSet[GpuPeaks]" = weakref.WeakSet()


class GpuPeaks:
    """The peak on each GPU from now on, for as long as this object lives."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._peaks: list[int] = []
        self._earlier: list[int] = []
        with _turn:
            for other in list(_open):
                other.at_least()
            allocator.reset_gpu_peaks()
            if not allocator.can_reset_peaks:
                self._earlier = [use.peak for use in allocator.gpu_use()]
            _open.add(self)
            self.at_least()

    def at_least(self) -> tuple[int, ...]:
        """Returns the peaks; where one from before still hides them, the most that was seen."""
        with _turn:
            uses = self._allocator.gpu_use()
            self._peaks += [0] * (len(uses) - len(self._peaks))
            earlier = itertools.chain(self._earlier, itertools.repeat(0))
            for gpu, (use, hiding) in enumerate(zip(uses, earlier, strict=False)):
                seen = use.peak if use.peak > hiding else use.current
                self._peaks[gpu] = max(self._peaks[gpu], seen)
            return tuple(self._peaks)

    def exactly(self) -> tuple[int, ...]:
        """Returns the peaks, or none if one from before still hides any of them."""
        peaks = self.at_least()
        is_hidden = any(peak < hiding for peak, hiding in zip(peaks, self._earlier, strict=False))
        return () if is_hidden else peaks

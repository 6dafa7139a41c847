"""The memory that a block of the caller's own code uses."""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from memtune import backends
from memtune.backends.base import Backend
from memtune.budget.limits import Budget
from memtune.core.timeline import Point
from memtune.core.units import format_size, to_mib
from memtune.meters import heap, host
from memtune.meters.nesting import GpuPeaks, GpuUse
from memtune.process.watchdog import Watchdog

if TYPE_CHECKING:
    import pandas as pd

_POINTS = 1000


class _InUse:
    """The allocator of whichever backend Keras has loaded, since a block may be the one to."""

    def __init__(self) -> None:
        self.backend: Backend | None = backends.loaded()
        self.can_reset_peaks = self.backend is None or self.backend.can_reset_peaks

    def gpu_use(self) -> list[GpuUse]:
        return self.backend.gpu_use() if self.backend else []

    def reset_gpu_peaks(self) -> None:
        if self.backend:
            self.backend.reset_gpu_peaks()

    def current_bytes(self) -> int | None:
        return max((use.current for use in self.gpu_use()), default=None)


class _Meters:
    """What follows a block while it runs."""

    def __init__(self) -> None:
        heap.trim()  # Or the block would be given freed memory that still counts as held.
        host.reset_high_water()
        self._allocator = _InUse()
        self._gpu_peaks = GpuPeaks(self._allocator)
        meter = host.HostMeter(os.getpid(), older_children=True)
        read_gpu = self._allocator.current_bytes
        self.watchdog = Watchdog(
            meter, Budget(), read_gpu=read_gpu, points=_POINTS, is_relaxed=True
        )

    def read(self) -> "_Figures":
        self._allocator.backend = backends.loaded()
        self.watchdog.sample()
        on_gpu = max(self._gpu_peaks.exactly(), default=None)
        return _Figures(on_gpu, self.watchdog.peak_bytes, self.watchdog.timeline.points)


class _Figures(NamedTuple):
    gpu_bytes: int | None
    ram_bytes: int
    points: tuple[Point, ...]


class Usage:
    """What a block has used: so far while it runs, and in all once it has ended."""

    def __init__(self) -> None:
        self._source: _Meters | _Figures = _Meters()

    def _read(self) -> _Figures:
        return self._source.read() if isinstance(self._source, _Meters) else self._source

    def close(self) -> None:
        """Ends the block. What is left is plain data."""
        if isinstance(meters := self._source, _Meters):
            meters.watchdog.finish()
            self._source = meters.read()

    @property
    def peak_gpu_mb(self) -> float | None:
        """The most that the allocator had in use on the fullest GPU, earlier tensors included.

        It is `None` without a GPU, and on JAX if the process has been higher before.
        """
        return to_mib(self._read().gpu_bytes)

    @property
    def peak_ram_mb(self) -> float:
        """The most host memory that the process and its children held, above that at entry."""
        return to_mib(self._read().ram_bytes)

    @property
    def timeline(self) -> "pd.DataFrame":
        """Samples of those two over time, in the columns `seconds`, `ram_mb` and `gpu_mb`."""
        import pandas as pd

        rows = [(at, to_mib(ram), to_mib(gpu)) for at, ram, gpu in self._read().points]
        return pd.DataFrame(rows, columns=["seconds", "ram_mb", "gpu_mb"], dtype=float)

    def __repr__(self) -> str:
        on_gpu, on_host, _ = self._read()
        gpu = "" if on_gpu is None else f"GPU {format_size(on_gpu)}, "
        return f"<peak {gpu}RAM {format_size(on_host)}>"


@contextlib.contextmanager
def track() -> Iterator[Usage]:
    """Measures a block. Blocks nest, also inside a trial, without spoiling each other's peaks.

    Example:
        ```python
        with memtune.track() as usage:
            model.fit(x, y)
        usage.peak_gpu_mb, usage.peak_ram_mb, usage.timeline
        ```
    """
    with contextlib.closing(Usage()) as usage:
        yield usage

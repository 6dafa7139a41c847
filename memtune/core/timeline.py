"""Memory over time, in a bounded number of points."""

from typing import NamedTuple


class Point(NamedTuple):
    """The most that was held from some moment until the next point, in bytes."""

    seconds: float
    ram_bytes: int
    gpu_bytes: int | None = None


class Reading(NamedTuple):
    """How long a task has run, the bytes that it holds now, and the most that it has held."""

    seconds: float | None = None
    ram_bytes: int | None = None
    peak_ram_bytes: int | None = None
    gpu_bytes: int | None = None
    peak_gpu_bytes: int | None = None


class Timeline:
    """Keeps at most `size` points. When they run out, neighbours merge into the higher of them."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._width = 0.01
        self._slots: dict[int, Point] = {}

    def add(self, point: Point) -> None:
        """Takes a sample, which is no earlier than the last."""
        while point.seconds >= self._width * self._size:
            self._width *= 2
            earlier, self._slots = self._slots, {}
            for one in earlier.values():
                self._merge(one)
        self._merge(point)

    def _merge(self, point: Point) -> None:
        slot = int(point.seconds / self._width)
        first = self._slots.get(slot, point)
        on_gpu = [size for size in (first.gpu_bytes, point.gpu_bytes) if size is not None]
        ram_bytes = max(first.ram_bytes, point.ram_bytes)
        self._slots[slot] = Point(round(first.seconds, 3), ram_bytes, max(on_gpu, default=None))

    @property
    def points(self) -> tuple[Point, ...]:
        """In order of time."""
        return tuple(self._slots.values())

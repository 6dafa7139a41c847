"""The clock of every time limit: that of one run, of a search, and of a search for a size."""

import math
import time
from dataclasses import dataclass

from memtune.core.result import Reason


class Clock:
    """Counts the seconds since it was made, less those for which it was paused.

    Attributes:
        limit: The seconds that are allowed, or `None`.
    """

    def __init__(self, limit: float | None = None) -> None:
        self.limit = limit
        # In one pair, since another thread reads them: the seconds so far, and since when.
        self._state: tuple[float, float | None] = 0.0, time.monotonic()
        self._reasons: set[str] = set()

    @property
    def seconds(self) -> float:
        """Those that it has counted."""
        counted, since = self._state
        return counted if since is None else counted + time.monotonic() - since

    @property
    def left(self) -> float:
        """The seconds until the limit; negative after it."""
        return (self.limit or math.inf) - self.seconds

    @property
    def deadline(self) -> float:
        """The `time.monotonic()` of the limit, if the clock is not paused again."""
        return time.monotonic() + self.left

    def pause(self, reason: str, holds: bool) -> None:
        """Stops the clock for as long as any reason holds."""
        self._reasons = self._reasons | {reason} if holds else self._reasons - {reason}
        self._state = self.seconds, None if self._reasons else time.monotonic()


@dataclass(frozen=True)
class TimeLimit:
    """When one run must end.

    Attributes:
        seconds: For how long it may work, by its own clock.
        deadline: That of the clock of the search that it belongs to.
    """

    seconds: float | None = None
    deadline: float = math.inf

    def breach(self, worked: float, waiting: float = 0.0) -> Reason | None:
        """Tells which limit a run is past with so many seconds of work, so many from now."""
        if worked > (self.seconds or math.inf):
            return Reason.TIMEOUT
        return Reason.DEADLINE if time.monotonic() + waiting > self.deadline else None

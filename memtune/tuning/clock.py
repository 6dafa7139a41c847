"""The time of one call of `search`."""

import math
import time
from collections.abc import Collection

from memtune.core.result import TrialResult

GRACE_SECONDS = 2.0
"""How long past the limit a trial may take to end by itself, before its process is killed."""


class SearchClock:
    """Runs from now.

    Attributes:
        limit: The seconds that the search may take, or `None`.
        deadline: The `time.monotonic()` at which they are over.
        fastest_epoch: The least time that any trial has needed to finish its first epoch.
        has_allowed_trial: Whether any trial was given time.
        has_cut_search: Whether a trial was refused, or given up, for want of time.
    """

    def __init__(self, limit: float | None = None) -> None:
        self._began = time.monotonic()
        self._earlier = 0.0
        self.limit = limit
        self.deadline = self._began + (limit or math.inf)
        self.fastest_epoch: float | None = None
        self.has_allowed_trial = self.has_cut_search = False

    def continue_from(self, records: Collection[TrialResult]) -> None:
        """Takes note of how long the project's earlier searches took."""
        latest = max((one.search_seconds or 0 for one in records), default=0)
        self._earlier = latest or sum(one.seconds or 0 for one in records)

    @property
    def search_seconds(self) -> float:
        """For how long the project has been searched, without the pauses between searches."""
        return round(self._earlier + time.monotonic() - self._began, 3)

    @property
    def left(self) -> float:
        """The seconds until the deadline; negative after it."""
        return self.deadline - time.monotonic()

    def note_first_epoch(self, seconds: float | None) -> None:
        """Takes note of how long a trial took to have something to keep."""
        if seconds is not None:
            self.fastest_epoch = min(seconds, self.fastest_epoch or seconds)

    def allows_trial(self) -> bool:
        """Tells whether another trial might finish an epoch."""
        is_allowed = self.left > (self.fastest_epoch or 0)
        self.has_allowed_trial |= is_allowed
        self.has_cut_search |= not is_allowed
        return is_allowed

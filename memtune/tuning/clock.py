"""The time of one call of `search`."""

from collections.abc import Collection

from memtune.core.clock import Clock
from memtune.core.result import TrialResult

GRACE_SECONDS = 2.0
"""How long past the limit a trial may take to end by itself, before its process is killed."""


class SearchClock(Clock):
    """Also knows whether there is time for another trial.

    Attributes:
        fastest_epoch: The least time that any trial has needed to finish its first epoch.
        has_allowed_trial: Whether any trial was given time.
        has_cut_search: Whether a trial was refused, or given up, for want of time.
    """

    def __init__(self, limit: float | None = None) -> None:
        super().__init__(limit)
        self._earlier = 0.0
        self.fastest_epoch: float | None = None
        self.has_allowed_trial = self.has_cut_search = False

    def continue_from(self, records: Collection[TrialResult]) -> None:
        """Takes note of how long the project's earlier searches took."""
        self._earlier = max((one.search_seconds or 0 for one in records), default=0)

    @property
    def search_seconds(self) -> float:
        """For how long the project has been searched, without the pauses between searches."""
        return round(self._earlier + self.seconds, 3)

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

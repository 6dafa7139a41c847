"""A task that has been started."""

from collections.abc import Callable

from memtune.core.budget import Budget
from memtune.executors.diagnosis import Outcome


class Run:
    """By itself, a run that has no process of its own.

    Attributes:
        outcome: Once it has ended.
        on_arrival: Is told the limits whenever the run starts, or starts over, on another machine.
    """

    outcome: Outcome | None = None
    on_arrival: Callable[[Budget], None] = staticmethod(lambda budget: None)

    def close(self) -> None:
        """Ends the run if it has not ended, with no outcome."""

    @property
    def pids(self) -> list[int]:
        """Its processes."""
        return []

    @property
    def held_bytes(self) -> int | None:
        """The host memory that it holds now, once that is being measured."""
        return None

    def pause_clock(self, reason: str, holds: bool) -> None:
        """Keeps the time for which it is made to wait out of its seconds and its time limit."""

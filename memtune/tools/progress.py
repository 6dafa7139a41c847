"""The runs of a search for a size: what each tried, and the time that is left for the rest."""

import sys
import warnings

import keras

from memtune.budget.limits import Budget
from memtune.core.arguments import parse_seconds
from memtune.core.clock import Clock, TimeLimit
from memtune.core.result import Reason
from memtune.errors import ArgumentError, TimeLimitError
from memtune.executors.diagnosis import Outcome
from memtune.process.task import Task
from memtune.tools import fresh_process


class OutOfTime(Exception):
    """`search_timeout` has passed."""


class Progress:
    """Makes the runs of one call, from now until its `search_timeout`.

    Args:
        name: The function that the user called.

    Raises:
        ArgumentError: If `verbose` or `search_timeout` is wrong.
    """

    def __init__(self, name: str, verbose: object, search_timeout: object) -> None:
        self._name = name
        self._is_shown = _parse_verbose(verbose)
        self.clock = Clock(parse_seconds("search_timeout", search_timeout))

    def say(self, text: str) -> None:
        """Prints a line of progress."""
        if self._is_shown:
            print(f"{self._name} [{self.clock.seconds:3.0f} s] {text}", file=sys.stderr, flush=True)

    def probe(self, task: Task, budget: Budget, seconds: float | None = None) -> Outcome:
        """Runs a task as `fresh_process.probe` does, for at most the time that is left.

        Raises:
            OutOfTime: If that was too little.
        """
        if self.clock.left > 0:
            outcome = fresh_process.probe(task, budget, TimeLimit(seconds, self.clock.deadline))
            if outcome.result.reason is not Reason.DEADLINE:
                return outcome
        raise OutOfTime

    def warn_of_early_end(self, best: str) -> None:
        """Says that the answer is only the best so far, which the sentence `best` describes."""
        warnings.warn(f"{self._ended()}. {best}", stacklevel=3)

    def no_answer(self, before: str, otherwise: str = "") -> TimeLimitError:
        """Returns the error for time that ran out before anything was known to work."""
        return TimeLimitError(f"{self._ended()}, before {before}. Raise search_timeout{otherwise}.")

    def _ended(self) -> str:
        return f"{self._name} ended at its search_timeout of {self.clock.limit:g} s"


def _parse_verbose(value: object) -> bool:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return bool(keras.config.is_interactive_logging_enabled())
    if value in (0, 1, 2):
        return bool(value)
    raise ArgumentError(f'verbose takes 0 for silence, or 1, 2 or "auto"; got {value!r}.')

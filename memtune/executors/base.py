"""The interface of all that can run a task under a budget."""

import abc
import contextlib
from collections.abc import Callable
from typing import Self

from memtune.budget.limits import Budget
from memtune.core.result import TrialResult
from memtune.executors.diagnosis import Outcome
from memtune.executors.retry import Attempt
from memtune.process.task import Task

OnStart = Callable[[Budget], None]
"""Is told the budget that applies, just before a task starts and again if it must start over."""


class Run(abc.ABC):
    """A task that an executor has accepted.

    Attributes:
        outcome: How it ended, once it has.
    """

    outcome: Outcome | None = None

    @abc.abstractmethod
    def close(self) -> None:
        """Ends the run if it has not ended, with no outcome."""

    def may_allocate(self, predicted: TrialResult) -> bool:
        """Tells whether the memory that a started task is predicted to need is free for it yet."""
        return True

    def may_time(self) -> bool:
        """Tells whether no other run will compute beside a timed task, from now until it ends."""
        return True


class Executor(abc.ABC):
    """Runs tasks under one budget. Everything happens in the thread that calls `wait`.

    However a task or its process ends, that is an outcome and not an error.

    Attributes:
        budget: What each task may take. On a cluster, each node works out its own.
        seconds: For how long each may work.
        slots: How many tasks it can run at once.
    """

    budget: Budget
    seconds: float | None
    slots = 1

    @property
    def is_parallel(self) -> bool:
        """Whether tasks must be independent of each other, since others may run meanwhile."""
        return self.slots > 1

    @property
    def has_gpus(self) -> bool:
        """Whether tasks get a GPU."""
        return bool(self.budget.gpus)

    @abc.abstractmethod
    def check(self, task: Task) -> None:
        """Raises `TransferError` if a task cannot be sent to where it would run."""

    @abc.abstractmethod
    def submit(self, task: Task, attempt: Attempt, on_start: OnStart) -> Run:
        """Queues a task, which `wait` then starts and takes to its outcome."""

    @abc.abstractmethod
    def wait(self) -> None:
        """Waits a moment for news of any run, and acts on all that there is.

        Raises:
            MemtuneError: If a task could not be started, for a reason other than memory.
        """

    @abc.abstractmethod
    def close(self) -> None:
        """Frees all that it holds for its tasks."""

    def run(self, task: Task, attempt: Attempt | None = None) -> Outcome:
        """Runs one task to its end."""
        with contextlib.closing(self.submit(task, attempt or Attempt(), lambda _: None)) as run:
            while run.outcome is None:
                self.wait()
            return run.outcome

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

"""One task in a fresh process, for a caller that has no search to keep an executor open."""

import dataclasses
import random
import sys

import numpy as np

from memtune import backends
from memtune.budget.limits import Budget
from memtune.core.clock import TimeLimit
from memtune.executors import retry
from memtune.executors.diagnosis import Outcome
from memtune.executors.local import LocalExecutor
from memtune.process.launcher import shared_launcher
from memtune.process.task import Task

# Such calls come in loops, and a new fork server costs seconds.
_WARM_SECONDS = 60.0
_NO_LIMIT = TimeLimit()


def run(task: Task, budget: Budget, time: TimeLimit = _NO_LIMIT) -> Outcome:
    """Runs a task. Its seeds are drawn from this process's random generators."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    # If another process has taken the memory, the user is there to read the error.
    attempt = retry.Attempt(crowded_retries=0, deadline=time.deadline)
    while True:
        with LocalExecutor(backends.current(), budget, time.seconds) as executor:
            try:
                outcome = executor.run(task, attempt)
            finally:
                shared_launcher().linger(_WARM_SECONDS)
        if task.is_probe:  # Its answer must hold in the user's own process, which autotunes.
            outcome = dataclasses.replace(outcome, may_be_scratch=False)
        if (again := retry.next_attempt(attempt, outcome)) is None:
            return outcome
        if not task.is_probe:
            print(f"memtune: The function {retry.explain(attempt, again)}", file=sys.stderr)
        attempt = again
        random.setstate(python_state)  # So that the second run gets the seeds of the first.
        np.random.set_state(numpy_state)


def probe(task: Task, budget: Budget, time: TimeLimit = _NO_LIMIT) -> Outcome:
    """Runs a task that only asks a question, and so leaves those generators as they were."""
    return run(dataclasses.replace(task, is_probe=True), budget, time)

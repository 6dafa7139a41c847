"""One task in a fresh process, for a caller that has no search to keep an executor open."""

import dataclasses
import math
import random
import sys
import time

import numpy as np

from memtune import backends
from memtune.budget.limits import Budget
from memtune.executors import retry
from memtune.executors.diagnosis import Outcome
from memtune.executors.local import LocalExecutor
from memtune.process.launcher import shared_launcher
from memtune.process.task import Task

# Such calls come in loops, and a new fork server costs seconds.
_WARM_SECONDS = 60.0
_SHORTEST_SECONDS = 0.001


def run(task: Task, budget: Budget, deadline: float = math.inf) -> Outcome:
    """Runs a task. Its seeds are drawn from this process's random generators.

    Args:
        deadline: By `time.monotonic`. Unlike the time limit, it holds for a second run too.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()
    attempt = retry.Attempt(crowded_retries=0)  # The user is there to read the error.
    while True:
        with LocalExecutor(backends.current(), _until(deadline, budget)) as executor:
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


def probe(task: Task, budget: Budget, deadline: float = math.inf) -> Outcome:
    """Runs a task that only asks a question, and so leaves those generators as they were."""
    return run(dataclasses.replace(task, is_probe=True), budget, deadline)


def _until(deadline: float, budget: Budget) -> Budget:
    left = max(deadline - time.monotonic(), _SHORTEST_SECONDS)
    is_sooner = left < (budget.seconds or math.inf)
    return dataclasses.replace(budget, seconds=left) if is_sooner else budget

"""One task in a fresh process, for a caller that has no search to keep a runner open."""

import contextlib
import dataclasses
import math
import random
import sys
import time

import numpy as np

from memtune import backends
from memtune.core.budget import Budget
from memtune.executors.diagnosis import RUNS_AGAIN_RESERVED, Outcome
from memtune.executors.local import ProcessRunner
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
    with contextlib.closing(ProcessRunner(backends.current())) as runner:
        try:
            outcome = runner.run(task, _until(deadline, budget))
            if not outcome.may_fit_reserved:
                return outcome
            if not task.is_probe:
                print(f"memtune: The function {RUNS_AGAIN_RESERVED}", file=sys.stderr)
            random.setstate(python_state)  # So that the second run gets the seeds of the first.
            np.random.set_state(numpy_state)
            return runner.run(task, _until(deadline, dataclasses.replace(budget, reserve=True)))
        finally:
            shared_launcher().linger(_WARM_SECONDS)


def probe(task: Task, budget: Budget, deadline: float = math.inf) -> Outcome:
    """Runs a task that only asks a question, and so leaves those generators as they were."""
    return run(dataclasses.replace(task, is_probe=True), budget, deadline)


def _until(deadline: float, budget: Budget) -> Budget:
    left = max(deadline - time.monotonic(), _SHORTEST_SECONDS)
    is_sooner = left < (budget.seconds or math.inf)
    return dataclasses.replace(budget, seconds=left) if is_sooner else budget

"""One task in a fresh process, for a caller that has no search to keep a runner open."""

import contextlib
import random

import numpy as np

from memtune import backends
from memtune.isolation.launcher import shared_launcher
from memtune.isolation.limits import Limits
from memtune.isolation.payload import Task
from memtune.isolation.process import ProcessRunner
from memtune.isolation.verdict import Outcome

# Such calls come in loops, and a new template costs seconds.
_WARM_SECONDS = 60.0


def run(task: Task, limits: Limits) -> Outcome:
    """Runs a task. Its seeds are drawn from this process's random generators."""
    with contextlib.closing(ProcessRunner(backends.current())) as runner:
        try:
            return runner.run(task, limits)
        finally:
            shared_launcher().linger(_WARM_SECONDS)


def probe(task: Task, limits: Limits) -> Outcome:
    """Runs a task that only asks a question, and so leaves those generators as they were."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        return run(task, limits)

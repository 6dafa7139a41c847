"""Whether a run that has ended is repeated, and how.

A trial that has failed is retried by keras-tuner's own rule, `max_retries_per_trial`.
"""

import dataclasses
import math
from dataclasses import dataclass

from memtune.budget.limits import LEANER, Budget
from memtune.core.clock import TimeLimit
from memtune.core.result import Reason
from memtune.executors.diagnosis import Outcome
from memtune.process.task import Place

# The time that another program gets to finish in, after it has taken a trial's memory.
_NEIGHBOUR_SECONDS = 2.0
# After this many deaths of the whole search, a trial runs alone, so that no other is blamed.
_SUSPECT_RUNS = 2


@dataclass(frozen=True)
class Attempt:
    """How to run a task this time.

    Attributes:
        reserve: Whether it takes its GPU memory in one piece, whatever the budget says.
        autotunes: See `Place`.
        own_gpu: Whether no other trial may share its GPU meanwhile; `own_ram` likewise.
        delay: The seconds to wait first.
        crowded_retries: How often it may yet run again because another process took its memory.
        lost_retries: How often it may yet run again because its node was lost.
        aim: The share of the budget that its plan may take, if an earlier plan took too much.
        leaner_retries: How often it may yet run again for that reason.
        deadline: See `TimeLimit`.
    """

    reserve: bool = False
    autotunes: bool = True
    own_gpu: bool = False
    own_ram: bool = False
    delay: float = 0.0
    crowded_retries: int = 1
    lost_retries: int = 3
    aim: float | None = None
    leaner_retries: int = 2
    deadline: float = math.inf

    def place(self, budget: Budget, seconds: float | None, threads: int | None = None) -> Place:
        """Returns where this attempt runs, with a budget and a time limit of its own."""
        budget = dataclasses.replace(budget, reserve=budget.reserve or self.reserve)
        return Place(budget, TimeLimit(seconds, self.deadline), threads, self.autotunes)


def first_attempt(unfinished_runs: int) -> Attempt:
    """Returns how to run a trial during which the whole search has died so many times."""
    is_suspect = unfinished_runs >= _SUSPECT_RUNS
    return Attempt(own_gpu=is_suspect, own_ram=is_suspect)


def next_attempt(attempt: Attempt, outcome: Outcome) -> Attempt | None:
    """Returns how to run a task again, or `None` if its outcome is final."""
    attempt = dataclasses.replace(attempt, delay=0.0)
    if outcome.is_lost and attempt.lost_retries:
        return dataclasses.replace(attempt, lost_retries=attempt.lost_retries - 1)
    ran_out = outcome.result.reason is Reason.OUT_OF_MEMORY
    was_crowded = outcome.result.crowded_out or (ran_out and outcome.ran_beside_others)
    if was_crowded and attempt.crowded_retries:
        return dataclasses.replace(
            attempt,
            own_gpu=True,
            own_ram=not outcome.gpu_ran_out,
            delay=0.0 if outcome.ran_beside_others else _NEIGHBOUR_SECONDS,
            crowded_retries=attempt.crowded_retries - 1,
        )
    if outcome.may_fit_reserved and not attempt.reserve:
        return dataclasses.replace(attempt, reserve=True, own_ram=False)
    was_too_large = ran_out or outcome.result.reason is Reason.OVER_BUDGET
    if was_too_large and outcome.planned_share and attempt.leaner_retries:
        aim = LEANER * outcome.planned_share
        return dataclasses.replace(attempt, aim=aim, leaner_retries=attempt.leaner_retries - 1)
    if outcome.may_be_scratch and attempt.autotunes:
        return dataclasses.replace(attempt, autotunes=False)
    return None


def explain(before: Attempt, after: Attempt) -> str | None:
    """Ends the sentence that tells the user of another run, unless it is no different to them."""
    if before.autotunes and not after.autotunes:
        return (
            "was refused GPU memory, which autotuning may have asked for. It runs once more "
            "without autotuning, and so may be slower."
        )
    if after.reserve and not before.reserve:
        return (
            "was refused GPU memory, which may only have been fragmented. It runs once more, with "
            "the memory reserved in one piece."
        )
    if after.aim != before.aim:
        return "needed more memory than was predicted. It runs again, with a leaner plan."
    return None

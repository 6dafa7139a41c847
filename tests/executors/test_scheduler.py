"""The scheduler, over random machines and needs."""

from dataclasses import dataclass

from hypothesis import given, settings
from hypothesis import strategies as st

from memtune.executors.scheduler import Scheduler, Ticket

SIZES = st.integers(0, 130)
NEEDS = st.tuples(SIZES, SIZES)


@dataclass
class Job:
    """It asks for each of `needs` in turn, a GPU's and the host's, and holds each for a while."""

    needs: list
    ticks: int
    alone: set
    ticket: Ticket = None
    left: int = 0
    stage: int = 0


JOBS = st.builds(
    Job, st.lists(NEEDS, min_size=1, max_size=3), st.integers(1, 4), st.sets(st.integers(0, 8))
)


@settings(max_examples=300)
@given(
    gpus=st.lists(st.integers(1, 100), max_size=8),
    host=st.integers(1, 400),
    spread=st.booleans(),
    slots=st.integers(1, 12),
    jobs=st.lists(JOBS, min_size=1, max_size=25),
)
def test_it_never_promises_more_than_there_is_and_every_trial_finishes(
    gpus, host, spread, slots, jobs
):
    capacity, scheduler = [*gpus, host], Scheduler(len(gpus), spread)

    def sizes(job):
        on_gpu, on_host = job.needs[job.stage]
        return [on_gpu] * len(gpus) + [on_host]

    waiting, active = list(jobs), []
    for _ in range(20 * sum(job.ticks * len(job.needs) for job in jobs)):
        while waiting and len(active) < slots:
            active.append(job := waiting.pop(0))
            job.ticket, job.left = scheduler.enter(sizes(job), job.alone), job.ticks
        for ticket in scheduler.admit(capacity):  # It starts again, knowing its need by now.
            assert ticket.wanted is not None or ticket.promised

        for pool, size in enumerate(capacity):
            here = [job for job in active if pool in job.ticket.promised]
            assert sum(job.ticket.promised[pool] for job in here) <= size
            assert len(here) == 1 or not any(pool in job.alone for job in here)
        running = [job for job in active if job.ticket.wanted is None]
        assert running, "every trial is waiting"
        for job in running:
            assert len(job.ticket.promised) == 1 + (len(gpus) if spread else bool(gpus))
            for pool, size in job.ticket.promised.items():
                assert size == min(sizes(job)[pool], capacity[pool])
            job.left -= 1
            if job.left == 0 and job.stage + 1 < len(job.needs):
                job.stage, job.left = job.stage + 1, job.ticks
                scheduler.ask(job.ticket, sizes(job))
            elif job.left == 0:
                scheduler.leave(job.ticket)
                active = [other for other in active if other is not job]
        if not waiting and not active:
            break
    assert (waiting, active) == ([], [])


def test_small_trials_do_not_pass_a_large_one_that_waits():
    scheduler = Scheduler(0)
    first, large, small = (scheduler.enter([size]) for size in (30, 90, 30))
    scheduler.admit([100])
    assert [bool(one.promised) for one in (first, large, small)] == [True, False, False]
    scheduler.leave(first)
    scheduler.admit([100])
    assert (large.promised, small.promised) == ({0: 90}, {})


def test_trials_spread_over_the_gpus_before_they_share_one():
    scheduler = Scheduler(2)
    tickets = [scheduler.enter([40, 40, 1]) for _ in range(5)]
    scheduler.admit([100, 100, 100])
    assert [list(one.promised) for one in tickets] == [[0, 2], [1, 2], [0, 2], [1, 2], []]


def test_a_trial_waits_for_the_only_gpu_that_is_large_enough():
    scheduler = Scheduler(2)
    first, second = (scheduler.enter([60, 60, 1]) for _ in range(2))
    scheduler.admit([50, 100, 100])
    assert (list(first.promised), second.promised) == ([1, 2], {})


def test_of_two_that_wait_for_each_others_memory_the_later_gives_way():
    scheduler = Scheduler(0)
    first, second = scheduler.enter([20]), scheduler.enter([20])
    scheduler.admit([100])
    for ticket in (first, second):
        scheduler.ask(ticket, [90])
    assert scheduler.admit([100]) == [second]
    assert (first.promised, second.promised) == ({0: 90}, {})

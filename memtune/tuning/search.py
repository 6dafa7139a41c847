"""keras-tuner's search loop, for one trial at a time or several.

Everything here happens in the caller's own thread, so the oracle and the user's hooks never see two
calls at once. A *slot* stands to the oracle as one of keras-tuner's workers does.
"""

import contextlib
import dataclasses
import sys
import time
from dataclasses import dataclass
from typing import Any

import keras_tuner

from memtune.compat.tuner_hooks import Trial, TrialStatus
from memtune.core.result import Reason, TrialResult
from memtune.executors.admission import Admission
from memtune.executors.diagnosis import RUNS_AGAIN_RESERVED
from memtune.executors.scheduler import Ticket
from memtune.meters.machine import usable_cores
from memtune.tuning.attempt import Attempt
from memtune.tuning.conductor import Conductor

# What a neighbour gets to finish in, before a trial that it crowded out runs once more.
_NEIGHBOUR_SECONDS = 2.0
_IDLE_SECONDS = 0.2
# After this many deaths of the whole search, a trial runs alone, so that only the guilty is blamed.
_SUSPECT_RUNS = 2


@dataclass
class _Slot:
    """A place for one trial at a time.

    Attributes:
        ask_at: When to ask the oracle for a trial; `None` if it has none until another has ended.
        ticket: The trial's claim on memory, if there are other slots.
        is_second_try: Whether the trial has been run again because others crowded it out.
        reserves: Whether it is being run again with its GPU memory reserved.
    """

    tuner_id: str
    ask_at: float | None = 0.0
    trial: Trial | None = None
    start_at: float = 0.0
    ticket: Ticket | None = None
    attempt: Attempt | None = None
    is_second_try: bool = False
    reserves: bool = False


class Search:
    """One call of `search`."""

    def __init__(
        self,
        tuner: keras_tuner.Tuner,
        conductor: Conductor,
        slots: int,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self._tuner, self._conductor = tuner, conductor
        self._arguments = {"args": args, "kwargs": kwargs}
        names = [tuner.tuner_id, *(f"{tuner.tuner_id}-{number}" for number in range(1, slots))]
        self._slots = [_Slot(name) for name in names]
        self._admission = None
        if slots > 1 and conductor.trains_here:
            budget = dataclasses.replace(conductor.budget, threads=max(1, usable_cores() // slots))
            self._admission = Admission(budget, slots, tuner.distribution_strategy is not None)

    def run(self) -> None:
        """Runs trials until the oracle has no more."""
        self._tuner.on_search_begin()
        try:
            while any(slot.trial or slot.ask_at is not None for slot in self._slots):
                for slot in self._slots:
                    self._ask(slot)
                self._admit()
                for slot in self._slots:
                    self._start(slot)
                if any(slot.trial or slot.ask_at for slot in self._slots):
                    self._conductor.runner.serve()
                for slot in self._slots:
                    self._end(slot)
        finally:
            with contextlib.ExitStack() as all_of_them:
                for slot in self._slots:
                    if slot.attempt:
                        all_of_them.callback(slot.attempt.abandon)
        self._tuner.on_search_end()

    def _ask(self, slot: _Slot) -> None:
        if slot.trial or slot.ask_at is None or time.monotonic() < slot.ask_at:
            return
        self._tuner.pre_create_trial()
        trial = self._tuner.oracle.create_trial(slot.tuner_id)
        if trial.status == TrialStatus.STOPPED:
            slot.ask_at = None
        elif trial.status == TrialStatus.IDLE:
            slot.ask_at = time.monotonic() + _IDLE_SECONDS
        else:
            self._tuner.on_trial_begin(trial)
            slot.trial, slot.is_second_try, slot.reserves = trial, False, False
            records = getattr(self._tuner.oracle, "memory_records", {})
            deaths = records.get(trial.trial_id, TrialResult()).unfinished_runs
            is_suspect = deaths >= _SUSPECT_RUNS
            self._queue(slot, own_gpu=is_suspect, own_host=is_suspect)

    def _queue(self, slot: _Slot, own_gpu: bool, own_host: bool) -> None:
        if self._admission:
            slot.ticket = self._admission.enter(own_gpu, own_host, slot.reserves)

    def _admit(self) -> None:
        if not self._admission:
            return
        started = {slot.ticket: slot for slot in self._slots if slot.ticket and slot.attempt}
        runs = {
            key: one.attempt.run for key, one in started.items() if one.attempt and one.attempt.run
        }
        for ticket in self._admission.admit(runs):
            attempt, started[ticket].attempt = started[ticket].attempt, None
            assert attempt is not None
            attempt.abandon()

    def _start(self, slot: _Slot) -> None:
        trial, ticket, admission = slot.trial, slot.ticket, self._admission
        if not trial or slot.attempt or time.monotonic() < slot.start_at:
            return
        if ticket and ticket.wanted is not None:
            return
        budget = admission.budget_for(ticket) if admission and ticket else self._conductor.budget
        budget = dataclasses.replace(budget, reserve=True) if slot.reserves else budget
        attempt = slot.attempt = Attempt(self._tuner, trial, budget, self._conductor.calibration)
        if admission and ticket:
            attempt.desk.doorman = _Doorman(admission, attempt, ticket).may_go_on
        self._conductor.start(self._tuner, attempt, is_parallel=bool(ticket), **self._arguments)

    def _end(self, slot: _Slot) -> None:
        attempt, ticket = slot.attempt, slot.ticket
        if not attempt or not (outcome := attempt.outcome):
            return
        record = attempt.record(outcome)
        slot.attempt = slot.ticket = None
        if self._admission and ticket:
            self._admission.leave(ticket, record)
        is_parallel = bool(ticket and ticket.ran_beside_others)
        was_crowded = record.crowded_out or (is_parallel and record.reason is Reason.OUT_OF_MEMORY)
        if was_crowded and not slot.is_second_try:
            attempt.abandon()
            slot.is_second_try = True
            slot.start_at = time.monotonic() + _NEIGHBOUR_SECONDS * (not is_parallel)
            self._queue(slot, own_gpu=True, own_host=not outcome.gpu_ran_out)
            return
        # The caller's own allocator has started, and cannot be made to reserve.
        if outcome.may_fit_reserved and not self._conductor.runner.in_caller:
            attempt.abandon()
            slot.reserves = True
            trial_id = attempt.trial.trial_id
            print(f"memtune: Trial {trial_id} {RUNS_AGAIN_RESERVED}", file=sys.stderr)
            self._queue(slot, own_gpu=slot.is_second_try, own_host=False)
            return
        attempt.conclude(record, outcome.error)
        slot.trial = None
        for other in self._slots:  # A pruned trial makes room for one more.
            other.ask_at = 0.0
        self._tuner.on_trial_end(attempt.trial)


class _Doorman:
    """Answers a trial that is about to take memory, and stops its clock while it waits."""

    def __init__(self, admission: Admission, attempt: Attempt, ticket: Ticket) -> None:
        self._admission, self._attempt, self._ticket = admission, attempt, ticket
        self._estimates_seen: int | None = None

    def may_go_on(self) -> bool:
        attempt = self._attempt
        if self._estimates_seen != len(attempt.desk.estimates):
            self._estimates_seen = len(attempt.desk.estimates)
            self._admission.ask(self._ticket, attempt.foreseen(attempt.budget.blank_result()))
        is_waiting = self._ticket.wanted is not None
        if attempt.run:
            attempt.run.pause_clock("there is no room", is_waiting)
        return not is_waiting

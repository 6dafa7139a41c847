"""keras-tuner's search loop, for one trial at a time or several.

Everything here happens in the caller's own thread, so the oracle and the user's hooks never see two
calls at once. To the oracle, each of the executor's slots looks like one of keras-tuner's workers.
"""

import contextlib
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras_tuner
from keras_tuner.engine.trial import TrialStatus

from memtune.estimation.calibration import Calibration
from memtune.executors.base import Executor
from memtune.tuning.life_cycle import ActiveTrial, State

_IDLE_SECONDS = 0.2


@dataclass
class _Slot:
    """A place for one trial at a time.

    Attributes:
        ask_at: When to ask the oracle for a trial; `None` if it has none until another has ended.
    """

    tuner_id: str
    ask_at: float | None = 0.0
    active: ActiveTrial | None = None


class Search:
    """One call of `search`.

    Args:
        arguments: For `jobs.run_trial`.
    """

    def __init__(
        self, tuner: keras_tuner.Tuner, executor: Executor, arguments: Mapping[str, Any]
    ) -> None:
        self._tuner, self._executor, self._arguments = tuner, executor, arguments
        self._calibration = Calibration(getattr(tuner.oracle, "memory_records", {}).values())
        others = (f"{tuner.tuner_id}-{number}" for number in range(1, executor.slots))
        self._slots = [_Slot(name) for name in (tuner.tuner_id, *others)]

    def run(self) -> None:
        """Runs trials until the oracle has no more."""
        self._tuner.on_search_begin()
        try:
            while any(slot.active or slot.ask_at is not None for slot in self._slots):
                for slot in self._slots:
                    self._ask(slot)
                for active in self._active_trials():
                    active.submit_if_due()
                if any(slot.active or slot.ask_at for slot in self._slots):
                    self._executor.wait()
                for slot in self._slots:
                    self._collect(slot)
        finally:
            with contextlib.ExitStack() as all_of_them:
                for active in self._active_trials():
                    all_of_them.callback(active.cancel)
        self._tuner.on_search_end()

    def _active_trials(self) -> list[ActiveTrial]:
        return [slot.active for slot in self._slots if slot.active]

    def _ask(self, slot: _Slot) -> None:
        if slot.active or slot.ask_at is None or time.monotonic() < slot.ask_at:
            return
        self._tuner.pre_create_trial()
        trial = self._tuner.oracle.create_trial(slot.tuner_id)
        if trial.status == TrialStatus.STOPPED:
            slot.ask_at = None
        elif trial.status == TrialStatus.IDLE:
            slot.ask_at = time.monotonic() + _IDLE_SECONDS
        else:
            self._tuner.on_trial_begin(trial)
            slot.active = ActiveTrial(
                self._tuner, trial, self._executor, self._calibration, self._arguments
            )

    def _collect(self, slot: _Slot) -> None:
        if (active := slot.active) is None:
            return
        active.end_if_done()
        if active.state is State.ENDED:
            slot.active = None
            for other in self._slots:  # A pruned trial makes room for one more.
                other.ask_at = 0.0
            self._tuner.on_trial_end(active.trial)

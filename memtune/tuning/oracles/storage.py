"""An oracle's files: each replaced in one step, and put right after a search that was killed.

A kill can fall between two files. ``trial.json`` is always written before ``oracle.json``, so on
opening a project the trials are believed, and the oracle's lists are made to agree with them.
"""

import numbers
import shutil
from typing import Any

import keras_tuner

from memtune.compat.tuner_hooks import CHECKPOINT_FILE, OracleHooks, Trial, TrialStatus
from memtune.core.result import Reason, TrialResult
from memtune.errors import ReloadError
from memtune.storage import files, records
from memtune.storage.records import ORACLE_FILE as ORACLE_FILE

_FINAL = (TrialStatus.COMPLETED, TrialStatus.FAILED, TrialStatus.STOPPED)
_MOST_UNFINISHED_RUNS = 3
_DRAWS_A_TRIAL = 10_000
_MOST_TRIALS = 100_000  # A larger number is not a count, but an old keras-tuner's random id.


class StoredOracle(OracleHooks):
    """Saves and reloads an oracle, with memtune's record of each trial.

    Attributes:
        memory_records: By trial id.
        lost_trials: The ids whose files are gone. Each keeps a placeholder in `trials`, because
            keras-tuner takes the number of trials for the next id.
    """

    memory_records: dict[str, TrialResult]
    lost_trials: set[str]
    start_order: list[str]
    end_order: list[str]

    def save(self) -> None:
        """Saves the oracle's own state; each trial is saved as it changes."""
        self.project_path.mkdir(parents=True, exist_ok=True)
        files.write_json(self.project_path / ORACLE_FILE, self.get_state())

    def save_record(self, trial_id: str, record: TrialResult) -> None:
        """Saves memtune's record of a trial."""
        records.write_record(self.trial_path(trial_id), record)
        self.memory_records[trial_id] = record

    def reload(self) -> None:
        """Reads the project, and changes nothing on disk.

        Raises:
            ProjectError: Naming a file that is damaged or too new, and the remedy.
            ReloadError: If another algorithm wrote the project.
        """
        self.trials: dict[str, Trial] = {}
        self.memory_records = {}
        for path in records.trial_files(self.project_path):
            with records.reading_trial(path) as state:
                trial = Trial.from_state(state)
            self.check_score(trial)
            self.trials[trial.trial_id] = trial
            self.memory_records[trial.trial_id] = records.read_record(path.parent)
        path = self.project_path / ORACLE_FILE
        if path.exists():
            with files.reading_json(path, records.ORACLE_REMEDY) as state:
                self._take_state(state)
        else:
            records.warn(
                f"{path} is missing, so the search goes on from the {len(self.trials)} trials that "
                "were found. To start afresh instead, pass overwrite=True."
            )
            self._start_from_trials()
        self._set_aside_lost_trials()
        self._agree_with_trials()

    def _take_state(self, state: dict[str, Any]) -> None:
        common = keras_tuner.Oracle.get_state(self)
        for name in common.keys() & state.keys():
            kinds = (one for one in (dict, list) if isinstance(common[name], one))
            if not isinstance(state[name], next(kinds, numbers.Real)):
                raise TypeError(f"{name} cannot be {state[name]!r}")
        try:
            self.set_state({**state, "ongoing_trials": {}})
        except KeyError as error:
            try:
                keras_tuner.Oracle.set_state(self, {**state, "ongoing_trials": {}})
                cause = "is another search algorithm's. Open it with the tuner that wrote it."
            except KeyError:
                cause = f"is damaged, or is from an older keras-tuner. {records.ORACLE_REMEDY}"
            # It begins in keras-tuner's words, which users' programs look for.
            raise ReloadError(
                f"Error reloading `Oracle` from existing project. {type(self).__name__} needs "
                f"{error}, but {self.project_path / ORACLE_FILE} {cause} To start afresh, change "
                "the `project_name`, or pass `overwrite=True` to delete the project."
            ) from error
        if not all(isinstance(one, str) for one in self.start_order + self.end_order):
            raise TypeError("the ids of trials must be text")

    def _start_from_trials(self) -> None:
        state = self.get_state()
        # A seeded search would draw all of its trials again, and then take the space to be used up.
        seed_state = state["seed_state"] + _DRAWS_A_TRIAL * len(self.trials)
        lists = {"start_order": list(self.trials), "end_order": []}
        self.set_state({**state, **lists, "seed_state": seed_state})
        for trial in self.trials.values():
            self.mark_tried(trial)

    def _set_aside_lost_trials(self) -> None:
        listed = {*self.start_order, *self.end_order}
        lost = {*records.lost_trials(self.project_path, listed), *listed} - self.trials.keys()
        # Those that an earlier search has set aside are gaps among the ids.
        ids = {int(one) for one in (*self.trials, *lost) if one.isdecimal()}
        gaps = set(range(max((one for one in ids if one < _MOST_TRIALS), default=0))) - ids
        self.lost_trials = lost | {str(number) for number in gaps}
        for trial_id in sorted(self.lost_trials):
            message = "This trial's files are gone."
            self.trials[trial_id] = Trial(self.get_space(), trial_id, TrialStatus.FAILED, message)
            self.mark_untried(self.trials[trial_id])
        self.start_order = [one for one in self.start_order if one not in lost]
        self.end_order = [one for one in self.end_order if one not in lost]

    def _agree_with_trials(self) -> None:
        started, ended = set(self.start_order), set(self.end_order)
        last = max(self.trials, key=lambda one: (len(one.lstrip("0")), one.lstrip("0")), default="")
        self.retry_queue.clear()
        for trial_id, trial in list(self.trials.items()):
            if trial_id in self.lost_trials:
                continue
            if trial.status not in _FINAL and trial_id not in started and trial_id == last:
                del self.trials[trial_id]  # The oracle will propose it again.
                continue
            self.start_order += [trial_id] * (trial_id not in started)
            if trial.status not in _FINAL:
                self.retry_queue.insert(0, trial_id)
            elif trial_id not in ended:
                self._count_as_ended(trial)

    def check_score(self, trial: Trial) -> None:
        """Fails a completed trial whose score is not finite, which keras-tuner would rank."""
        if trial.status == TrialStatus.COMPLETED and (fault := records.fault_of_score(trial.score)):
            trial.status, trial.message = TrialStatus.FAILED, fault

    def _count_as_ended(self, trial: Trial) -> None:
        self.update_space(trial.hyperparameters)
        self.mark_tried(trial)
        self.end_order.append(trial.trial_id)

    def delete_checkpoint(self, trial_id: str) -> None:
        """Deletes a trial's weights, if it has any."""
        path = self.project_path / f"trial_{trial_id}" / CHECKPOINT_FILE
        if path.is_dir() and not path.is_symlink():  # A model's own `save_weights` made it.
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

    def recover(self) -> None:
        """Clears up after a killed search. The caller holds the project's lock."""
        files.remove_partial_files(self.project_path)
        if not self.trials and records.has_lost_oracle(self.project_path):
            self.reload()  # Or the search would write over the trials.
        elif (self.project_path / ORACLE_FILE).exists():
            saved = {path.parent.name for path in records.trial_files(self.project_path)}
            if any(f"trial_{one}" not in saved for one in self.start_order):
                self.reload()  # A file has gone since the project was opened.
        for trial_id in list(self.retry_queue):
            files.remove_partial_files(self.trial_path(trial_id))
            record = self.memory_records.get(trial_id, TrialResult())
            if record.unfinished_runs >= _MOST_UNFINISHED_RUNS:
                self._give_up(self.trials[trial_id], record)

    def _give_up(self, trial: Trial, record: TrialResult) -> None:
        trial.status = TrialStatus.FAILED
        trial.message = (
            f"The whole search died {record.unfinished_runs} times while this trial was running, "
            "so it is not run again."
        )
        crashed = record.ended_by(Reason.CRASHED, trial.message)
        self.save_record(trial.trial_id, crashed)
        self.save_trial(trial)
        self.retry_queue.remove(trial.trial_id)
        self._count_as_ended(trial)

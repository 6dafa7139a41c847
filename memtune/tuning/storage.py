"""An oracle's files: each replaced in one step, and put right after a search that was killed.

A kill can fall between two files. ``trial.json`` is always written before ``oracle.json``, so on
opening a project the trials are believed, and the oracle's lists are made to agree with them.
"""

import dataclasses

from memtune import files, records
from memtune.records import Reason, Record
from memtune.tuning.upstream import CHECKPOINT_FILE, OracleHooks, Trial, TrialStatus

ORACLE_FILE = "oracle.json"
START_AFRESH = (
    "Restore it, or start afresh with another project_name; the trials' own folders are unharmed."
)

_FINAL = (TrialStatus.COMPLETED, TrialStatus.FAILED, TrialStatus.STOPPED)
_MOST_UNFINISHED_RUNS = 3


class StoredOracle(OracleHooks):
    """Saves and reloads an oracle, with memtune's record of each trial.

    Attributes:
        memory_records: By trial id.
    """

    memory_records: dict[str, Record]

    def save(self) -> None:
        """Saves the oracle's own state; each trial is saved as it changes."""
        self.project_path.mkdir(parents=True, exist_ok=True)
        files.write_json(self.project_path / ORACLE_FILE, self.get_state())

    def save_record(self, trial_id: str, record: Record) -> None:
        """Saves memtune's record of a trial."""
        records.write_record(self.trial_path(trial_id), record)
        self.memory_records[trial_id] = record

    def reload(self) -> None:
        """Reads the project, and changes nothing on disk.

        Raises:
            ProjectError: Naming a file that is damaged or too new, and the remedy.
        """
        self.trials: dict[str, Trial] = {}
        self.memory_records = {}
        for path in records.trial_files(self.project_path):
            with files.reading_json(path, records.damaged_trial_remedy(path)) as state:
                trial = Trial.from_state(state)
            self.trials[trial.trial_id] = trial
            self.memory_records[trial.trial_id] = records.read_record(path.parent)
        with files.reading_json(self.project_path / ORACLE_FILE, START_AFRESH) as state:
            self.set_state({**state, "ongoing_trials": {}})
        self._agree_with_trials()

    def _agree_with_trials(self) -> None:
        started, ended = set(self.start_order), set(self.end_order)
        for trial_id in started - self.trials.keys():
            # Its place is kept, since the next trial's id is the number of trials.
            message = "This trial's files are gone."
            self.trials[trial_id] = Trial(self.get_space(), trial_id, TrialStatus.FAILED, message)
        self.retry_queue.clear()
        for trial_id, trial in list(self.trials.items()):
            if trial.status not in _FINAL and trial_id not in started:
                del self.trials[trial_id]  # The oracle will propose it again.
            elif trial.status not in _FINAL:
                self.retry_queue.insert(0, trial_id)
            elif trial_id not in ended:
                self.start_order += [trial_id] * (trial_id not in started)
                self._count_as_ended(trial)

    def _count_as_ended(self, trial: Trial) -> None:
        self.update_space(trial.hyperparameters)
        self.mark_tried(trial)
        self.end_order.append(trial.trial_id)

    def delete_checkpoint(self, trial_id: str) -> None:
        """Deletes a trial's weights, if it has any."""
        (self.project_path / f"trial_{trial_id}" / CHECKPOINT_FILE).unlink(missing_ok=True)

    def recover(self) -> None:
        """Clears up after a killed search. The caller holds the project's lock."""
        files.remove_partial_files(self.project_path)
        for trial_id in list(self.retry_queue):
            files.remove_partial_files(self.trial_path(trial_id))
            record = self.memory_records.get(trial_id, Record())
            if record.unfinished_runs >= _MOST_UNFINISHED_RUNS:
                self._give_up(self.trials[trial_id], record)

    def _give_up(self, trial: Trial, record: Record) -> None:
        trial.status = TrialStatus.FAILED
        trial.message = (
            f"The whole search died {record.unfinished_runs} times while this trial was running, "
            "so it is not run again."
        )
        crashed = dataclasses.replace(record, reason=Reason.CRASHED, message=trial.message)
        self.save_record(trial.trial_id, crashed)
        self.save_trial(trial)
        self.retry_queue.remove(trial.trial_id)
        self._count_as_ended(trial)

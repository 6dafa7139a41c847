"""Opening a project, and repairing it after a search that was killed.

A search can be killed between two writes. ``trial.json`` is always written before ``oracle.json``,
so the trials' files are trusted, and the oracle's lists are made to agree with them.
"""

import numbers
from typing import Any

import keras_tuner
from keras_tuner.engine.trial import Trial, TrialStatus

from memtune.core.result import Reason, TrialResult
from memtune.errors import ReloadError
from memtune.storage import files, records, restoring
from memtune.tuning.oracles.bookkeeping import Bookkeeping

_MOST_UNFINISHED_RUNS = 3
_DRAWS_A_TRIAL = 10_000


class Resumable(Bookkeeping):
    """Also takes the place of the method with which `keras_tuner.Oracle` opens a project.

    It comes directly before `keras_tuner.Oracle` among an oracle's classes, so that an algorithm's
    or a user's override reaches it with `super()`.
    """

    def reload(self) -> None:
        """Reads the project, and changes nothing on disk.

        Raises:
            ProjectError: Naming a file that is damaged or too new, and the remedy.
            ReloadError: If another algorithm wrote the project.
        """
        self.trials, self.memory_records = {}, {}
        for path in records.trial_files(self.project_path):
            with records.reading_trial(path) as state:
                record = records.read_record(path.parent, state)
                record = records.reconcile(record, state["status"])
                record = restoring.with_meaning(
                    restoring.with_peaks(record, state), state, path.parent
                )
                trial = Trial.from_state(state)
            self.fail_unless_finite(trial)
            self.trials[trial.trial_id] = trial
            self.memory_records[trial.trial_id] = records.reconcile(record, trial.status)
        path = self.project_path / records.ORACLE_FILE
        if path.exists():
            with files.reading_json(path, records.ORACLE_REMEDY) as state:
                _take_state(self, state)
        else:
            records.warn(
                f"{path} is missing, so the search goes on from the {len(self.trials)} trials that "
                "were found. To start afresh instead, pass overwrite=True."
            )
            _start_from_trials(self)
        _set_aside_lost_trials(self)
        _agree_with_trials(self)


def _take_state(oracle: Bookkeeping, state: dict[str, Any]) -> None:
    common = keras_tuner.Oracle.get_state(oracle)
    for name in common.keys() & state.keys():
        kinds = (one for one in (dict, list) if isinstance(common[name], one))
        if not isinstance(state[name], next(kinds, numbers.Real)):
            raise TypeError(f"{name} cannot be {state[name]!r}")
    try:
        oracle.set_state({**state, "ongoing_trials": {}})
    except KeyError as error:
        try:
            keras_tuner.Oracle.set_state(oracle, {**state, "ongoing_trials": {}})
            cause = "is another search algorithm's. Open it with the tuner that wrote it."
        except KeyError:
            cause = f"is damaged. {records.ORACLE_REMEDY}"
        # The message begins as keras-tuner's does, because users' programs look for that.
        raise ReloadError(
            f"Error reloading `Oracle` from existing project. {type(oracle).__name__} needs "
            f"{error}, but {oracle.project_path / records.ORACLE_FILE} {cause} To start afresh, "
            "change the `project_name`, or pass `overwrite=True` to delete the project."
        ) from error
    if not all(isinstance(one, str) for one in oracle.start_order + oracle.end_order):
        raise TypeError("the ids of trials must be text")


def _start_from_trials(oracle: Bookkeeping) -> None:
    state = oracle.get_state()
    # A seeded search would draw all of its trials again, and then take the space to be used up.
    seed_state = state["seed_state"] + _DRAWS_A_TRIAL * len(oracle.trials)
    lists = {"start_order": list(oracle.trials), "end_order": []}
    oracle.set_state({**state, **lists, "seed_state": seed_state})
    for trial in oracle.trials.values():
        oracle.mark_tried(trial)


def _set_aside_lost_trials(oracle: Bookkeeping) -> None:
    listed = {*oracle.start_order, *oracle.end_order}
    lost = {*records.lost_trials(oracle.project_path, listed), *listed} - oracle.trials.keys()
    # Those that an earlier search has set aside are gaps among the ids.
    ids = {int(one) for one in (*oracle.trials, *lost) if one.isdecimal()}
    gaps = set(range(max(ids, default=0))) - ids
    oracle.lost_trials = lost | {str(number) for number in gaps}
    for trial_id in sorted(oracle.lost_trials):
        message = "This trial's files are gone."
        oracle.trials[trial_id] = Trial(oracle.get_space(), trial_id, TrialStatus.FAILED, message)
        oracle.mark_untried(oracle.trials[trial_id])
    oracle.start_order = [one for one in oracle.start_order if one not in lost]
    oracle.end_order = [one for one in oracle.end_order if one not in lost]


def _agree_with_trials(oracle: Bookkeeping) -> None:
    started, ended = set(oracle.start_order), set(oracle.end_order)
    last = max(oracle.trials, key=lambda one: (len(one.lstrip("0")), one.lstrip("0")), default="")
    oracle.queued_trial_ids.clear()
    for trial_id, trial in list(oracle.trials.items()):
        if trial_id in oracle.lost_trials:
            continue
        if not oracle.trial_is_over(trial_id) and trial_id not in started and trial_id == last:
            # The oracle will propose it again.
            del oracle.trials[trial_id], oracle.memory_records[trial_id]
            continue
        oracle.start_order += [trial_id] * (trial_id not in started)
        if not oracle.trial_is_over(trial_id):
            oracle.queued_trial_ids.insert(0, trial_id)
        elif trial_id not in ended:
            _count_as_ended(oracle, trial)


def _count_as_ended(oracle: Bookkeeping, trial: Trial) -> None:
    oracle.update_space(trial.hyperparameters)
    oracle.mark_tried(trial)
    oracle.end_order.append(trial.trial_id)


def recover(oracle: Resumable) -> None:
    """Clears up after a killed search. The caller holds the project's lock."""
    files.remove_partial_files(oracle.project_path)
    if not oracle.trials and records.has_lost_oracle(oracle.project_path):
        oracle.reload()  # Otherwise the search would write over the trials.
    elif (oracle.project_path / records.ORACLE_FILE).exists():
        saved = {path.parent.name for path in records.trial_files(oracle.project_path)}
        if any(f"trial_{one}" not in saved for one in oracle.start_order):
            oracle.reload()  # A file has gone since the project was opened.
    for trial_id in list(oracle.queued_trial_ids):
        files.remove_partial_files(oracle.trial_folder_path(trial_id))
        record = oracle.result_of(trial_id)
        if record.unfinished_runs >= _MOST_UNFINISHED_RUNS:
            _give_up(oracle, oracle.trials[trial_id], record)


def _give_up(oracle: Bookkeeping, trial: Trial, record: TrialResult) -> None:
    trial.status = TrialStatus.FAILED
    trial.message = (
        f"The whole search died {record.unfinished_runs} times while this trial was running, "
        "so it is not run again."
    )
    crashed = record.ended_by(Reason.CRASHED, trial.message)
    oracle.write_record_file(trial.trial_id, crashed)
    oracle.write_trial_file(trial)
    oracle.queued_trial_ids.remove(trial.trial_id)
    _count_as_ended(oracle, trial)

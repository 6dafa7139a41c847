"""Finding the present search space of a resumed project, and what has become of its models."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from keras_tuner.engine.trial import Trial, TrialStatus

from memtune.descriptions.declarations import is_same, key_of
from memtune.descriptions.differences import differences
from memtune.storage import project_record
from memtune.storage.project_record import ModelRecord
from memtune.trial.rebuilding import Answer, Question
from memtune.tuning.oracles import grid
from memtune.tuning.oracles.base import Oracle
from memtune.tuning.resuming.rebuilding import Rebuilder

# A trial that fits no Keras model is rehearsed to its end only if it took no longer than this.
_SHORT_SECONDS = 60


@dataclass
class Survey:
    """One look at a project's trials with the present code. Only `apply` changes the oracle.

    Attributes:
        has_new_code: Whether the user's own `run_trial` or `HyperModel.fit` has changed.
        changes: How the model differs, for each trial whose does.
    """

    rebuilder: Rebuilder
    has_new_code: bool
    changes: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        tuner = self.rebuilder.call.tuner
        self._oracle: Oracle = tuner.oracle
        ended = [self._oracle.trials[key] for key in self._oracle.end_order]
        self._scored = [one for one in ended if one.status == TrialStatus.COMPLETED]
        self._ended = [*self._scored, *(one for one in ended if one not in self._scored)]
        saved = (project_record.read_model(tuner.project_dir, one.trial_id) for one in self._ended)
        self._records = {
            one.trial_id: own for one, own in zip(self._ended, saved, strict=True) if own
        }
        self._added: dict[str, dict[str, Any]] = {}
        self._other_models: set[str] = set()
        self._read: set[str] = set()
        self._removed: set[str] = set()

    def build(self) -> None:
        """Explores the space, and builds each scored trial's model."""
        rebuilder = self.rebuilder
        is_explored = rebuilder.explore()
        if rebuilder.call.tuner.hypermodel is not None:
            builds = [Question(one.hyperparameters.values, one.trial_id) for one in self._scored]
            for trial_id, answer in self._ask(builds):
                if record := self._records.get(trial_id):
                    self._removed |= {*(record.read_in_build or ())}
                elif is_explored and not rebuilder.recording.has_own_fit:
                    self._removed |= {*self._oracle.trials[trial_id].hyperparameters.values}
                self._note_added([trial_id], answer)

    def rehearse(self) -> None:
        """Rehearses a few trials, if the user's own code holds what builds do not tell."""
        if self.rebuilder.recording.has_own_fit:
            for trial_id, answer in self._ask(self._rehearsals()):
                built = self._records.get(trial_id, ModelRecord([])).read_in_build or ()
                read = {name: one for name, one in answer.read.items() if name not in built}
                trials = [one.trial_id for one in self._scored]
                self._note_added(trials, Answer(read, answer.is_same), self._saved_names)

    @property
    def has_fits(self) -> bool:
        """Whether the user's own code has called `Model.fit` in any trial."""
        return any(one.fit is not None for one in self._records.values())

    @property
    def has_new_space(self) -> bool:
        """Whether the code declares another space than the saved one."""
        saved, present = self._oracle.hyperparameters.space, self._present_space()
        return len(saved) != len(present) or not all(map(is_same, saved, present))

    def _ask(self, questions: list[Question]) -> list[tuple[str, Answer]]:
        pairs = zip(questions, self.rebuilder.ask(questions), strict=True)
        answers = [(str(question.trial_id), answer) for question, answer in pairs if answer]
        scored = {one.trial_id for one in self._scored}
        for trial_id, answer in answers:
            self._read |= answer.read.keys()
            if answer.is_same is False and trial_id in scored:
                self._other_models.add(trial_id)
                if answer.change:
                    self.changes.setdefault(trial_id, answer.change)
        return answers

    def _note_added(self, trial_ids: list[str], answer: Answer, known: Iterable[str] = ()) -> None:
        """A trial stands for a new hyperparameter's default only if that gives it its model."""
        for trial_id in trial_ids:
            values = self._oracle.trials[trial_id].hyperparameters.values
            for name in answer.read.keys() - values.keys() - {*known}:
                value = answer.read[name] if answer.is_same else None
                self._added.setdefault(trial_id, {}).setdefault(name, value)

    @property
    def _saved_names(self) -> set[str]:
        return {hp.name for hp in self._oracle.hyperparameters.space}

    def _rehearsals(self) -> list[Question]:
        """A rehearsal repeats whatever else the user's code does, so there are few of them."""
        fitted = [one for one in self._scored if self._needs_rehearsal(one)]
        questions = {
            one.trial_id: Question(one.hyperparameters.values, one.trial_id, True)
            for one in _covering({one: _kinds_of(one.hyperparameters.values) for one in fitted})
        }
        declared = {hp.name for hp in self.rebuilder.declarations}
        pending = self._saved_names - declared - self._removed
        # Otherwise the next trials declare those, before the values matter.
        is_due = self.rebuilder.call.options.is_chief
        has_work = self._oracle.has_work_left
        if pending and (self.has_new_code or (has_work and (is_due or self._is_used_up()))):
            names = {one: pending & self._read_by(one) for one in self._ended}
            for trial in _covering(names):
                seconds = self._oracle.result_of(trial.trial_id).seconds or 0
                has_fit = self._records.get(trial.trial_id, ModelRecord([])).fit is not None
                goes_on = self.has_new_code and (has_fit or seconds < _SHORT_SECONDS)
                until = () if goes_on else sorted(names[trial])
                question = Question(trial.hyperparameters.values, trial.trial_id, True, until)
                questions.setdefault(trial.trial_id, question)
        return list(questions.values())

    def _needs_rehearsal(self, trial: Trial) -> bool:
        record = self._records.get(trial.trial_id)
        if record is None or record.fit is None:
            return False
        is_as_built = not any(differences(record.built, record.fitted))
        return self.has_new_code or self.rebuilder.recording.has_own_data or not is_as_built

    def _read_by(self, trial: Trial) -> set[str]:
        record = self._records.get(trial.trial_id)
        if record is None or trial not in self._scored:
            return {*trial.hyperparameters.values}
        return {*(record.read if record.read_before_fit is None else record.read_before_fit)}

    def _is_used_up(self) -> bool:
        tried = [one.hyperparameters.values for one in self._oracle.trials.values()]
        if grid.first_untried(self._present_space(), tried) is None:
            return True
        return copy.copy(self._oracle).draw_untried_values() is None

    def _present_space(self) -> list[Any]:
        """Returns what the code has declared, and those saved that it may yet declare."""
        oracle, declarations = self._oracle, self.rebuilder.declarations
        if not (oracle.tune_new_entries and oracle.allow_new_entries):
            return list(self.rebuilder.given.space)
        saved = {key_of(hp): hp for hp in oracle.hyperparameters.space}
        present: dict[str, Any] = {}
        for hp in declarations:  # One name may have been declared with several ranges all along.
            if (key := key_of(hp)) not in present or (key in saved and is_same(hp, saved[key])):
                present[key] = hp
        gone = {hp.name for hp in declarations} | (self._removed - self._read)
        kept = {key: hp for key, hp in saved.items() if key not in present and hp.name not in gone}
        # The order decides what a seed draws, and puts each condition's parent first.
        order = {**saved, **present} if saved.keys() <= {*present, *kept} else {**present, **kept}
        return [present.get(key, hp) for key, hp in order.items()]

    def apply(self) -> None:
        """Gives the oracle the present space, and tells it which trials are outdated."""
        oracle, present = self._oracle, self._present_space()
        names = {hp.name for hp in present} - {hp.name for hp in self.rebuilder.declarations}
        oracle.unconfirmed = {name: self._is_always_read(name) for name in sorted(names)}
        oracle.other_models = frozenset(self._other_models)
        oracle.take_space(present)
        oracle.take_added(self._added)

    def _is_always_read(self, name: str) -> bool:
        having = [one.trial_id for one in self._scored if name in one.hyperparameters.values]
        records = [self._records[key] for key in having if key in self._records]
        return bool(records) and all(name in record.read for record in records)


def _kinds_of(values: Mapping[str, Any]) -> set[object]:
    """Returns the choices that may take a trial down another branch of the code."""
    choices = {(name, one) for name, one in values.items() if isinstance(one, str | bool)}
    return {None, *(one for one in choices if not one[0].startswith("tuner/"))}


def _covering(features: Mapping[Trial, set[Any]]) -> list[Trial]:
    """Returns a few trials that have all the features between them."""
    chosen, left = [], set().union(*features.values())
    while left:
        chosen.append(max(features, key=lambda trial: len(features[trial] & left)))
        left -= features[chosen[-1]]
    return chosen

"""Which trials count, which are pruned, and what becomes of an oracle's class and lock."""

import threading
from pathlib import Path

import keras_tuner
import pytest

import memtune
from memtune.core.result import Reason, Status, TrialResult
from memtune.tuning.oracles import algorithms
from tests.support import Scripted, scoring

PRUNED = TrialResult().ended_by(Reason.OVER_BUDGET, None)


def open_tuner(max_trials=2):
    tuner = scoring(None)(Scripted(range(99), max_trials=max_trials))
    tuner.oracle.verbose = 0
    return tuner


def end(oracle, result, status="COMPLETED"):
    trial = oracle.create_trial("0")
    if status == "COMPLETED":
        oracle.update_trial(trial.trial_id, {"default_objective": 1.0})
    oracle.take_record(trial.trial_id, result)
    trial.status = status
    oracle.end_trial(trial)
    return trial


@pytest.mark.parametrize("counts", [True, False])
@pytest.mark.parametrize(
    ("status", "saved_as"),
    [
        (Status.COMPLETED, "COMPLETED"),
        (Status.PRUNED, "STOPPED"),
        (Status.FAILED, "FAILED"),
        (Status.FAILED, "STOPPED"),
    ],
)
def test_the_result_alone_says_whether_a_trial_counts_and_is_pruned(status, saved_as, counts):
    first = open_tuner()
    end(first.oracle, TrialResult(status=status, counts=counts), saved_as)
    for tuner in (first, open_tuner()):
        assert tuner.remaining_trials == 2 - counts
        assert bool(tuner.oracle.pruned_records()) == (status is Status.PRUNED)
        assert list(tuner.memory_table().status) == [status]
    end(tuner.oracle, TrialResult())
    assert tuner.oracle.create_trial("0").status == ("STOPPED" if counts else "RUNNING")


@pytest.mark.filterwarnings("ignore:.*is damaged")
@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_text("{")])
def test_a_stopped_trial_without_a_readable_record_is_pruned_and_does_not_count(spoil):
    end(open_tuner().oracle, PRUNED, "STOPPED")
    spoil(Path("untitled_project/trial_0/memtune.json"))
    tuner = open_tuner()
    assert (tuner.remaining_trials, list(tuner.oracle.pruned_records())) == (2, ["0"])
    assert list(tuner.memory_table().status) == ["pruned"]
    assert tuner.oracle.get_best_trials() == []


def test_a_trial_that_the_users_code_stops_is_pruned_and_does_not_count():
    first = open_tuner()
    end(first.oracle, TrialResult(), "STOPPED")
    for tuner in (first, open_tuner()):
        assert (tuner.remaining_trials, list(tuner.memory_table().status)) == (2, ["pruned"])


def test_a_pruned_record_is_ignored_once_keras_tuner_has_completed_the_trial():
    ours = open_tuner().oracle
    ours.take_record(ours.create_trial("0").trial_id, PRUNED)  # The search dies here.
    theirs = scoring(lambda hp: 1.0, keras_tuner.Tuner)(Scripted([0], max_trials=2))
    theirs.oracle.reload()
    theirs.search(verbose=0)
    tuner = open_tuner()
    assert (tuner.remaining_trials, tuner.oracle.best_trial_id) == (1, "0")


@pytest.mark.parametrize(("max_trials", "first"), [(9, "0"), (10, "00"), (None, "0000")])
def test_ids_are_padded_as_in_keras_tuner_however_many_trials_are_pruned(max_trials, first):
    oracle = open_tuner(max_trials).oracle
    ids = [end(oracle, PRUNED, "STOPPED").trial_id for _ in range(12)]
    assert ids == [str(number).zfill(len(first)) for number in range(12)]


@pytest.mark.parametrize(
    "name", ["RandomSearch", "GridSearch", "Hyperband", "BayesianOptimization"]
)
def test_memtunes_tuners_create_their_oracles_from_ordinary_subclasses(name, monkeypatch):
    monkeypatch.delattr("memtune.compat.oracle_hooks.change_class")
    oracle = scoring(None, getattr(memtune, name))().oracle
    assert type(oracle) is getattr(algorithms, f"{name}Oracle")
    assert isinstance(oracle, getattr(keras_tuner.oracles, f"{name}Oracle"))


def test_a_users_oracle_follows_the_rules_in_its_own_methods():
    class Greedy(keras_tuner.Oracle):
        def populate_space(self, trial_id):
            self.seen = self.get_best_trials(), self.max_trials, self.remaining_trials()
            return {"status": "RUNNING", "values": {"x": len(self.trials)}}

    oracle = Greedy(max_trials=1)
    scoring(None)(oracle)
    end(oracle, PRUNED, "STOPPED")
    assert oracle.create_trial("0").status == "RUNNING"
    assert oracle.seen == ([], 2, 1)
    assert oracle.max_trials == 1


def test_another_thread_can_use_an_oracle_after_an_exception():
    oracle = open_tuner().oracle
    with pytest.raises(KeyError):
        oracle.update_trial("no such trial", {})
    thread = threading.Thread(target=oracle.create_trial, args=["0"], daemon=True)
    thread.start()
    thread.join(30)
    assert list(oracle.trials) == ["0"]


def test_an_oracle_that_counts_its_own_trials_gets_as_many_as_it_asked_for():
    class Counting(keras_tuner.Oracle):
        def has_ended(self):
            return len(self.trials) >= self.max_trials

        def populate_space(self, trial_id):
            assert self.remaining_trials() == self.max_trials - len(self.trials)
            if self.has_ended():
                return {"status": "STOPPED"}
            return {"status": "RUNNING", "values": {"case": len(self.trials)}}

    def score(hp):
        if hp.values["case"] % 3 == 0:
            raise MemoryError
        return 0.0

    tuner = scoring(score)(Counting(max_trials=3))
    tuner.search(verbose=0)
    assert list(tuner.memory_table().status).count("completed") == 3
    assert tuner.oracle.max_trials == 3

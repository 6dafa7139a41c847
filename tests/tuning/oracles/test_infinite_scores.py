"""An infinite score is a failure, in a new search and in a project that already holds one."""

import json
from math import inf
from pathlib import Path

import keras_tuner
import optuna
import pytest

import memtune
from memtune.cli import main
from tests.support import Scripted, run_cases, scoring, tuner_for

SCORES = [-inf, inf, inf, 2.0, 1.0]


def check_project(tuner, capsys):
    table = tuner.memory_table()
    assert list(table.status) == ["failed"] * 3 + ["completed"] * 2
    assert list(table.message[:2]) == ["Its objective was -inf.", "Its objective was inf."]
    assert [trial.score for trial in tuner.oracle.get_best_trials(9)] == [1, 2]
    capsys.readouterr()
    assert main(["table", ".", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [row["score"] for row in rows if row["status"] == "completed"] == [2, 1]
    assert main(["report", "."]) == 0
    assert "The best is trial 0004" in Path("report.html").read_text()


def test_it_fails_its_trial_but_like_keras_tuner_does_not_stop_the_search(capsys):
    tuner = tuner_for(SCORES.__getitem__, range(5), oracle={"max_retries_per_trial": 1})
    tuner.search()
    output = capsys.readouterr().out
    assert "Trial id 0000 failed (error): score -inf" in output
    assert "So Far: -inf" not in output
    assert output.count("Running Trial") == 5
    check_project(tuner, capsys)
    assert set(tuner.pareto_front().score) <= {1, 2}


def test_a_project_in_which_it_was_completed_reads_the_same(capsys):
    kind = scoring(lambda hp: SCORES[hp.values["case"]], keras_tuner.Tuner)
    kind(Scripted(range(5))).search(verbose=0)
    check_project(tuner_for(float), capsys)


def test_a_search_with_nothing_else_says_so():
    tuner = tuner_for(lambda case: -inf, isolation="inline")
    with pytest.warns(UserWarning, match="no best trial: 1 of the 1 had an infinite objective"):
        tuner.search(verbose=0)
    assert tuner.get_best_hyperparameters() == []


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:The use case of calling")
def test_another_metric_may_be_infinite():
    class Reporting(memtune.Tuner):
        def run_trial(self, trial, **kwargs):
            for ratio in (inf, -inf):
                self.oracle.update_trial(trial.trial_id, {"loss": 1.0, "ratio": ratio})

    tuner = Reporting(Scripted([0], objective="loss"))
    tuner.search(verbose=0)
    assert list(tuner.memory_table().score) == [1]


def test_a_stored_study_that_holds_one_is_not_used_again(monkeypatch):
    def search():
        kind = scoring(lambda hp: hp.Choice("score", [-inf, 1.0]), memtune.OptunaSearch)
        tuner = kind(max_trials=2, seed=1, storage="sqlite:///study.db", isolation="inline")
        tuner.search(verbose=0)
        return tuner

    with monkeypatch.context() as as_it_was_written:
        as_it_was_written.setattr(memtune.Oracle, "fail_unless_finite", lambda *_: None)
        assert search().study.best_value == -inf
    assert search().study.best_value == 1
    assert len(optuna.get_all_study_names("sqlite:///study.db")) == 2


def test_an_infinite_hyperparameter_is_not_printed_as_unknown(capsys):
    run_cases(lambda case: 0.0, [1.0, float("inf")], isolation="inline")
    capsys.readouterr()
    assert main(["table", ".", "--json"]) == 0
    assert [row["hp_case"] for row in json.loads(capsys.readouterr().out)] == [1, "inf"]

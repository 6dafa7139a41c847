"""Pruned is not failed."""

import json
from pathlib import Path

import keras
import keras_tuner
import pytest

import memtune
from tests.support import Scripted, classifier, digits, run_cases, scoring, touch, tuner_for


def by_name(case):
    if case == "bug":
        raise KeyError("a real bug")
    return float(touch({"huge": 400, "small": 1}[case]).size)


def half_too_large(hp):
    return hp.Float("x", 0, 1) * touch(hp.Choice("mib", [400, 1]))[0]


def test_max_trials_counts_only_the_trials_that_trained():
    tuner = scoring(half_too_large)(max_trials=9, seed=2, max_ram_mb=60)
    assert tuner.remaining_trials == 9
    tuner.search(verbose=0)
    table = tuner.memory_table()
    assert (table.status == "completed").sum() == 9
    assert list(table.status == "pruned") == list(table.hp_mib == 400)
    assert list(table.trial_id) == [str(number) for number in range(len(table))]
    assert len(table) > 10
    assert tuner.remaining_trials == 0
    assert {trial.status for trial in tuner.oracle.get_best_trials(99)} == {"COMPLETED"}


def test_a_pruned_trial_is_not_retried_and_is_stopped_on_disk():
    def trial(case):
        with open("runs.txt", "a") as file:
            print(case, file=file)
        return by_name(case)

    cases = ["huge"] * 4 + ["small"]
    run_cases(trial, cases, max_ram_mb=60, oracle={"max_retries_per_trial": 2})
    assert Path("runs.txt").read_text().split() == cases
    saved = json.loads(Path("untitled_project/trial_0000/trial.json").read_text())
    assert (saved["status"], saved["score"]) == ("STOPPED", None)


def test_real_bugs_stop_the_search_and_pruned_trials_do_not_break_their_run(capsys):
    tuner = tuner_for(by_name, ["bug", "huge", "bug", "huge", "bug", "small"], max_ram_mb=60)
    with pytest.raises(RuntimeError, match=r"(?s)consecutive failures.*by_name.*a real bug"):
        tuner.search(verbose=0)
    assert list(tuner.memory_table().reason) == ["error", "over_budget"] * 2 + ["error"]
    assert 'raise KeyError("a real bug")' in capsys.readouterr().err


def test_a_search_that_bugs_stopped_goes_on_once_they_are_fixed():
    cases = ["bug"] * 3 + ["small"] * 2
    with pytest.raises(RuntimeError, match="consecutive failures"):
        run_cases(by_name, cases)
    assert list(run_cases(by_name, cases).status) == ["failed"] * 3 + ["completed"] * 2


def test_a_nan_is_named_as_the_cause():
    assert run_cases(lambda case: float("nan")).message[0] == "Its objective was NaN."


def test_a_failed_trial_is_retried_and_a_nan_fails_it():
    def flaky(case):
        first_run = not Path(case).exists()
        Path(case).touch()
        return float("nan") if first_run or case == "always" else 1.0

    table = run_cases(flaky, ["once", "always"], oracle={"max_retries_per_trial": 1})
    assert list(table.status) == ["completed", "failed"]
    assert table.reason[1] == "error"


def test_when_nothing_fits_the_error_names_the_budget_and_the_smallest_need():
    tuner = tuner_for(by_name, ["huge"] * 9, max_gpu_mb=60, max_consecutive_pruned_trials=3)
    with pytest.raises(memtune.BudgetError) as raised:
        tuner.search(verbose=0)
    table = tuner.memory_table()
    assert len(table) == 3
    assert "max_gpu_mb of 60 MiB" in str(raised.value)
    assert f"smallest need seen was at least {table.peak_ram_mb.min():.0f} MiB" in str(raised.value)
    assert tuner.get_best_hyperparameters() == []


def test_a_space_that_runs_out_with_nothing_fitting_is_an_error_too():
    with pytest.raises(memtune.BudgetError, match="2 needed more"):
        run_cases(by_name, ["huge"] * 2, max_ram_mb=60)


def test_a_bug_in_the_candidates_that_fit_is_not_blamed_on_the_budget():
    table = run_cases(by_name, ["bug", "huge"], max_ram_mb=60)
    assert list(table.status) == ["failed", "pruned"]


def test_a_long_run_of_pruned_trials_ends_a_search_that_has_results_with_a_warning():
    cases = ["huge", "small", "huge", "huge", "small"]
    with pytest.warns(UserWarning, match="2 candidates in a row did not fit max_ram_mb of 60 MiB"):
        table = run_cases(by_name, cases, max_ram_mb=60, max_consecutive_pruned_trials=2)
    assert list(table.hp_case) == cases[:4]


def test_a_default_that_is_too_large_to_build_does_not_end_the_search():
    def build(hp):
        units = hp.Choice("units", [20_000_000, 4])
        model = classifier(keras.layers.Dense(units))
        model.optimizer.learning_rate = hp.Choice("rate", [0.1, 0.2])
        return model

    tuner = memtune.Tuner(build, "loss", max_trials=1, max_gpu_mb=150)
    assert [hp.name for hp in tuner.oracle.get_space().space] == ["units", "rate"]
    assert tuner.oracle.get_space()["units"] == 20_000_000
    tuner.search(*digits(), verbose=0)
    assert tuner.get_best_hyperparameters()[0]["units"] == 4


def test_nor_does_it_when_the_smallest_values_make_no_model():
    def build(hp):
        return classifier(keras.layers.Dense(hp.Choice("units", [20_000_000, 0, 4])))

    tuner = memtune.Tuner(build, "loss", max_gpu_mb=150)
    assert [hp.name for hp in tuner.oracle.get_space().space] == ["units"]


def test_a_bug_in_build_is_raised_by_the_constructor_as_in_keras_tuner():
    with pytest.raises(ZeroDivisionError) as raised:
        memtune.Tuner(lambda hp: 1 / 0)
    assert "1 / 0" in str(raised.value.__cause__)


def test_an_oracle_may_derive_from_memtunes():
    class Mine(memtune.Oracle):
        def populate_space(self, trial_id):
            return {"status": "RUNNING", "values": {"mib": 1 if len(self.trials) % 2 else 400}}

    oracle = Mine("max_ram_mb", max_trials=2)
    tuner = scoring(lambda hp: float(touch(hp.values["mib"])[0]))(oracle=oracle, max_ram_mb=60)
    tuner.search(verbose=0)
    assert type(tuner.oracle) is Mine
    assert list(tuner.memory_table().status) == ["pruned", "completed"] * 2


def test_an_oracles_own_overrides_still_run():
    class Listening(Scripted):
        @keras_tuner.synchronized
        def end_trial(self, trial):
            super().end_trial(trial)
            self.heard = [*getattr(self, "heard", []), trial.status]

    oracle = Listening(["huge", "small"])
    scoring(lambda hp: by_name(hp.values["case"]))(oracle, max_ram_mb=60).search(verbose=0)
    assert oracle.heard == ["STOPPED", "COMPLETED"]

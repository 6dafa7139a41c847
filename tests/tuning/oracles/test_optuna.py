"""`OptunaSearch`, and keeping to the edge of the budget."""

import sys
from pathlib import Path

import keras_tuner
import numpy as np
import optuna
import pytest
from optuna.trial import TrialState

import memtune
from memtune.core.result import Reason, TrialResult
from tests.support import MIB, build_small, digits, scoring, touch


def search(function, isolation="inline", **options):
    tuner = scoring(function, memtune.OptunaSearch)(isolation=isolation, seed=1, **options)
    tuner.search(verbose=0)
    return tuner


def play(kind, declare, need, score, trials, **options):
    """Drives an oracle with made-up results, under a budget of 100. Returns it and the needs."""
    hp = keras_tuner.HyperParameters()
    declare(hp)
    options = {"seed": 1, "overwrite": True, "max_trials": trials, **options}
    oracle = scoring(None, kind)(hyperparameters=hp, max_ram_mb=100, **options).oracle
    oracle.verbose, needs = 0, []
    while len(needs) < trials and (trial := oracle.create_trial("0")).status == "RUNNING":
        values = trial.hyperparameters.values
        needs.append(need(**values))
        record = TrialResult(device="cpu", peak_ram_bytes=int(min(needs[-1], 101) * MIB))
        if needs[-1] > 100:
            record = record.ended_by(Reason.OVER_BUDGET, None)
        else:
            oracle.update_trial(trial.trial_id, {"default_objective": -score(**values)})
        oracle.take_record(trial.trial_id, record)
        trial.status = "COMPLETED"
        oracle.end_trial(trial)
    return oracle, np.array(needs)


def test_real_models_and_a_study_that_other_tools_can_read():
    url = "sqlite:///study.db"
    tuner = memtune.OptunaSearch(build_small, "val_accuracy", 2, 1, storage=url, max_ram_mb=500)
    tuner.search(*digits(), validation_split=0.25, verbose=0)
    study, table = optuna.load_study(study_name=None, storage=url), tuner.memory_table()
    assert study.direction.name == "MAXIMIZE"
    assert [one.value for one in study.trials] == list(table.score)
    assert [one.params["units"] for one in study.trials] == list(table.hp_units)
    constraints = [one.constraints["memory"] for one in study.trials]
    assert constraints == pytest.approx(list(table.peak_ram_mb / 500 - 1))
    assert tuner.get_best_models()[0].layers[0].units == tuner.study.best_params["units"]


def every_kind(hp):
    hp.Int("int", 1, 10, step=4), hp.Int("log", 1, 1000, sampling="log")
    hp.Int("powers", 2, 40, step=2, sampling="log"), hp.Float("step", 0, 0.55, step=0.1)
    hp.Float("near one", 0.5, 0.999, sampling="reverse_log"), hp.Fixed("fixed", "yes")
    hp.Float("rates", 1e-4, 1e-2, step=10, sampling="log"), hp.Boolean("flag")
    hp.Choice("kind", ["a", "b"]), hp.Float("one", 2, 2)
    for kind, sizes in (("a", [1, 2]), ("b", [3, 4])):
        with hp.conditional_scope("kind", [kind]):
            hp.Choice("size", sizes)
    with hp.conditional_scope("kind", ["a"]):
        hp.Float("only a", -1, 1)


@pytest.mark.parametrize(
    "sampler",
    [
        None,
        optuna.samplers.RandomSampler(seed=1),
        optuna.samplers.NSGAIISampler(population_size=4, seed=1),
    ],
)
def test_every_kind_of_hyperparameter_takes_only_its_own_values(sampler):
    oracle, _ = play(
        memtune.OptunaSearch, every_kind, lambda **_: 1, lambda log, **_: log, 25, sampler=sampler
    )
    stepped = {
        hp.name: list(hp.values) for hp in oracle.hyperparameters.space if getattr(hp, "step", 0)
    }
    for trial, told in zip(oracle.trials.values(), oracle.study.trials, strict=True):
        values = trial.hyperparameters.values
        assert all(values[name] in stepped[name] for name in ("int", "powers", "step", "rates"))
        assert (values["fixed"], values["one"], type(values["flag"])) == ("yes", 2, bool)
        assert 0.5 <= values["near one"] <= 0.999
        assert values["size"] in {"a": [1, 2], "b": [3, 4]}[values["kind"]]
        assert ("only a" in values) == ("only a" in told.params) == (values["kind"] == "a")
        assert (told.params["log"], told.params["powers"]) == (values["log"], values["powers"])
        assert len(told.params) == len(values)
        assert told.distributions["log"] == optuna.distributions.IntDistribution(1, 1000, log=True)


def test_late_declarations_pruning_and_failures_reach_the_study_without_invented_scores():
    def trial(hp):
        case = hp.Choice("case", ["fine", "large", "bug"])
        touch(200 * (case == "large"))
        assert case != "bug"
        return 1.0

    tuner = search(trial, "process", max_ram_mb=100)
    told = {one.params["case"]: one for one in tuner.study.trials}
    assert len(told) == len(tuner.study.trials) == len(tuner.memory_table()) == 3
    assert [told[case].state.name for case in ("fine", "large", "bug")] == [
        "COMPLETE",
        "PRUNED",
        "FAIL",
    ]
    assert told["large"].values is None
    assert told["fine"].constraints["memory"] < 0 < told["large"].constraints["memory"]


def unit(hp):
    return hp.Float("x", 0, 1)


@pytest.mark.parametrize("storage", [None, "sqlite:///study.db"])
def test_it_resumes_and_overwrite_starts_another_study(storage):
    first = search(unit, max_trials=3, storage=storage).memory_table()
    tuner = search(unit, max_trials=5, storage=storage)
    xs = [one.params["x"] for one in tuner.study.trials]
    assert xs == list(tuner.memory_table().hp_x)
    assert (xs[:3], len(set(xs))) == (list(first.hp_x), 5)
    assert len(search(unit, max_trials=1, storage=storage, overwrite=True).study.trials) == 1
    if storage:
        assert len(optuna.load_study(study_name="untitled_project", storage=storage).trials) == 5


def test_an_interrupted_trial_is_told_once_it_has_run_again():
    def trial(hp):
        if not Path("resumed").exists():
            raise KeyboardInterrupt
        return unit(hp)

    with pytest.raises(KeyboardInterrupt):
        search(trial, max_trials=2, storage="sqlite:///study.db")
    Path("resumed").touch()
    study = search(trial, max_trials=2, storage="sqlite:///study.db").study
    assert [one.state.name for one in study.trials] == ["FAIL", "COMPLETE", "COMPLETE"]


def test_a_queued_trial_and_a_sampler_that_comes_to_an_end():
    hp = keras_tuner.HyperParameters()
    unit(hp)
    sampler = optuna.samplers.GridSampler({"x": [0.25, 0.5]}, seed=1)
    tuner = scoring(unit, memtune.OptunaSearch)(
        hyperparameters=hp, sampler=sampler, isolation="inline"
    )
    tuner.study.enqueue_trial({"x": 0.9})
    tuner.search(verbose=0)
    assert sorted(tuner.memory_table().hp_x) == [0.25, 0.5, 0.9]


def test_with_a_peak_among_the_objectives_the_study_has_the_whole_front():
    def trial(hp):
        mib = hp.Choice("mib", [10, 60, 120])
        touch(mib)
        return {"val_accuracy": {10: 0.5, 60: 0.9, 120: 0.7}[mib]}

    tuner = search(trial, "process", objective=["val_accuracy", "max_gpu_mb"])
    assert [one.name for one in tuner.study.directions] == ["MAXIMIZE", "MINIMIZE"]
    assert sorted(one.params["mib"] for one in tuner.study.best_trials) == [10, 60]
    assert list(tuner.pareto_front().hp_mib) == [10, 60]
    assert tuner.get_best_hyperparameters()[0]["mib"] == 60


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": "tpe"}, "sampler takes a sampler"),
        ({"storage": "study.db"}, "sqlite:///study.db"),
        ({"samplr": None}, "Unrecognized argument samplr"),
    ],
)
def test_a_bad_argument(options, message):
    with pytest.raises(ValueError, match=message):
        memtune.OptunaSearch(build_small, **options)
    assert not list(Path().iterdir())


def test_a_storage_that_cannot_be_opened_says_so():
    with pytest.raises(memtune.MemtuneError, match="Optuna cannot open its storage"):
        search(unit, storage="sqlite:///no/such/folder.db")


def plane(hp):
    hp.Int("width", 1, 200), hp.Int("depth", 1, 8), hp.Float("rate", 0, 1)


def area(width, depth, rate):
    return 5 + width * depth / 4


def larger_is_better(width, depth, rate):
    return np.log(width * depth) - (rate - 0.3) ** 2


@pytest.mark.parametrize(
    ("kind", "trials"), [(memtune.OptunaSearch, 30), (memtune.BayesianOptimization, 18)]
)
def test_a_sampler_that_is_drawn_past_the_budget_keeps_to_its_edge(kind, trials):
    oracle, needs = play(kind, plane, area, larger_is_better, trials)
    assert 0 < np.mean(needs > 100) <= 0.35
    assert np.sum(np.abs(needs - 100) < 10) >= 5
    assert len(oracle.trials) == trials
    assert len({str(one.hyperparameters.values) for one in oracle.trials.values()}) == trials
    if kind is memtune.OptunaSearch:
        assert (
            len(oracle.study.get_trials(states=(TrialState.COMPLETE, TrialState.PRUNED))) == trials
        )
        assert len(oracle.study.trials) == trials


def test_random_search_draws_the_same_whatever_fits():
    _, needs = play(memtune.RandomSearch, plane, area, larger_is_better, 20)
    free, _ = play(memtune.RandomSearch, plane, lambda **_: 1, larger_is_better, 20)
    assert list(needs) == [area(**one.hyperparameters.values) for one in free.trials.values()]


def test_a_sampler_that_holds_a_value_fixed_is_not_moved_off_it():
    sampler = optuna.samplers.PartialFixedSampler({"depth": 8}, optuna.samplers.TPESampler(seed=1))
    oracle, needs = play(memtune.OptunaSearch, plane, area, larger_is_better, 15, sampler=sampler)
    assert {one.hyperparameters["depth"] for one in oracle.trials.values()} == {8}
    assert 0 < sum(needs > 100) < 8


@pytest.mark.parametrize("storage", [None, "sqlite:///study.db"])
def test_a_grid_sampler_resumes_on_its_grid(storage):
    hp = keras_tuner.HyperParameters()
    unit(hp)
    for trials in (2, 9, 9):
        sampler = optuna.samplers.GridSampler({"x": [0.1, 0.2, 0.3]}, seed=1)
        tuner = search(
            unit, hyperparameters=hp, sampler=sampler, storage=storage, max_trials=trials
        )
    assert sorted(tuner.memory_table().hp_x) == [0.1, 0.2, 0.3]


def test_a_stored_study_is_only_this_projects_under_this_budget():
    def trial(hp):
        return -float(touch(hp.Choice("mib", [10, 100])).size)

    url = "sqlite:///study.db"
    search(trial, "process", max_ram_mb=200)
    strangers = optuna.create_study(storage=url, study_name="untitled_project")
    assert search(trial, "process", storage=url, max_ram_mb=200).study.best_params == {"mib": 100}
    assert search(trial, "process", storage=url, max_ram_mb=50).study.best_params == {"mib": 10}
    assert strangers.trials == []


def test_a_queued_value_holds_for_a_name_that_is_declared_late():
    tuner = scoring(unit, memtune.OptunaSearch)(max_trials=1)
    tuner.study.enqueue_trial({"x": 0.7})
    tuner.search(verbose=0)
    assert (tuner.study.best_params, tuner.study.best_value) == ({"x": 0.7}, 0.7)


@pytest.mark.filterwarnings("error::UserWarning")
def test_awkward_steps_and_a_name_with_two_types_at_the_edge():
    def declare(hp):
        hp.Float("tiny", 1e-14, 5e-14, step=1e-14), hp.Float("third", 0, 1, step=1 / 3)
        hp.Boolean("counted")
        with hp.conditional_scope("counted", [True]):
            hp.Int("size", 1, 200)
        with hp.conditional_scope("counted", [False]):
            hp.Choice("size", ["small", "large"])

    def need(size, **_):
        return {"small": 10, "large": 200}.get(size, size)

    oracle, needs = play(memtune.OptunaSearch, declare, need, need, 15)
    assert (len(needs), max(needs) > 100) == (15, True)
    assert {one.hyperparameters["third"] for one in oracle.trials.values()} <= {0, 1 / 3, 2 / 3, 1}


def test_a_sampler_whose_package_is_missing_is_refused_at_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "cmaes", None)
    with pytest.raises(ValueError, match="pip install cmaes"):
        memtune.OptunaSearch(build_small, sampler=optuna.samplers.CmaEsSampler())


class IgnoringConstraints(optuna.samplers.RandomSampler):
    """Ends a trial as `CmaEsSampler` does, which samples only with a package of its own."""

    def after_trial(self, *args):
        optuna.samplers.CmaEsSampler().after_trial(*args)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("budget", "names"), [(None, []), (500, ["memory"])])
def test_only_a_budget_is_a_constraint_and_no_sampler_warns_of_it(budget, names):
    search(unit, max_trials=1, max_ram_mb=budget)
    study = search(unit, max_trials=2, max_ram_mb=budget, sampler=IgnoringConstraints()).study
    assert [list(one.constraints) for one in study.trials] == [names] * 2


class GridOfOptuna50(optuna.samplers.GridSampler):
    """That version takes every trial to be on the grid, once one place on it is left."""

    def after_trial(self, study, trial, state, values):
        if "grid_id" not in trial.system_attrs:
            raise KeyError("grid_id")
        super().after_trial(study, trial, state, values)


@pytest.mark.parametrize("sampler", [optuna.samplers.GridSampler, GridOfOptuna50])
def test_a_queued_trial_with_one_place_left_on_the_grid(sampler):
    hp = keras_tuner.HyperParameters()
    unit(hp)
    kind = scoring(unit, memtune.OptunaSearch)
    tuner = kind(hyperparameters=hp, sampler=sampler({"x": [0.25]}), isolation="inline")
    tuner.study.enqueue_trial({"x": 0.9})
    tuner.search(verbose=0)
    assert [one.value for one in tuner.study.trials] == [0.9, 0.25]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_bayesian_optimization_gets_past_a_pruned_first_trial():
    first = iter([200])
    oracle, needs = play(
        memtune.BayesianOptimization,
        unit,
        lambda x: next(first, 1),
        lambda x: x,
        5,
        num_initial_points=2,
    )
    assert list(needs) == [200, 1, 1, 1, 1]
    assert len(oracle.gpr.X_train_) == 3


def test_an_infinite_choice_does_not_break_the_model_of_memory():
    def declare(hp):
        hp.Int("width", 1, 200), hp.Choice("clip", [1.0, float("inf")])

    _, needs = play(memtune.OptunaSearch, declare, lambda width, **_: width, lambda **_: 1, 8)
    assert (len(needs), max(needs[:-1]) > 100) == (8, True)

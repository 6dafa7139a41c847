"""New trials take their values from the space that the code declares now, and old trials stay."""

import keras
import keras_tuner
import numpy as np
import optuna
import pytest

import memtune
from memtune import MemtuneError
from tests.support import classifier, digits, scoring

KINDS = [
    memtune.RandomSearch,
    memtune.GridSearch,
    memtune.BayesianOptimization,
    memtune.OptunaSearch,
]


def tuner(declare, kind, in_build=True, **options):
    """Its trials score the number of their values, without a model."""

    def trial(hp, **_):
        declare(hp)
        return float(len(str(hp.values)))

    def build(hp):
        declare(hp)

    hypermodel = build if in_build else None
    return scoring(trial, kind)(hypermodel, **{"seed": 1, "isolation": "inline", **options})


def search(*args, **options):
    searcher = tuner(*args, **options)
    searcher.search(verbose=0)
    return [trial.hyperparameters.values for trial in searcher.oracle.trials.values()]


def choice(*values):
    return lambda hp: hp.Choice("x", list(values))


@pytest.mark.parametrize("in_build", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_a_search_that_had_used_up_its_space_goes_on_in_the_new_one(kind, in_build):
    options = {"max_trials": 9, "in_build": in_build}
    options |= {"storage": "sqlite:///study.db"} if kind is memtune.OptunaSearch else {}
    options |= {"num_initial_points": 9} if kind is memtune.BayesianOptimization else {}
    old = search(choice("a", "b"), kind, **options)
    assert search(choice("a", "b"), kind, **options) == old
    values = search(choice("b", "c", "d"), kind, **options)
    assert values[:2] == old
    assert sorted(one["x"] for one in values[2:]) == ["c", "d"]


@pytest.mark.parametrize("in_build", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_moved_added_removed_and_conditional_hyperparameters(kind, in_build):
    def before(hp):
        hp.Int("moved", 1, 9), hp.Choice("removed", ["p", "q"])
        with hp.conditional_scope("moved", list(range(99))):
            hp.Choice("child", [1, 2])

    def after(hp):
        hp.Int("moved", 20, 29), hp.Boolean("added")
        with hp.conditional_scope("moved", list(range(99))):
            hp.Choice("child", [7, 8])

    options = {"num_initial_points": 2} if kind is memtune.BayesianOptimization else {}
    old = search(before, kind, in_build, max_trials=2, **options)
    values = search(after, kind, in_build, max_trials=5, **options)
    assert (values[:2], len(values)) == (old, 5)
    for one in values[2:]:
        assert (one.keys(), one["moved"] >= 20) == ({"moved", "added", "child"}, True)
        assert one["child"] >= 7


@pytest.mark.parametrize("kind", [memtune.GridSearch, memtune.OptunaSearch])
def test_a_range_that_only_a_trial_can_declare_holds_from_the_first_new_trial(kind):
    def declare(*values):
        return lambda hp: hp.Choice("x", [*values])

    search(declare(1, 2, 3), kind, False, max_trials=1)
    values = search(declare(4, 5, 6), kind, False, max_trials=9)
    assert sorted(one["x"] for one in values[1:]) == [4, 5, 6]


def test_the_hyperparameters_argument_and_an_interrupted_trial_follow_the_new_space():
    def fixed(value):
        hp = keras_tuner.HyperParameters()
        hp.Fixed("x", value)
        return hp

    def interrupted(hp):
        raise KeyboardInterrupt

    kind = memtune.RandomSearch
    search(choice(1, 2), kind, hyperparameters=fixed(5))
    with pytest.raises(KeyboardInterrupt):
        search(interrupted, kind, False, hyperparameters=fixed(6))
    assert search(choice(1, 2), kind, hyperparameters=fixed(7)) == [{"x": 5}, {"x": 7}]


def test_hyperband_promotes_no_trial_from_outside_the_present_space():
    class Interrupted(memtune.Hyperband):
        def pre_create_trial(self):
            if len(self.oracle.trials) == 3:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search(lambda hp: hp.Float("x", 0, 1), Interrupted, max_epochs=3)
    values = search(lambda hp: hp.Float("x", 2, 3), memtune.Hyperband, max_epochs=3)
    assert [one["x"] >= 2 for one in values] == [False] * 3 + [True] * (len(values) - 3)
    assert any("tuner/trial_id" in one for one in values)


def test_an_old_trial_loads_after_its_range_has_moved_and_a_choice_was_added():
    def grid(units, activation, max_trials):
        def build(hp):
            return classifier(keras.layers.Dense(hp.Choice("units", units), activation(hp)))

        searcher = memtune.GridSearch(build, "loss", max_trials)
        searcher.search(*digits(), verbose=0)
        return searcher

    grid([4], lambda hp: "relu", 1)
    searcher = grid([8], lambda hp: hp.Choice("activation", ["tanh", "relu"]), 2)
    assert list(searcher.memory_table().hp_units) == [4, 8]
    hidden = [searcher.load_model(one).layers[0] for one in searcher.oracle.trials.values()]
    assert [(one.units, one.activation.__name__) for one in hidden] == [(4, "relu"), (8, "tanh")]


def layered(hp):
    hp.Int("units", 16, 64, step=16)
    for number in range(hp.Int("layers", 1, 3)):
        hp.Boolean(f"norm_{number}")


@pytest.mark.parametrize("in_build", [True, False])
def test_a_queued_name_or_value_that_the_space_lacks_is_refused_and_a_right_one_runs(in_build):
    searcher = tuner(layered, memtune.OptunaSearch, in_build, max_trials=1)
    for wrong, said in [
        ({"unit": 48}, 'given "unit".*Did you mean "units"'),
        ({"units": 480}, 'given 480 for "units"'),
        ({"units": "48"}, "given '48' for"),
    ]:
        searcher.study.enqueue_trial(wrong)
        with pytest.raises(MemtuneError, match=said):
            searcher.search(verbose=0)
    assert len(searcher.memory_table()) == 0
    searcher.study.enqueue_trial({"units": np.int64(48), "layers": 3, "norm_2": True})
    searcher.search(verbose=0)
    [row] = searcher.memory_table().itertuples()
    assert (row.hp_units, row.hp_layers, row.hp_norm_2) == (48, 3, True)


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_a_misspelt_name_in_hyperparameters_or_in_a_sampler_is_refused():
    def fixed(name, value):
        hp = keras_tuner.HyperParameters()
        hp.Fixed(name, value)
        return {"hyperparameters": hp}

    sampler = optuna.samplers.PartialFixedSampler({"unit": 48}, optuna.samplers.RandomSampler())
    for options in (fixed("unit", 48), {"sampler": sampler}):
        with pytest.raises(MemtuneError, match=r'"unit".*Did you mean "units"'):
            search(layered, memtune.OptunaSearch, max_trials=1, **options)
    [values] = search(layered, memtune.OptunaSearch, max_trials=1, **fixed("norm_2", True))
    assert values["norm_2"] is True

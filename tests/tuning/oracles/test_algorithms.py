"""keras-tuner's algorithms, with some of their trials pruned."""

import collections
import os
from pathlib import Path

import keras
import keras_tuner
import pytest

import memtune
from memtune.core.result import PrunedBeforeTraining
from tests.support import Scripted, classifier, digits, scoring, touch

CALLER = os.getpid()


def bowl(hp):
    """Least at x = 0.7. Above x = 0.5 it is too large for a budget of 60 MiB."""
    assert os.getpid() != CALLER
    x = hp.Float("x", 0, 1)
    touch(200 if x > 0.5 else 0)
    return (x - 0.7) ** 2


def prune_if(condition):
    if condition:
        raise PrunedBeforeTraining("It is too large.")


def inline_bowl(hp):
    """The same without a process or any memory, for algorithms that ask only what was pruned."""
    prune_if(hp["x"] > 0.5)
    return (hp["x"] - 0.7) ** 2


def space(**choices):
    hp = keras_tuner.HyperParameters()
    hp.Float("x", 0, 1, **choices)
    return hp


def rounds_of(tuner):
    completed = (t for t in tuner.oracle.trials.values() if t.status == "COMPLETED")
    values = (trial.hyperparameters.values for trial in completed)
    return collections.Counter((one["tuner/bracket"], one["tuner/round"]) for one in values)


def hyperband(function=inline_bowl, **options):
    kind = scoring(lambda hp, **_: function(hp), memtune.Hyperband)
    return kind(
        None, None, 4, 2, seed=1, isolation="inline", **{"hyperparameters": space(), **options}
    )


@pytest.fixture(scope="module")
def stock_rounds(tmp_path_factory):
    kind = scoring(lambda hp, **_: hp["x"], keras_tuner.Hyperband)
    tuner = kind(None, None, 4, 2, hyperparameters=space(), directory=tmp_path_factory.mktemp("hb"))
    tuner.search(verbose=0)
    return rounds_of(tuner)


def test_hyperband_fills_and_promotes_as_it_would_with_no_budget(stock_rounds):
    tuner = hyperband()
    tuner.search(verbose=0)
    assert (tuner.memory_table().status == "pruned").sum() >= 4
    assert rounds_of(tuner) == stock_rounds
    assert stock_rounds[2, 2] == 1


def test_hyperband_replaces_a_candidate_that_is_pruned_only_once_promoted(stock_rounds):
    def outgrows(hp):
        prune_if(hp["x"] < 0.3 and hp["tuner/round"])
        return hp["x"]

    tuner = hyperband(outgrows)
    tuner.search(verbose=0)
    assert "pruned" in set(tuner.memory_table().status)
    assert rounds_of(tuner) >= stock_rounds


def test_hyperband_promotes_what_it_has_when_the_space_runs_out():
    tuner = hyperband(hyperparameters=space(step=0.2))
    tuner.search(verbose=0)
    assert rounds_of(tuner) == {(2, 0): 3, (2, 1): 2, (2, 2): 1}


class Counting(keras_tuner.HyperModel):
    """Its last bias counts the epochs that its weights have been through."""

    def build(self, hp):
        hp.Float("x", 0, 1)
        return classifier()

    def fit(self, hp, model, callbacks, initial_epoch, epochs, **kwargs):
        prune_if(hp["x"] > 0.8)
        bias = model.weights[-1]
        bias.assign(bias + epochs - initial_epoch)
        callbacks[-1].set_model(model)
        callbacks[-1].on_epoch_end(epochs, {"loss": 0})
        return {"loss": hp["x"] / epochs, "epochs_seen": bias.numpy()[0]}


def checkpoints():
    return len(list(Path().glob("*/trial_*/checkpoint.weights.h5")))


def test_promoted_trials_go_on_from_their_weights_which_keep_checkpoints_spares():
    on_disk = []

    class Watching(memtune.Hyperband):
        def pre_create_trial(self):
            on_disk.append(checkpoints())

    tuner = Watching(Counting(), "loss", 4, 2, seed=1, keep_checkpoints=2, isolation="inline")
    tuner.search(verbose=0)

    assert set(tuner.memory_table().status) == {"completed", "pruned"}
    for trial in tuner.oracle.get_best_trials(99):
        assert trial.metrics.get_last_value("epochs_seen") == trial.hyperparameters["tuner/epochs"]
    assert max(on_disk) <= 6
    assert checkpoints() == 2
    assert len(tuner.get_best_models(2)) == 2
    with pytest.raises(memtune.MemtuneError, match="keep_checkpoints=2 keeps only"):
        tuner.get_best_models(3)


def test_hyperband_trains_real_models():
    def build(hp):
        assert os.getpid() != CALLER
        return classifier(keras.layers.Dense(hp.Int("units", 2, 3)), run_eagerly=True)

    tuner = memtune.Hyperband(build, "val_loss", max_epochs=2, factor=2, predict=False)
    tuner.search(*digits(8), validation_split=0.25, verbose=0)
    assert isinstance(tuner, keras_tuner.Hyperband)
    assert set(tuner.memory_table().status) == {"completed"}


def grid(hp):
    mib = hp.Choice("mib", [200, 1, 201])
    prune_if(mib > 1 and os.getpid() == CALLER)  # In a process of its own, it is killed.
    touch(mib)
    if hp.Boolean("deep"):
        with hp.conditional_scope("deep", [True]):
            hp.Int("depth", 1, 2)
    return 0.0


def fitting_combinations(tuner):
    return [trial.hyperparameters.values for trial in tuner.oracle.get_best_trials(99)]


WHOLE_GRID = [
    {"mib": 1, "deep": False},
    {"mib": 1, "deep": True, "depth": 1},
    {"mib": 1, "deep": True, "depth": 2},
]


def test_a_grid_visits_all_that_fits_even_what_its_pruned_default_never_declared():
    tuner = scoring(grid, memtune.GridSearch)(max_ram_mb=60)
    tuner.search(verbose=0)
    assert fitting_combinations(tuner) == WHOLE_GRID


def test_a_grid_resumes():
    for max_trials in (1, 2, None):
        tuner = scoring(grid, memtune.GridSearch)(max_trials=max_trials, isolation="inline")
        tuner.search(verbose=0)
    assert fitting_combinations(tuner) == WHOLE_GRID


def test_a_grid_does_not_give_up_in_a_long_run_of_pruned_trials():
    assert scoring(grid, memtune.GridSearch)()._Tuner__options.most_pruned_in_a_row is None
    assert scoring(grid, memtune.RandomSearch)()._Tuner__options.most_pruned_in_a_row == 50


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_bayesian_optimization_proposes_as_keras_tuner_with_no_budget():
    def proposals(base, name, **options):
        kind = scoring(lambda hp: (hp["x"] - 0.7) ** 2, base)
        tuner = kind(
            None, None, 5, 3, seed=1, hyperparameters=space(), project_name=name, **options
        )
        tuner.search(verbose=0)
        return [trial.hyperparameters.values for trial in tuner.oracle.trials.values()]

    ours = proposals(memtune.BayesianOptimization, "ours", isolation="inline")
    assert ours == proposals(keras_tuner.BayesianOptimization, "stock")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_bayesian_optimization_gets_past_pruned_points():
    kind = scoring(bowl, memtune.BayesianOptimization)
    tuner = kind(max_trials=6, seed=1, hyperparameters=space(), max_ram_mb=60)
    tuner.search(verbose=0)
    table = tuner.memory_table()
    assert (table.status == "completed").sum() == 6
    assert len(table) < 20
    assert table[table.status == "pruned"].hp_x.is_unique


def test_a_users_subclass_of_a_keras_tuner_oracle_keeps_its_overrides_and_gains_ours(stock_rounds):
    class Mine(keras_tuner.oracles.HyperbandOracle):
        def populate_space(self, trial_id):
            self.asked = True
            return super().populate_space(trial_id)

    oracle = Mine(max_epochs=4, factor=2, seed=1, hyperparameters=space())
    tuner = scoring(inline_bowl)(oracle=oracle, isolation="inline")
    tuner.search(verbose=0)
    assert oracle.asked
    assert rounds_of(tuner) == stock_rounds


def test_keep_checkpoints_keeps_the_best_at_every_moment():
    kept = []

    class Saving(memtune.Tuner):
        def run_trial(self, trial, **kwargs):
            Path(self._get_checkpoint_fname(trial.trial_id)).touch()
            return 1 / trial.hyperparameters["case"]

        def pre_create_trial(self):
            kept.append([int(path.parent.name[6:]) for path in sorted(Path().rglob("*.h5"))])

    Saving(Scripted([2, 1, 0, 4, 3]), keep_checkpoints=2, isolation="inline").search(verbose=0)
    assert kept == [[], [0], [0, 1], [0, 1], [0, 3], [3, 4]]


def test_a_failed_trial_does_not_make_hyperband_keep_its_brackets_weights():
    class Saving(memtune.Hyperband):
        def run_trial(self, trial, **kwargs):
            Path(self._get_checkpoint_fname(trial.trial_id)).touch()
            return float("nan") if int(trial.trial_id) == 3 else trial.hyperparameters["x"]

    hp = keras_tuner.HyperParameters()
    hp.Float("x", 0, 1)
    Saving(hyperparameters=hp, max_epochs=9, seed=1, keep_checkpoints=2, isolation="inline").search(
        verbose=0
    )
    assert checkpoints() == 2


def test_a_grid_opens_a_project_whose_trials_are_off_the_grid():
    def anywhere(hp):
        return hp.Float("x", 0, 1)

    scoring(anywhere)(max_trials=2, isolation="inline").search(verbose=0)
    assert len(scoring(anywhere, memtune.GridSearch)().memory_table()) == 2

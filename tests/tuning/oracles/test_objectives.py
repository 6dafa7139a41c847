"""Peaks as metrics and objectives."""

import keras
import keras_tuner
import pytest

import memtune
from tests.support import Scripted, classifier, digits, touch, tuner_for


class Staged(keras_tuner.HyperModel):
    """Takes "case" MiB. Its score is better for more, and best at the second of three epochs."""

    def build(self, hp):
        return classifier(run_eagerly=True)

    def fit(self, hp, model, callbacks, **kwargs):
        mib = touch(hp.values["case"]).size / 2**20

        def stage(epoch, logs):
            logs["val_accuracy"] = [0.1, 0.5, 0.2][epoch] + mib / 1000
            model.weights[-1].assign([epoch, epoch])

        stager = keras.callbacks.LambdaCallback(on_epoch_end=stage)
        return model.fit(*digits(8), epochs=3, callbacks=[stager, *callbacks], verbose=0)


def search(objective):
    oracle = Scripted([200, 1])
    oracle.objective = memtune.Oracle(objective).objective
    tuner = memtune.Tuner(oracle, Staged(), predict=False)
    tuner.search(verbose=0)
    return tuner


@pytest.mark.parametrize("objective", ["val_accuracy", ["val_accuracy", "max_gpu_mb"]])
def test_the_other_objectives_pick_the_epoch_at_which_the_peak_is_recorded(objective, capsys):
    tuner = search(objective)
    [best] = tuner.oracle.get_best_trials()
    assert best.score == pytest.approx(0.7)
    [observation] = best.metrics.get_history("peak_ram_mb")
    assert observation.step == best.best_step == 1
    assert observation.value == [tuner.memory_table().peak_ram_mb[0]]
    assert not best.metrics.exists("peak_gpu_mb")
    assert tuner.get_best_models()[0].weights[-1].numpy()[0] == 1
    assert "Memory alone" not in capsys.readouterr().err


@pytest.mark.parametrize("objective", ["max_gpu_mb", "peak_ram_mb"])
def test_memory_alone_picks_the_smallest_and_gives_a_hint(objective, capsys):
    tuner = search(objective)
    table = tuner.memory_table()
    [best] = tuner.oracle.get_best_trials()
    assert best.hyperparameters.values == {"case": 1}
    assert list(table.score) == list(table.peak_ram_mb)
    [observation] = best.metrics.get_history("peak_ram_mb")
    assert (observation.step, observation.value) == (2, [best.score])
    assert tuner.get_best_models()[0].weights[-1].numpy()[0] == 2
    assert 'objective=["val_accuracy", "max_' in capsys.readouterr().err


@pytest.mark.parametrize("result", [0.5, {"accuracy": 0.5}, [0.5, 0.7]])
def test_a_memory_objective_needs_nothing_of_what_a_trial_returns(result):
    class Returning(memtune.Tuner):
        def run_trial(self, trial, **kwargs):
            touch(80)
            return result

    tuner = Returning(objective="max_ram_mb", max_trials=1)
    tuner.search(verbose=0)
    assert tuner.memory_table().score[0] == pytest.approx(80, abs=10)


SCORES = {1: 0.3, 40: 0.2, 80: 0.8, 120: 0.7, 160: 0.9, 900: 1.0}


def traded(kind=memtune.GridSearch, **options):
    class Trading(kind):
        def run_trial(self, trial, **kwargs):
            mib = trial.hyperparameters.Choice("mib", list(SCORES))
            touch(mib)
            return {"val_accuracy": SCORES[mib]}

        def load_model(self, trial):
            return trial.hyperparameters["mib"]

    return Trading(**{"objective": ["val_accuracy", "max_gpu_mb"], "max_ram_mb": 300, **options})


def test_the_front_and_the_best_under_a_tighter_budget():
    tuner = traded()
    assert tuner.pareto_front().empty
    tuner.search(verbose=0)
    front = tuner.pareto_front()
    assert list(front.hp_mib) == [1, 80, 160]
    assert list(front.columns) == list(tuner.memory_table().columns)
    assert tuner.get_best_models(2) == [160, 80]
    assert tuner.get_best_models(9, max_gpu_mb=140) == [80, 120, 1, 40]
    assert tuner.get_best_hyperparameters(max_ram_mb="0.06GB")[0]["mib"] == 1
    assert list(traded(max_ram_mb=100).pareto_front().hp_mib) == [1, 80]
    assert list(traded(objective="val_accuracy").pareto_front().hp_mib) == [1, 80, 160]
    with pytest.raises(ValueError, match="max_gpu_mb takes"):
        tuner.get_best_models(max_gpu_mb="lots")


def test_a_tighter_budget_that_nothing_meets_says_what_would_do():
    tuner = tuner_for(lambda mib: float(touch(mib).size), [50])
    tuner.search(verbose=0)
    with pytest.raises(memtune.BudgetError, match=r"the smallest took 5\d MiB"):
        tuner.get_best_hyperparameters(max_gpu_mb=20)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(memtune.Hyperband, {"max_epochs": 2}), (memtune.BayesianOptimization, {"max_trials": 3})],
)
def test_two_objectives_work_on_the_other_tuners(kind, options):
    hp = keras_tuner.HyperParameters()
    hp.Choice("mib", list(SCORES))
    tuner = traded(kind, hyperparameters=hp, seed=1, **options)
    tuner.search(verbose=0)
    done = tuner.memory_table().query("status == 'completed'")
    assert list(done.score) == [SCORES[mib] for mib in done.hp_mib]
    assert tuner.pareto_front().score.iloc[-1] == done.score.max()

"""Peaks as metrics and objectives."""

import keras
import keras_tuner
import pytest

import memtune
from tests.support import Scripted, classifier, digits, touch


class Staged(keras_tuner.HyperModel):
    """Takes "case" MiB. Its score is better for more, and best at the second of three epochs."""

    def build(self, hp):
        return classifier()

    def fit(self, hp, model, callbacks, **kwargs):
        mib = touch(hp.values["case"]).size / 2**20

        def stage(epoch, logs):
            logs["val_accuracy"] = [0.1, 0.5, 0.2][epoch] + mib / 1000
            model.weights[-1].assign([epoch, epoch])

        stager = keras.callbacks.LambdaCallback(on_epoch_end=stage)
        return model.fit(*digits(), epochs=3, callbacks=[stager, *callbacks], verbose=0)


def search(objective):
    oracle = Scripted([200, 1])
    oracle.objective = memtune.Oracle(objective).objective
    tuner = memtune.Tuner(oracle, Staged())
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

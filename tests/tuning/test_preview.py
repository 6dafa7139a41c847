"""A search's predictions: beforehand, when there are none, and when they were not the trouble."""

import os
import re
from pathlib import Path

import keras
import keras_tuner
import numpy as np
import pytest
import tensorflow as tf

import memtune
from tests.support import Scripted, build_small, classifier, digits, touch

UNITS = [8, 256, 4096, 65536]


class Wide(keras_tuner.HyperModel):
    def build(self, hp):
        units = hp.Choice("units", UNITS)
        return classifier(keras.layers.Dense(units), keras.layers.Dense(units))

    def fit(self, hp, model, *args, callbacks, **kwargs):
        self.has_fitted = True
        logger = keras.callbacks.CSVLogger("log.csv")
        batch_size = hp.Fixed("batch_size", 16)
        history = model.fit(*args, batch_size=batch_size, callbacks=[*callbacks, logger], **kwargs)
        Path("trained").touch()
        return history


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_a_preview_predicts_what_a_search_does_and_leaves_no_trace(capsys):
    tuner = memtune.GridSearch(Wide(), "loss", max_ram_mb=100)
    before, state = files(), np.random.get_state()[1:3]
    table = tuner.preview(*digits(), callbacks=[keras.callbacks.TensorBoard("logs")])

    assert list(table.hp_units) == UNITS
    assert list(table.hp_batch_size) == [16] * 4
    assert list(table.fits) == [True, True, False, False]
    assert table.lower_bound_mb[3] > 16 * 1024
    printed = " ".join(capsys.readouterr().out.split())
    assert "2 of 4 (50%) are predicted to fit in the 100 MiB that max_ram_mb allows." in printed
    assert "Epoch 1/" not in printed
    assert f"Half need at most {table.predicted_ram_mb[1]:.0f} MiB" in printed
    assert files() == before
    assert sorted(os.listdir()) == ["untitled_project"]
    assert not tuner.oracle.trials
    assert not hasattr(tuner.hypermodel, "has_fitted")
    assert [hp.name for hp in tuner.oracle.get_space().space] == ["units"]
    np.testing.assert_equal(np.random.get_state()[1:3], state)

    tuner.search(*digits(), verbose=0)
    searched = tuner.memory_table()
    assert list(searched.status == "completed") == list(table.fits)
    assert searched.predicted_ram_mb[0] == table.predicted_ram_mb[0]


class Loop(keras_tuner.HyperModel):
    def build(self, hp):
        return classifier(keras.layers.Dense(hp.Int("units", 1, 99)))

    def fit(self, hp, model, **kwargs):
        model.optimizer.apply([keras.ops.ones(one.shape) for one in model.weights], model.weights)
        Path("trained").touch()
        return 0.0


def test_a_custom_loop_is_not_previewed_and_every_view_says_why(capsys):
    reason = "because Model.fit is not called, and a custom training loop cannot be traced."
    tuner = memtune.Tuner(Loop(), max_trials=1, max_ram_mb=500)
    table = tuner.preview(num_samples=2)
    assert list(table.fits.isna()) == [True, True]
    assert not Path("trained").exists()
    assert f"for 2 trials, {reason}" in " ".join(capsys.readouterr().out.split())

    tuner.search()
    assert f"No peak was predicted for one trial, {reason}" in capsys.readouterr().err
    tuner.memory_summary()
    assert reason in " ".join(capsys.readouterr().out.split())


def test_a_preview_stops_if_each_candidate_would_do_all_its_work(monkeypatch):
    class WithoutKeras(memtune.Tuner):
        def run_trial(self, trial):
            with open("runs.txt", "a") as file:
                file.write("x")
            return trial.hyperparameters.Float("depth", 0, 1)

    monkeypatch.setattr("memtune.tuning.preview._MOST_WORK_SECONDS", 0)
    with pytest.warns(UserWarning, match="ran to its end without training a Keras model"):
        assert len(WithoutKeras().preview()) == 1
    assert Path("runs.txt").read_text() == "x"


def test_a_preview_of_candidates_that_fail(capsys):
    def build(hp):
        return classifier(keras.layers.Dense(hp.Choice("units", [1, -1])))

    tuner = memtune.Tuner(build, "loss")
    assert "ValueError" in tuner.preview(*digits()).message[1]
    assert "1 failed before training, the first with: ValueError" in capsys.readouterr().out
    with pytest.raises(TypeError, match="epoch"):
        memtune.Tuner(build_small, "loss").preview(*digits(), epoch=1, num_samples=1)
    with pytest.raises(ValueError, match="num_samples takes a whole number"):
        tuner.preview(*digits(), num_samples=0)


def test_a_pruned_trials_message_gives_the_prediction_that_the_table_does():
    def build(hp):
        return classifier(keras.layers.Dense(hp.values.get("case", 1), "relu"))

    tuner = memtune.Tuner(Scripted([2048, 16384], objective="loss"), build, max_ram_mb=200)
    tuner.search(*digits(2048), batch_size=2048, verbose=0)
    row = tuner.memory_table().iloc[1]
    record = tuner.oracle.memory_records[row.trial_id]
    assert row.reason == "predicted"
    assert record.predicted_ram_bytes != record.estimated_ram_bytes
    assert re.search(r"probably (\d+)", row.message)[1] == f"{row.predicted_ram_mb:.0f}"


def test_a_later_execution_that_does_not_fit_is_blamed_on_memory_left_behind(capsys):
    class Leaking(keras_tuner.HyperModel):
        def build(self, hp):
            return classifier()

        def fit(self, hp, model, **kwargs):
            model.hoard = touch(hp["case"])
            history = keras.callbacks.History()
            history.set_model(model)
            history.history = {"loss": [0.0]}
            return history

    oracle = Scripted([150, 300, 0], objective="loss")
    tuner = memtune.Tuner(oracle, Leaking(), executions_per_trial=2, max_ram_mb=250)
    tuner.search(verbose=0)
    leaked, large, _ = tuner.memory_table().message
    assert "fitted in 1 of its 2 executions and not in the next, so memory was left" in leaked
    assert leaked in capsys.readouterr().err
    assert large.startswith("Ended on reaching")


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return digits(20_000)


@pytest.mark.parametrize(
    "validation",
    [
        lambda: {"validation_data": tf.data.Dataset.from_tensors(digits(20_000))},
        lambda: {"validation_data": Batches()},
        lambda: {
            "validation_data": digits(20_000),
            "validation_batch_size": 20_000,
            "validation_freq": 2,
        },
    ],
    ids=["tf.data", "PyDataset", "validation_freq"],
)
def test_a_validation_batch_that_does_not_fit_is_foreseen(validation):
    def build(hp):
        return classifier(keras.layers.Dense(hp.Choice("units", [8, 4096])))

    tuner = memtune.Tuner(build, "loss", seed=1, max_ram_mb=150)
    assert list(tuner.preview(*digits(), epochs=2, **validation()).fits) == [True, False]

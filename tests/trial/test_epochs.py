"""What a trial reports as it runs: its epochs, and whatever it writes to its `trial`."""

import os
import signal
from pathlib import Path

import keras
import keras_tuner
import pytest

import memtune
from tests.support import Scripted, classifier, digits, touch, tuner_for


def eager():
    return classifier(run_eagerly=True)


def build(hp):
    hp.Int("unused", 0, 99)
    return eager()


def keys_of(table):
    return list(table[["trial_id", "execution", "epoch"]].itertuples(index=False, name=None))


@pytest.mark.parametrize("options", [{}, {"isolation": "inline"}, {"parallel": 2}], ids=str)
def test_every_epoch_of_every_execution_is_in_the_table(options):
    tuner = memtune.Tuner(build, "val_loss", 2, executions_per_trial=2, predict=False, **options)
    assert list(tuner.epoch_table()) == ["trial_id", "execution", "epoch"]
    adding = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update(epoch=[7, 8]))
    tuner.search(*digits(8), epochs=2, validation_split=0.25, callbacks=[adding], verbose=0)

    table = memtune.Tuner(build, "val_loss", 2).epoch_table()
    assert keys_of(table) == [(trial, run, n) for trial in "01" for run in (0, 1) for n in (0, 1)]
    assert set(table) - {"trial_id", "execution", "epoch"} == {
        *("accuracy", "loss", "val_accuracy", "val_loss", "log_epoch")
    }
    assert table.log_epoch[0] == [7, 8]
    best = table.groupby(["trial_id", "execution"]).val_loss.min().groupby("trial_id").mean()
    assert list(best) == pytest.approx(list(tuner.memory_table().score))


def test_a_trial_that_is_cut_short_keeps_its_epochs_and_a_retry_starts_over():
    def trial(case):
        def end(epoch, logs):
            if epoch == 2 and case == "pruned":
                touch(600)
            elif epoch == 2 and case == "crashed":
                os.kill(os.getpid(), signal.SIGKILL)

        callback = keras.callbacks.LambdaCallback(on_epoch_begin=end)
        eager().fit(*digits(8), epochs=3, callbacks=[callback], verbose=0)
        return 0.0

    retries = {"max_retries_per_trial": 1}
    tuner = tuner_for(trial, ["pruned", "crashed", "completed"], retries, max_ram_mb=300)
    tuner.search(verbose=0)
    assert list(tuner.memory_table().status) == ["pruned", "failed", "completed"]
    assert list(tuner.epoch_table().groupby("trial_id").size()) == [2, 2, 3]


def test_a_custom_loop_and_the_folds_of_a_run_trial():
    class Loop(keras_tuner.HyperModel):
        def build(self, hp):
            return eager()

        def fit(self, hp, model, callbacks, **kwargs):
            for epoch in range(2):
                for callback in callbacks:
                    callback.set_model(model)
                    callback.on_epoch_end(epoch, {"loss": keras.ops.ones(()) * epoch})
            return 0.0

    tuner = memtune.Tuner(Scripted([0], objective="loss"), Loop(), project_name="loop")
    tuner.search(verbose=0)
    assert tuner.epoch_table().to_numpy().tolist() == [["0000", 0, 0, 0], ["0000", 0, 1, 1]]

    def folds(_):
        for _ in range(2):
            model = eager()
            model.fit(*digits(8), verbose=0)
            model.fit(*digits(8), initial_epoch=1, epochs=2, verbose=0)
        return 0.0

    tuner = tuner_for(folds)
    tuner.search(verbose=0)
    assert keys_of(tuner.epoch_table()) == [("0000", fold, n) for fold in (0, 1) for n in (0, 1)]


def test_a_damaged_line_is_named_and_an_unfinished_one_is_not():
    tuner = tuner_for(
        lambda _: eager().fit(*digits(8), epochs=2, verbose=0) and 0.0, isolation="inline"
    )
    tuner.search(verbose=0)
    path = Path(tuner.get_trial_dir("0000"), "epochs.jsonl")
    first, second = path.read_bytes().splitlines()
    path.write_bytes(b"\r\n".join([b"\xef\xbb\xbf" + first, b"\xff[", b"", second, second[:20]]))
    with pytest.warns(UserWarning, match=r"Line 2 of .*epochs.jsonl is damaged") as caught:
        assert list(tuner.epoch_table().epoch) == [0, 1]
    assert len(caught) == 1


class Writing:
    def run_trial(self, trial, **kwargs):
        trial.metrics.register("reward", "max")
        for step in range(2):
            trial.metrics.update("curve", 3.0 + step, step=step)
            trial.metrics.update("reward", step, step=step)
        trial.metrics.set_history("again", trial.metrics.get_history("curve"))
        self.oracle.get_trial(trial.trial_id).metrics.update("through_oracle", 1.0)
        self.oracle.update_trial(trial.trial_id, {"default_objective": 5.0})
        trial.metrics.metrics["curve"].update(trial.metrics.get_last_value("default_objective"), 2)
        trial.message, trial.folds = "A note.", [1, 2]
        trial.hyperparameters.values["added"] = 1


class ReturningResults:
    def run_trial(self, trial, **kwargs):
        trial.metrics.update("curve", 3.0, step=0)
        return 5.0


@pytest.mark.filterwarnings("ignore:The use case of calling:DeprecationWarning")
@pytest.mark.parametrize("writing", [Writing, ReturningResults])
def test_what_is_written_to_the_trial_is_kept_as_keras_tuner_keeps_it(writing):
    def ending_of(base):
        kind = type("Writing", (writing, base), {})
        tuner = kind(Scripted([0]), project_name=base.__module__)
        tuner.search(verbose=0)
        saved = kind(Scripted([0]), project_name=base.__module__).oracle.trials["0000"].get_state()
        saved["metrics"]["metrics"].pop("peak_ram_mb", None)
        return saved, getattr(tuner.oracle.trials["0000"], "folds", None)

    ours = ending_of(memtune.Tuner)
    assert ours == ending_of(keras_tuner.Tuner)
    assert (ours[0]["status"], ours[0]["score"]) == ("COMPLETED", 5)


def test_a_killed_trial_keeps_its_metrics_and_what_cannot_come_back_is_named():
    class Writing(memtune.Tuner):
        def run_trial(self, trial, **kwargs):
            trial.metrics.update("curve", 3.0)
            trial.model = keras.Sequential()
            return float(touch(trial.hyperparameters["case"]).sum())

    tuner = Writing(Scripted([400, 0]), max_ram_mb=200)
    with pytest.warns(UserWarning, match="trial.model is not plain data"):
        tuner.search(verbose=0)
    assert list(tuner.memory_table().status) == ["pruned", "completed"]
    assert tuner.oracle.trials["0000"].metrics.get_last_value("curve") == 3

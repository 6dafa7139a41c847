"""The ways in which people write their searches all run in another process."""

import functools
import os
import sys
import textwrap
from pathlib import Path

import keras
import keras_tuner
import numpy as np
import pytest
import tensorflow as tf
from sklearn.model_selection import KFold

import memtune
from tests.support import Scripted, build_small, classifier, digits, observe

CALLER = os.getpid()


def completed(tuner, *args, **kwargs):
    tuner.search(*args, verbose=0, **kwargs)
    table = tuner.memory_table()
    assert set(table.status) == {"completed"}, table.message[0]
    return table


class Clip(keras.layers.Layer):
    def __init__(self, limit, **kwargs):
        super().__init__(**kwargs)
        self.limit = limit

    def call(self, x):
        assert os.getpid() != CALLER or not tf.is_symbolic_tensor(x)
        return keras.ops.clip(x, -self.limit, self.limit)


class Seen(keras.metrics.Sum):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(keras.ops.ones_like(y_true))


def doubled_loss(y_true, y_pred):
    return 2 * keras.losses.sparse_categorical_crossentropy(y_true, y_pred)


def test_custom_layers_losses_and_metrics_as_classes_and_as_captured_instances():
    shared_layer = Clip(0.5, name="shared")

    def build(hp):
        return keras.Sequential([shared_layer, Clip(1), keras.layers.Dense(2, "softmax")])

    objective = keras_tuner.Objective("seen", "max")
    overrides = {
        "optimizer": keras.optimizers.SGD(),
        "loss": doubled_loss,
        "metrics": [Seen("seen")],
    }

    def compiled(hp):
        model = build(hp)
        model.compile()
        return model

    table = completed(memtune.Tuner(compiled, objective, 1, **overrides), *digits())
    assert (table.score[0], table.parameters[0]) == (96, 18)


def test_a_captured_model_keeps_its_weights():
    base = keras.Sequential([keras.Input((8,)), keras.layers.Dense(3000)])
    np.testing.assert_array_equal(observe(lambda: base.get_weights()[0]), base.get_weights()[0])


def test_a_new_layer_does_not_take_the_name_of_a_captured_one():
    keras.backend.clear_session()
    captured = Clip(1)
    assert observe(lambda: (captured.name, Clip(1).name)) == ("clip", "clip_1")


def test_a_tuned_batch_size_whose_default_is_too_large():
    class Tuned(keras_tuner.HyperModel):
        def build(self, hp):
            return classifier(keras.layers.Dense(8192))

        def fit(self, hp, model, x, y, **kwargs):
            assert os.getpid() != CALLER
            size = hp.Choice("batch_size", [16384, 32])
            return model.fit(x, y, batch_size=size, steps_per_epoch=1, **kwargs)

    tuner = memtune.Tuner(Tuned(), "loss", max_trials=1, max_gpu_mb=200)
    tuner.search(*digits(16384), verbose=0)
    table = tuner.memory_table()
    assert list(table.status) == ["pruned", "completed"]
    assert list(table.hp_batch_size) == [16384, 32]


@tf.function
def magnitude(x):
    if x < 0:  # Only AutoGraph, which needs the source, can trace this.
        x = -x
    return x


@functools.cache
def cached_pid():
    return os.getpid()


def test_a_custom_training_loop_with_traced_and_cached_functions():
    assert (magnitude(tf.constant(-1.0)), cached_pid()) == (1, CALLER)

    class Loop(keras_tuner.HyperModel):
        def build(self, hp):
            return classifier()

        def fit(self, hp, model, x, y, callbacks, **kwargs):
            assert cached_pid() != CALLER
            with tf.GradientTape() as tape:
                loss = magnitude(tf.reduce_mean(doubled_loss(y, model(x))))
            model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)
            for callback in callbacks:
                callback.set_model(model)
                callback.on_epoch_end(0, {"loss": loss})
            return {"loss": loss}

    tuner = memtune.Tuner(Loop(), "loss", max_trials=1)
    assert completed(tuner, *digits()).score[0] > 0
    assert tuner.get_best_models()[0].count_params() == 18


@pytest.mark.filterwarnings("ignore:The use case of calling:DeprecationWarning")
def test_cross_validation_that_talks_to_the_oracle():
    class CrossValidating(memtune.Tuner):
        def run_trial(self, trial, x, y, **kwargs):
            assert os.getpid() != CALLER
            for fold, (train, test) in enumerate(KFold(2).split(x)):
                model = self.hypermodel.build(trial.hyperparameters)
                model.fit(x[train], y[train], verbose=0)
                loss, _ = model.evaluate(x[test], y[test], verbose=0)
                self.oracle.update_trial(trial.trial_id, {"val_loss": tf.constant(loss)}, step=fold)
            self.earlier = [one.status for one in self.oracle.trials.values()]
            self.oracle.max_trials = 2

    tuner = CrossValidating(build_small, "val_loss", max_trials=9)
    table = completed(tuner, *digits())
    assert tuner.earlier == ["COMPLETED", "RUNNING"]
    history = tuner.oracle.trials["1"].metrics.get_history("val_loss")
    assert table.score[1] == min(observation.value[0] for observation in history)
    assert len(history) == 2
    assert table.parameters.notna().all()


def test_hooks_run_where_the_docs_say_and_in_order():
    class Hooked(memtune.Tuner):
        def note(self, name):
            self.calls.append((name, os.getpid() == CALLER))

        def on_search_begin(self):
            self.calls = []
            self.note("search")

        def on_trial_begin(self, trial):
            self.note("trial")

        def on_epoch_begin(self, trial, model, epoch, logs=None):
            self.note("epoch")

        def on_batch_end(self, trial, model, batch, logs=None):
            self.note("batch")

        def on_trial_end(self, trial):
            super().on_trial_end(trial)
            self.note(trial.status)

    tuner = Hooked(build_small, "loss", max_trials=2)
    completed(tuner, *digits(8))
    one_trial = [("trial", True), ("epoch", False), ("batch", False), ("COMPLETED", True)]
    assert tuner.calls == [("search", True), *one_trial, *one_trial]


def test_the_tensorboard_callback_writes_each_trials_events():
    tuner = memtune.Tuner(build_small, "loss", max_trials=1)
    completed(tuner, *digits(), callbacks=[keras.callbacks.TensorBoard("logs")])
    files = list(Path("logs/0/execution0").rglob("events.*"))
    events = (event for file in files for event in tf.compat.v1.train.summary_iterator(str(file)))
    tags = {value.tag for event in events for value in event.summary.value}
    assert {"epoch_loss", "_hparams_/session_start_info"} <= tags
    assert not any(f".{CALLER}." in file.name for file in files)


def test_max_model_size_fails_a_trial_as_in_keras_tuner():
    def build(hp):
        assert os.getpid() != CALLER
        return classifier(keras.layers.Dense(hp.values.get("case", 1)))

    tuner = memtune.Tuner(Scripted([100, 1], objective="loss"), build, max_model_size=50)
    tuner.search(*digits(), verbose=0)
    table = tuner.memory_table()
    assert list(table.status) == ["failed", "completed"]
    assert "Oversized model" in table.message[0]


def test_a_strategy_that_cannot_cross_is_refused():
    strategy = tf.distribute.experimental.CentralStorageStrategy()
    tuner = memtune.Tuner(build_small, "loss", distribution_strategy=strategy)
    with pytest.raises(
        memtune.MemtuneError, match=r"tuner.distribution_strategy, a Central.*inline"
    ):
        tuner.search(*digits())


@pytest.fixture
def sibling(tmp_path, monkeypatch):
    """Imports a package's module, written beside the script, that notes each import of it."""

    def write_and_import(source):
        Path("mine").mkdir()
        Path("mine/__init__.py").touch()
        header = "import os\nwith open('imports.txt', 'a') as _f: _f.write('x')\ndel _f\n"
        Path("mine/models.py").write_text(header + textwrap.dedent(source))
        monkeypatch.syspath_prepend(tmp_path)
        return __import__("mine.models").models

    yield write_and_import
    del sys.modules["mine"], sys.modules["mine.models"]


def test_a_sibling_module_is_seen_as_the_caller_left_it_and_is_not_run_again(sibling):
    models = sibling("""
        EPOCHS = 1
        def epochs(): return EPOCHS
        def set_epochs(n): global EPOCHS; EPOCHS = n
    """)
    models.EPOCHS = 5

    def trial():
        before = models.epochs()
        models.set_epochs(7)
        return before, models.EPOCHS

    assert observe(trial) == (5, 7)
    assert Path("imports.txt").read_text() == "x"


def test_a_trial_can_import_from_a_sibling_module_and_pickle_its_functions(sibling):
    square = sibling("""
        def square(x): return x * x
        def cube(x): return x * square(x)
    """).square

    def trial():
        import multiprocessing

        from mine.models import cube

        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.map(square, [2, 3]), cube(2)

    assert observe(trial) == ([4, 9], 8)


def test_a_sibling_module_with_a_global_that_cannot_cross_is_imported_afresh(sibling):
    guarded = sibling("""
        import threading
        LOCK = threading.Lock()
        def guarded():
            with LOCK: return "ran"
    """).guarded
    with pytest.warns(UserWarning, match=r"LOCK \(used by guarded\).*imports mine.models afresh"):
        assert observe(guarded) == "ran"


def test_an_import_inside_a_function_sees_what_the_caller_changed(sibling):
    sibling("SCALE = 1; OTHER = 1").SCALE = 50
    sys.modules["mine.models"].OTHER = 7

    def trial():
        from mine import models
        from mine.models import SCALE

        return SCALE, models.OTHER

    assert observe(trial) == (50, 7)


def test_a_global_can_be_looked_up_by_its_name(sibling):
    choose = sibling("""
        import math
        def double(x): return 2 * x
        def choose(): return globals()["double"](2), eval("math.floor(2.5)")
    """).choose
    assert observe(choose) == (4, 2)
    assert Path("imports.txt").read_text() == "x"


def test_metrics_written_straight_into_the_trial_count():
    class Direct(memtune.Tuner):
        def run_trial(self, trial, **kwargs):
            trial.metrics.update("default_objective", 3.0)

    tuner = Direct(Scripted([0]))
    tuner.search(verbose=0)
    assert list(tuner.memory_table().score) == [3]

"""A project resumes with the same search, and refuses one whose scores would not compare."""

import shutil
from pathlib import Path

import keras
import keras_tuner
import numpy as np
import pandas as pd
import pytest

import memtune
from memtune import MemtuneError
from tests.support import classifier, digits, run_script, scoring

X, Y = digits()
PROJECT = Path("untitled_project")


def builder(activation="relu", rate=0.1):
    def build(hp):
        hidden = keras.layers.Dense(hp.Choice("units", [4, 8, 16]), activation)
        return classifier(hidden, optimizer=keras.optimizers.SGD(rate), run_eagerly=True)

    return build


def files():
    paths = (one for one in PROJECT.rglob("*") if one.is_file() and one.suffix != ".lock")
    return {one: one.read_bytes() for one in paths}


def forget_records():
    """Leaves what format 2 has."""
    for path in PROJECT.rglob("memtune-*.json"):
        path.unlink()


def test_other_data_arguments_or_models_are_refused_by_name_and_the_same_search_resumes():
    def tuner(build=None, max_trials=2, isolation="inline", **options):
        build = build or builder()
        return memtune.GridSearch(build, "loss", max_trials, isolation=isolation, **options)

    first = tuner(max_trials=1, isolation="process")
    first.search(X, Y, epochs=2, verbose=0)
    before, usual = files(), {"x": X, "y": Y, "epochs": 2}
    for searcher, changed, said in [
        (first, {"y": 1 - Y}, "y has other values"),
        (tuner(), {"epochs": 3}, "epochs is 3 and was 2"),
        (tuner(), {"x": X[:9], "y": Y[:9]}, r"x.shape is '\(9, 8\)'"),
        (tuner(), {"validation_data": (X, Y)}, "validation_data is a list of 2 and was None"),
        (tuner(), {"sample_weight": Y + 1.0}, "sample_weight is an array"),
        (tuner(), {"class_weight": {0: 1, 1: 2}}, "class_weight is a dict"),
        (tuner(executions_per_trial=2), {}, "executions_per_trial is 2 and was 1"),
        (tuner(loss="hinge"), {}, "the tuner's loss is 'hinge' and was None"),
        (
            tuner(builder("sigmoid"), isolation="process"),
            {},
            r"model.layers\[0].activation is 'sigmoid' and was 'relu'",
        ),
        (tuner(builder(rate=0.5)), {}, "model.optimizer.learning_rate is 0.5 and was 0.1"),
    ]:
        with pytest.raises(MemtuneError, match=f"{said}.*overwrite=True.*project_name.*allow_ch"):
            searcher.search(**usual | changed)
    with pytest.raises(MemtuneError, match=r"trained in another model: .*'sigmoid' and was 'relu'"):
        tuner(builder("sigmoid")).get_best_models()
    with pytest.warns(UserWarning, match="trained in another model"):
        tuner(builder("sigmoid"), allow_changes=True).get_best_models()
    assert files() == before

    shutil.move(PROJECT, "moved")
    output = run_script(
        """
        import keras, memtune, pandas
        from tests.tuning.resuming.test_changed_search import X, Y, builder

        keras.layers.Dense(1), keras.Input((1,))
        tuner = memtune.GridSearch(
            builder(), "loss", 2, project_name="moved", max_ram_mb=900, isolation="inline"
        )
        stopper = keras.callbacks.EarlyStopping("loss")
        x = pandas.DataFrame(X.astype(float))
        tuner.search(x, Y.astype(int), 32, 2, verbose=0, shuffle=True, callbacks=[stopper])
        print("units", list(tuner.memory_table().hp_units), len(tuner.get_best_models(2)))
        """,
        env={"PYTHONHASHSEED": "7"},
    )
    assert "units [4, 8] 2" in output


def measured(hp, **_):
    return {"loss": hp.Choice("x", [1, 2, 3]), "accuracy": hp["x"] / 10}


@pytest.mark.parametrize("has_record", [True, False])
def test_another_objective_is_refused_or_ranks_the_old_trials_by_what_they_measured(has_record):
    def tuner(objective, **options):
        return scoring(measured, memtune.GridSearch)(None, objective, isolation="inline", **options)

    tuner("loss").search(verbose=0)
    if not has_record:
        forget_records()
        (PROJECT / "search.json").unlink()
    for other in ("accuracy", keras_tuner.Objective("loss", "max"), ["loss", "accuracy"]):
        with pytest.raises(MemtuneError, match=r'scored by "loss" \(min\).*allow_changes=True'):
            tuner(other)
    with pytest.raises(MemtuneError, match="Trial 0000 has no value for that"):
        tuner("val_loss", allow_changes=True)
    assert tuner(["loss", "max_ram_mb"]).get_best_hyperparameters()[0]["x"] == 1

    tuner("accuracy", allow_changes=True)
    assert list(tuner("accuracy").memory_table().score) == [0.1, 0.2, 0.3]
    assert tuner("accuracy").get_best_hyperparameters()[0]["x"] == 3


def test_own_arguments_count_unless_no_trial_has_a_score_or_changes_are_allowed():
    class Own(memtune.RandomSearch):
        def run_trial(self, trial, scale, folds=3, log_dir=None, verbose=0):
            return trial.hyperparameters.Float("x", 0, 1) / scale

    def search(max_trials, *args, options=(), **kwargs):
        tuner = Own(max_trials=max_trials, isolation="inline", **dict(options))
        tuner.search(*args, verbose=0, **kwargs)
        return list(tuner.memory_table().status)

    assert search(1, 0) == ["failed"]
    assert search(2, 1, log_dir="monday") == ["failed", "completed"]
    assert len(search(3, scale=1.0, folds=3, log_dir="tuesday")) == 3
    with pytest.raises(MemtuneError, match="folds is 5 and was 3"):
        search(4, 1, 5)
    with pytest.warns(UserWarning, match="folds is 5 and was 3"):
        assert len(search(4, 1, 5, options={"allow_changes": True})) == 4


def test_a_model_and_data_inside_run_trial_count_but_not_what_it_draws_at_random():
    def search(activation, y):
        def trial(hp):
            noise = np.random.default_rng().random(X.shape)
            return builder(activation)(hp).fit(X + noise, y, verbose=0).history["loss"][0]

        scoring(trial)(max_trials=1).search(verbose=0)

    search("relu", Y)
    search("relu", Y)
    with pytest.raises(MemtuneError, match="activation is 'tanh' and was 'relu'"):
        search("tanh", Y)
    with pytest.raises(MemtuneError, match=r"fit\.y has other values"):
        search("relu", 1 - Y)


def test_own_code_may_not_change_its_data_or_how_it_comes_by_its_score():
    def search(fit):
        methods = {"build": lambda self, hp: builder()(hp), "fit": fit}
        hypermodel = type("Own", (keras_tuner.HyperModel,), methods)()
        memtune.GridSearch(hypermodel, max_trials=1, isolation="inline").search(X, verbose=0)

    def fit(self, hp, model, x, **kwargs):
        return model.fit(x * scale, Y, **kwargs).history["loss"][0]

    scale = 1
    search(fit)

    def fit(self, hp, model, x, **kwargs):
        return -model.fit(x * scale, Y, **kwargs).history["accuracy"][0]

    with pytest.raises(MemtuneError, match=r"fit.* has other code"):
        search(fit)

    def fit(self, hp, model, x, **kwargs):
        kwargs["callbacks"] += [keras.callbacks.TerminateOnNaN()]
        return model.fit(x * scale, Y, **kwargs).history["loss"][0]

    search(fit)
    scale = 100
    with pytest.raises(MemtuneError, match=r"fit\.x has other values"):
        search(fit)


def test_a_formula_or_a_pipeline_in_run_trial_may_not_change():
    tf = pytest.importorskip("tensorflow")

    def search(function, y=Y):
        nonlocal rows
        rows = tf.data.Dataset.from_tensor_slices((X, y))
        scoring(function)(max_trials=1, isolation="inline").search(verbose=0)

    rows = None
    first, second = (
        lambda hp: hp.Float("x", 0, 1) + len(rows),
        lambda hp: hp.Float("x", 0, 1) - len(rows),
    )
    search(first)
    search(first)
    with pytest.raises(MemtuneError, match="has other code"):
        search(second)
    with pytest.raises(MemtuneError, match="rows has other values"):
        search(first, 1 - Y)


def test_an_added_hyperparameter_does_not_hide_another_model():
    def search(activation):
        def build(hp):
            rest = [keras.layers.Dropout(hp.Float("rate", 0, 0.5))] if activation else []
            return classifier(
                keras.layers.Dense(hp.Choice("units", [4]), activation or "relu"), *rest
            )

        memtune.Tuner(build, "loss", max_trials=1, isolation="inline").search(X, Y, verbose=0)

    search(None)
    with pytest.raises(MemtuneError, match="activation is 'tanh' and was 'relu'"):
        search("tanh")
    search("relu")


def test_hyperband_ignores_epochs_and_takes_more_iterations_but_no_other_schedule():
    def search(epochs, **options):
        kind = scoring(lambda hp, epochs: hp.Float("x", 0, 1), memtune.Hyperband)
        hp = keras_tuner.HyperParameters()
        hp.Float("x", 0, 1)
        tuner = kind(hyperparameters=hp, **{"max_epochs": 1, "isolation": "inline", **options})
        tuner.search(epochs=epochs, verbose=0)
        return len(tuner.memory_table())

    assert (search(5), search(6), search(5, hyperband_iterations=2)) == (1, 1, 2)
    forget_records()
    with pytest.raises(MemtuneError, match="max_epochs is 3 and was 1"):
        search(5, max_epochs=3)


@pytest.mark.parametrize("how", ["memtune", "keras-tuner", "format 2", "deleted"])
def test_a_tuner_whose_project_was_overwritten_does_not_take_the_new_one_for_its_own(how):
    def tuner(score, base=None, **options):
        options |= {} if base else {"isolation": "inline"}
        return scoring(lambda hp: score + 0 * hp.Int("x", score, 9), base)(max_trials=1, **options)

    first = tuner(1)
    first.search(verbose=0)
    if how == "format 2":
        forget_records()
        first = tuner(1)
    if how == "deleted":
        shutil.rmtree(PROJECT)
    base = keras_tuner.RandomSearch if how == "keras-tuner" else None
    tuner(2, base, overwrite=how != "deleted").search(verbose=0)
    before, [trial] = files(), first.oracle.get_best_trials()
    uses = (first.get_best_models, first.memory_table, first.epoch_table, first.search)
    for use in (*uses, lambda: first.load_model(trial)):
        with pytest.raises(MemtuneError, match="has been overwritten or deleted since"):
            use()
    assert first.get_best_hyperparameters()[0]["x"] == 1
    assert files() == before
    first.reload()
    pd.testing.assert_frame_equal(first.memory_table(), tuner(2).memory_table())


def test_two_tuners_that_were_both_made_to_overwrite_do_not_share_trials():
    first, second = (scoring(measured)(None, "loss", 1, overwrite=True) for _ in range(2))
    first.search(verbose=0)
    with pytest.raises(MemtuneError, match="Another tuner has searched in"):
        second.search(verbose=0)

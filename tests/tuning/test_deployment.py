"""Budgets for the deployed model: its size, its inference memory and its latency."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import keras
import keras_tuner
import numpy as np
import pytest

import memtune
from memtune.meters import latency
from memtune.reporting import report
from memtune.reporting.project import Project
from tests.support import MIB, Scripted, classifier, digits, only_on, scoring, tuner_for

X, Y = digits(8)
QUICK = {"isolation": "inline", "predict": False}


def model_mb(units):
    return 4 * (9 * units + 2 * units + 2) / MIB


def dense(hp):
    return classifier(keras.layers.Dense(hp.values.get("case", 1), "relu"))


def eager(hp):
    return classifier(keras.layers.Dense(hp.values.get("case", 1)), run_eagerly=True)


def tuner_of(cases, build=dense, objective="val_accuracy", **options):
    oracle = Scripted(cases, objective=objective)
    return memtune.Tuner(oracle, build, **options)


def search(tuner, x=X, y=Y, **arguments):
    tuner.search(x, y, validation_data=(x, y), verbose=0, **arguments)
    return tuner.memory_table()


def time_once():
    """In a trial: spares the seconds of waiting for the other tests to leave the CPU idle."""
    latency._MOST_ATTEMPTS = 1


def tally(name):
    with Path(name).open("a") as file:
        file.write("x")


class Untrained(keras_tuner.HyperModel):
    """Scores a model by its width without training it."""

    def __init__(self, make=dense):
        super().__init__()
        self.make = make

    def build(self, hp):
        return self.make(hp)

    def fit(self, hp, model, *args, **kwargs):
        tally(f"trained-{hp.values['case']}")
        return {"val_accuracy": np.log(hp.values["case"]) / 100}


def trained():
    return {int(one.name[8:]): len(one.read_text()) for one in Path().glob("trained-*")}


def oracle_with(objective, cases):
    class Own(Scripted, memtune.Oracle):
        pass

    return Own(cases, objective=objective)


@pytest.mark.parametrize("isolation", ["process", "inline"])
def test_a_model_over_its_size_is_pruned_before_it_trains(isolation):
    tuner = tuner_of([8, 4000], Untrained(), max_model_mb="100KB", isolation=isolation)
    table = search(tuner)
    assert list(table.status) == ["completed", "pruned"]
    assert table.reason[1] == "deployment"
    assert table.message[1] == (
        "Its model size is 171.9 KiB, more than the 100 KiB that max_model_mb allows."
    )
    assert list(table.model_mb) == [model_mb(8), model_mb(4000)]
    assert table.inference_mb.isna().all()
    assert table.latency_ms.isna().all()
    assert np.isnan(table.peak_ram_mb[1])
    assert trained() == {8: 1}


@pytest.mark.parametrize("predict", [True, False])
def test_every_search_has_the_size_and_builds_each_model_once(predict):
    def build(hp):
        if "case" in hp.values:
            tally("builds")
        shared = keras.layers.Dense(8, dtype="float16")
        inputs = keras.Input((8,))
        model = keras.Model(inputs, keras.layers.Dense(2)(shared(shared(inputs))))
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
        return model

    tuner = tuner_of([1], build, "accuracy", predict=predict)
    tuner.search(X, Y, verbose=0)
    table = tuner.memory_table()
    assert table.model_mb[0] * MIB == 2 * 72 + 4 * 18
    assert table[["inference_mb", "latency_ms"]].isna().all(axis=None)
    assert Path("builds").read_text() == "x"


def test_a_model_that_is_pruned_for_memory_or_made_without_a_hypermodel_has_its_size():
    tuner = tuner_of([20_000_000], max_ram_mb=300)
    with pytest.raises(memtune.BudgetError):
        search(tuner)
    table = tuner.memory_table()
    assert table.reason[0] == "predicted"
    assert table.model_mb[0] == model_mb(20_000_000)

    def train(units):
        return classifier(keras.layers.Dense(units)).fit(X, Y, verbose=0).history["loss"][0]

    tuner = tuner_for(train, [8], project_name="own")
    tuner.search(verbose=0)
    assert tuner.memory_table().model_mb[0] == model_mb(8)


def wide(hp):
    """Its hidden tensor takes `case` KiB for each row, and its weights almost nothing."""
    layers = [keras.layers.RepeatVector(32 * hp.values.get("case", 1)), keras.layers.Dense(8)]
    return classifier(*layers, keras.layers.GlobalMaxPooling1D(), jit_compile="auto")


def test_inference_memory_grows_with_the_batch_and_is_a_budget():
    options = {"max_inference_mb": 60, "inference_batch_size": 64}
    table = search(tuner_of([32, 4096], Untrained(wide), **options))
    assert list(table.status) == ["completed", "pruned"]
    assert 2 <= table.inference_mb[0] <= 7
    assert 256 <= table.inference_mb[1] <= 800
    assert "at batch size 64, more than the 60 MiB that max_inference_mb allows" in table.message[1]


@only_on("tensorflow")
@pytest.mark.parametrize("onednn", ["0", "as it is"])
def test_a_candidate_within_the_error_of_the_estimate_is_measured(onednn, monkeypatch):
    if onednn == "0":
        monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", onednn)
        monkeypatch.setattr("memtune.process.launcher._launchers", {})  # Spares the shared one.

    def build(hp):
        from memtune.tools.inference import ForwardPass

        real = getattr(ForwardPass, "real", ForwardPass.estimated_bytes)
        ForwardPass.real = real
        ForwardPass.estimated_bytes = lambda self: int(hp.values["error"] * real(self))
        return wide(hp)

    class Cases(Scripted):
        def populate_space(self, trial_id):
            proposal = super().populate_space(trial_id)
            if "values" in proposal:
                proposal["values"] = proposal["values"]["case"]
            return proposal

    cases = [{"case": 512, "error": 1.6}, {"case": 1024, "error": 0.65}]
    oracle = Cases(cases, objective="val_accuracy")
    tuner = memtune.Tuner(oracle, Untrained(build), max_inference_mb=90, inference_batch_size=64)
    table = search(tuner)
    assert list(table.status) == ["completed", "pruned"]
    assert list(table.inference_mb) == pytest.approx([64, 128], rel=0.1)


def slow(hp):
    """Each pass takes at least `case` milliseconds."""
    time_once()

    class Slow(keras.Sequential):
        def predict_on_batch(self, x):
            time.sleep(hp.values["case"] / 1000)
            return super().predict_on_batch(x)

    model = Slow([keras.Input((8,)), keras.layers.Dense(2, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


@pytest.mark.filterwarnings("ignore:A latency_ms may be too high")
def test_a_slow_model_is_pruned_and_nothing_fitting_names_the_budget():
    table = search(tuner_of([1, 100], Untrained(slow), max_latency_ms="0.06s"))
    assert list(table.status) == ["completed", "pruned"]
    assert 1 <= table.latency_ms[0] < 60 < 100 <= table.latency_ms[1]
    tuner = tuner_of([90, 40], Untrained(slow), max_latency_ms=20, max_model_mb=1, overwrite=True)
    blame = r"fitted max_latency_ms of 20 ms: 2 needed more.*least latency was .* ms, in trial 0*1"
    with pytest.raises(memtune.BudgetError, match=blame):
        search(tuner)


@pytest.mark.filterwarnings("ignore:A latency_ms may be too high")
def test_parallel_trials_stand_still_while_one_is_timed():
    def note(name):
        with Path(name).open("a") as file:
            print(time.time(), file=file)

    class Timed(keras.Sequential):
        def predict_on_batch(self, x):
            if self.name == "second":
                while not Path("ticks").exists():
                    time.sleep(0.05)
                note("passes")
            return super().predict_on_batch(x)

    class Ticking(keras_tuner.HyperModel):
        def build(self, hp):
            time_once()
            name = hp.values.get("case", "first")
            return Timed([keras.Input((8,)), keras.layers.Dense(2)], name=name)

        def fit(self, hp, model, *args, **kwargs):
            Path(f"began-{model.name}").touch()
            while not Path("began-second").exists():
                note("ticks")
                time.sleep(0.002)
            return 0.5

    table = search(tuner_of(["first", "second"], Ticking(), max_latency_ms=5000, parallel=2))
    assert list(table.status) == ["completed", "completed"]
    ticks, passes = np.loadtxt("ticks"), np.loadtxt("passes")[1:]
    assert ticks[0] < passes[0] < passes[-1] < ticks[-1]
    assert not ((passes[0] < ticks) & (ticks < passes[-1])).any()


@contextlib.contextmanager
def busy_machine():
    command = [sys.executable, "-c", "import os\nos.nice(19)\nwhile True: pass"]
    others = [subprocess.Popen(command) for _ in range(os.cpu_count())]
    try:
        yield
    finally:
        for process in others:
            process.kill()
            process.wait()


def test_a_machine_that_stays_busy_is_named():
    tuner = tuner_of([1], Untrained(slow), max_latency_ms=5000)
    with busy_machine(), pytest.warns(UserWarning, match="other programs kept the CPU busy"):
        assert search(tuner).status[0] == "completed"


class Subclassed(keras.Model):
    def __init__(self, units):
        super().__init__()
        self.hidden, self.last = keras.layers.Dense(units), keras.layers.Dense(2, "softmax")

    def call(self, x):
        return self.last(self.hidden(x))


def subclassed(hp):
    model = Subclassed(hp.values.get("case", 1))
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


class CustomLoop(keras_tuner.HyperModel):
    def build(self, hp):
        return subclassed(hp)

    def fit(self, hp, model, x, y, **kwargs):
        model(keras.ops.convert_to_tensor(x[:4]))
        return 0.5


def built_too_soon(hp):
    model = subclassed(hp)
    model.build((None, 8))
    return model


@pytest.mark.filterwarnings("ignore:`build..` was called on layer")
def test_a_model_that_says_it_is_built_is_counted_once_it_has_weights():
    assert search(tuner_of([8], built_too_soon, predict=False, isolation="inline")).model_mb[
        0
    ] == model_mb(8)


@pytest.mark.filterwarnings("ignore:`build..` was called on layer")
@pytest.mark.parametrize("build", [subclassed, built_too_soon, CustomLoop()])
def test_a_model_without_an_input_takes_its_shapes_from_the_data(build):
    table = search(tuner_of([8, 4000], build, max_model_mb=0.1, max_inference_mb=5))
    assert list(table.status) == ["completed", "pruned"]
    assert list(table.model_mb) == [model_mb(8), model_mb(4000)]
    assert table.inference_mb[0] > table.model_mb[0]


@only_on("tensorflow")
@pytest.mark.filterwarnings("ignore:A latency_ms may be too high")
def test_a_model_of_text_is_timed_once_its_vocabulary_is_adapted():
    class Text(keras_tuner.HyperModel):
        def build(self, hp):
            time_once()
            words = keras.layers.TextVectorization(20, output_sequence_length=4)
            layers = [words, keras.layers.Embedding(20, 4), keras.layers.Flatten()]
            model = keras.Sequential([keras.Input((), dtype="string"), *layers])
            model.compile("sgd", "mse")
            return model

        def fit(self, hp, model, **kwargs):
            x = np.array(["a b", "b c d"], object)
            model.layers[0].adapt(x)
            return model.fit(x, np.zeros((2, 16)), verbose=0)

    tuner = tuner_of([1], Text(), "loss", max_latency_ms=5000, max_inference_mb=50)
    tuner.search(verbose=0)
    [row] = tuner.memory_table().itertuples()
    assert row.status == "completed", row.message
    assert row.latency_ms > 0


@only_on("tensorflow")
def test_a_model_that_cannot_run_until_fit_has_adapted_it_is_measured_then():
    class Lookup(keras_tuner.HyperModel):
        def build(self, hp):
            layers = [keras.layers.IntegerLookup(), keras.layers.Embedding(9, 1)]
            model = keras.Sequential([keras.Input((1,), dtype="int64"), *layers])
            model.compile("sgd", "mse")
            return model

        def fit(self, hp, model, **kwargs):
            model.layers[0].adapt(Y)
            return model.fit(Y[:, None], Y[:, None, None], verbose=0)

    tuner = tuner_of([1], Lookup(), "loss", max_inference_mb=50)
    tuner.search(verbose=0)
    assert tuner.memory_table().status[0] == "completed"


@only_on("tensorflow")
def test_a_quantized_model_that_needs_many_times_its_estimate_is_pruned():
    def build(hp):
        model = classifier(*(keras.layers.Dense(hp.values.get("case", 1)) for _ in range(2)))
        model.quantize("int8")
        return model

    with pytest.raises(memtune.BudgetError, match="max_inference_mb of 5 MiB"):
        search(tuner_of([1500], build, max_inference_mb=5, inference_batch_size=32))


def test_a_trial_that_builds_another_model_than_was_checked_fails():
    class Widening(memtune.Tuner):
        def run_trial(self, trial, *args, **kwargs):
            trial.hyperparameters.values["case"] *= 1000
            return super().run_trial(trial, *args, **kwargs)

    [row] = search(Widening(Scripted([4], objective="loss"), dense, max_model_mb=0.1)).itertuples()
    assert row.status == "failed"
    assert "built a model of 171.9 KiB, but its deployment costs are those of" in row.message


def test_a_trial_without_a_keras_model_is_refused():
    tuner = tuner_for(float, [1], max_model_mb=1)
    tuner.search(verbose=0)
    [row] = tuner.memory_table().itertuples()
    assert row.status == "failed"
    assert "memtune found no model that is given data" in row.message


def test_a_cost_is_an_objective_an_axis_a_filter_and_a_chart():
    oracle = oracle_with(["val_accuracy", "inference_mb"], [64, 8, 4000])
    tuner = memtune.Tuner(oracle, Untrained(), inference_batch_size=4)
    table = search(tuner)
    assert (table.inference_mb > table.model_mb).all()
    assert list(tuner.pareto_front().hp_case) == [8, 64, 4000]
    assert list(tuner.pareto_front(by="model_mb").hp_case) == [8, 64, 4000]
    label = "Inference memory at batch size 4 (MiB)"
    assert tuner.plot_memory().axes[0].get_xlabel() == label
    assert tuner.plot_memory(by="model_mb").axes[0].get_xlabel() == "Model size (MiB)"
    assert tuner.get_best_hyperparameters()[0].values["case"] == 4000
    assert tuner.get_best_hyperparameters(max_model_mb="10KB")[0].values["case"] == 64
    assert tuner.get_best_hyperparameters(max_inference_mb="2 KiB")[0].values["case"] == 8
    with pytest.raises(memtune.BudgetError, match=r"least model size was 0\.3516 KiB, in trial 0"):
        tuner.get_best_models(max_model_mb="0.1KB")
    for ask in (
        lambda: tuner.get_best_models(max_latency_ms=5),
        lambda: tuner.pareto_front("latency_ms"),
    ):
        with pytest.raises(memtune.BudgetError, match="latency_ms at batch size 4 is unknown"):
            ask()
    with pytest.raises(ValueError, match=r'by takes one of .*"latency_ms"'):
        tuner.pareto_front(by="speed")
    page = report.render(Project.read(tuner.project_dir))
    assert "Score against inference memory" in page
    assert "Score against latency" not in page


def test_a_cost_alone_is_the_score():
    tuner = memtune.Tuner(oracle_with("model_mb", [64, 8]), eager, **QUICK)
    assert list(search(tuner).score) == [model_mb(64), model_mb(8)]
    assert tuner.get_best_models()[0].layers[0].units == 8


def test_such_a_score_follows_a_new_batch_size():
    for rows in (1, 64):
        oracle = oracle_with("inference_mb", [32])
        table = search(memtune.Tuner(oracle, Untrained(wide), inference_batch_size=rows))
    assert table.score[0] == table.inference_mb[0] > 2


def test_the_users_metric_of_the_same_name_keeps_its_meaning():
    class Own(Untrained):
        def fit(self, hp, model, *args, **kwargs):
            return {"model_mb": 100 - hp.values["case"], "latency_ms": 7}

    tuner = tuner_of(
        [8, 64], Own(), keras_tuner.Objective("model_mb", "min"), max_model_mb=1, **QUICK
    )
    table = search(tuner)
    assert list(table.score) == [92, 36]
    assert list(table.model_mb) == [model_mb(8), model_mb(64)]
    assert tuner.oracle.trials[table.trial_id[0]].metrics.get_best_value("latency_ms") == 7


@pytest.mark.parametrize(
    ("others", "options"), [([], {}), ([keras_tuner.Objective("val_accuracy", "max")], QUICK)]
)
def test_an_objective_that_no_trial_reports_is_the_cost(others, options, capsys):
    def make():
        objective = [*others, keras_tuner.Objective("model_mb", "min")]
        objective = objective if others else objective[0]
        return memtune.OptunaSearch(dense_of_choice, objective, max_trials=2, seed=1, **options)

    def dense_of_choice(hp):
        return classifier(keras.layers.Dense(hp.Choice("units", [8, 64])), run_eagerly=True)

    tuner = make()
    table = search(tuner)
    assert capsys.readouterr().err.count("reported no metric named model_mb") == 1
    assert list(table.status) == ["completed", "completed"]
    assert sorted(one.values[-1] for one in tuner.study.trials) == [model_mb(8), model_mb(64)]
    again = make()
    assert again.oracle.objective.name == tuner.oracle.objective.name
    assert again.pareto_front().hp_units[0] == 8


def test_an_error_that_mentions_a_costs_name_does_not_change_the_objective():
    class Failing(Untrained):
        def fit(self, hp, model, *args, **kwargs):
            if hp.values["case"] == 8:
                raise KeyError("model_mb")
            return {"model_mb": 5.0}

    table = search(tuner_of([8, 64], Failing(), keras_tuner.Objective("model_mb", "min")))
    assert list(table.status) == ["failed", "completed"]
    assert table.score[1] == 5


def test_a_resumed_search_applies_its_budgets_to_the_trials_that_it_has():
    cases = [8, 4000, 20_000]
    search(tuner_of(cases, Untrained(), max_model_mb=0.5))
    stricter = tuner_of(cases, Untrained(), max_model_mb=0.5, max_inference_mb=0.1)
    with pytest.raises(memtune.BudgetError, match="unknown for 2 of the 2 scored trials"):
        stricter.get_best_hyperparameters()
    table = search(stricter)
    assert list(table.inference_mb.notna()) == [True, True, False]
    assert stricter.get_best_hyperparameters()[0].values["case"] == 8
    assert Project.read(stricter.project_dir).best_id == stricter.oracle.best_trial_id
    assert trained() == {8: 1, 4000: 1}
    looser = tuner_of(cases, Untrained(), max_model_mb=1)
    assert list(search(looser).status) == ["completed"] * 3
    assert trained() == {8: 1, 4000: 1, 20_000: 1}
    for limit, best in ((0.1, 0), (None, 2)):
        table = search(tuner := tuner_of(cases, Untrained(), max_model_mb=limit))
        assert Project.read(tuner.project_dir).best_id == table.trial_id[best]


def test_hyperband_finds_a_candidates_costs_once():
    def build(hp):
        units = hp.Int("units", 2, 400)
        tally(f"builds-{hp.values.get('tuner/round')}")
        return classifier(keras.layers.Dense(units), run_eagerly=True)

    tuner = memtune.Hyperband(
        build, "val_accuracy", 2, 2, seed=1, max_inference_mb=5, isolation="inline"
    )
    table = search(tuner)
    assert table.inference_mb.notna().all()
    later = (table["hp_tuner/round"] == 1).sum()
    assert len(Path("builds-1").read_text()) == later > 0


def test_optuna_learns_to_keep_within_each_budget():
    def build(hp):
        units = hp.Int("units", 2, 20_000, sampling="log")
        return keras.Sequential([keras.Input((8,)), keras.layers.Dense(units, use_bias=False)])

    kind = scoring(lambda hp: -float(hp.values["units"]), memtune.OptunaSearch)
    tuner = kind(build, max_trials=14, seed=2, max_model_mb="2KB", isolation="inline")
    tuner.search(verbose=0)
    table = tuner.memory_table()
    assert 0 < (table.reason == "deployment").sum() <= 8  # Random draws would waste about 23.
    assert 40 < tuner.get_best_hyperparameters()[0]["units"] <= 64
    for told, size in zip(tuner.study.trials, table.model_mb, strict=True):
        assert told.constraints == {"model_mb": pytest.approx(size * 512 - 1)}


def test_the_preview_knows_the_budgets():
    def build(hp):
        return classifier(keras.layers.Dense(hp.Choice("units", [8, 4000])))

    tuner = memtune.Tuner(build, "loss", max_model_mb=0.1)
    table = tuner.preview(X, Y, num_samples=2).set_index("hp_units")
    assert table.fits[8]
    assert not table.fits[4000]
    assert "max_model_mb" in table.message[4000]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("max_model_mb", one) for one in (0, -1, "10%", "big", True, float("nan"), [1])),
        *(("max_inference_mb", one) for one in ("50%", float("inf"))),
        *(("max_latency_ms", one) for one in (0, "5MB", "5%", True, float("nan"), 10**400)),
        *(("inference_batch_size", one) for one in (0, 1.5, None, "8")),
    ],
)
def test_a_bad_value_is_refused_before_anything_is_written(name, value):
    with pytest.raises(ValueError, match=f"{name} takes"):
        tuner_of([1], **{name: value})
    assert not list(Path().iterdir())

"""Pruning before training."""

import copy
import itertools
from pathlib import Path

import keras
import keras_tuner
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import memtune
from memtune.estimation import forecast
from tests.support import Scripted, classifier, digits, observe, run_cases


def wide(hp=None, **arguments):
    """It holds 256 KiB for each row of a batch."""
    return classifier(layers.Dense(32768, "relu", name="wide"), **arguments)


class BatchSizes(keras_tuner.HyperModel):
    """Each case is a batch size. What runs is noted in a file."""

    def __init__(self, feed=None, **arguments):
        super().__init__()
        self.feed, self.arguments = feed, arguments

    def build(self, hp):
        return wide(**self.arguments)

    def fit(self, hp, model, **kwargs):
        rows = hp["case"]
        x, y = digits(2 * rows + 1)
        data = self.feed(x, y, rows) if self.feed else {"x": x, "y": y, "batch_size": rows}
        note(f"fit {rows}")
        kwargs["callbacks"].append(
            keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: note(f"step {rows}"))
        )
        return model.fit(**data, **kwargs)


def note(line):
    with open("notes.txt", "a") as file:
        print(line, file=file)


def notes():
    return Path("notes.txt").read_text().splitlines()


def search(hypermodel, cases, *data, **options):
    tuner = memtune.Tuner(Scripted(cases, objective="loss"), hypermodel, **options)
    tuner.search(*data, verbose=0)
    return tuner


def reasons(tuner):
    return list(tuner.memory_table().reason.fillna(""))


@pytest.mark.oldest
@pytest.mark.parametrize("isolation", ["process", "inline"])
def test_a_tuned_batch_size_is_turned_away_before_its_first_step(isolation):
    tuner = search(BatchSizes(), [4000, 16], max_ram_mb=200, isolation=isolation)
    pruned, completed = tuner.memory_table().itertuples()
    assert (pruned.status, pruned.reason, completed.status) == ("pruned", "predicted", "completed")
    assert notes() == ["fit 4000", "fit 16", *["step 16"] * 3]
    assert pruned.predicted_ram_mb > 1000 > 100 > pruned.peak_ram_mb
    assert "more than the 200 MiB that max_ram_mb allows" in pruned.message
    assert "wide" in pruned.message
    assert "(4000 x 32768), 500 MiB" in pruned.message
    assert pruned.parameters == completed.parameters


@pytest.mark.oldest
@pytest.mark.parametrize(
    "hypermodel",
    [
        BatchSizes(
            lambda x, y, rows: {"x": tf.data.Dataset.from_tensor_slices((x, y)).batch(rows)}
        ),
        BatchSizes(lambda x, y, rows: {"x": (one for one in [(x[:rows], y[:rows])] * 3)}),
        BatchSizes(steps_per_execution=2),
        BatchSizes(jit_compile=True),
    ],
    ids=["dataset", "generator", "several steps at once", "XLA"],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_so_it_is_however_the_batches_come_and_run(hypermodel, request):
    tuner = search(hypermodel, [4000, 16], max_ram_mb=400)
    # Keras 3.10 traces one step for batches of any size, so only arrays tell the size.
    is_unseen = keras.__version__.startswith("3.10") and request.node.name.endswith(
        ("[dataset]", "[generator]")
    )
    assert reasons(tuner) == ["over_budget" if is_unseen else "predicted", ""]


def test_20_gib_of_weights_are_turned_away_without_being_allocated():
    def build(hp):
        width = hp.Choice("case", [16384, 4])
        return classifier(*(layers.Dense(width) for _ in range(21)))

    tuner = search(build, [16384, 4], *digits(), max_ram_mb=4096)
    huge, small = tuner.memory_table().itertuples()
    assert (huge.reason, small.status) == ("predicted", "completed")
    assert huge.peak_ram_mb < 100
    assert huge.predicted_ram_mb > 20480
    assert "The largest part is the weights, 2048" in huge.message


def test_so_they_are_in_a_run_trial_with_its_own_loop_and_a_bare_except():
    def train(width):
        model = classifier(layers.Dense(width), layers.Dense(width))
        try:
            return float(model(digits()[0])[0, 0])
        except BaseException:
            return 0.0

    table = run_cases(train, [16384, 4], max_ram_mb=500)
    assert list(table.status) == ["pruned", "completed"]
    assert table.reason[0] == "predicted"


def test_with_no_budget_a_model_larger_than_the_machine_is_turned_away():
    def build(hp):
        width = hp.values.get("case", 4)
        return classifier(layers.Dense(width), layers.Dense(width))

    tuner = search(build, [2**21, 4], *digits())
    assert reasons(tuner) == ["predicted", ""]
    assert "that the machine has" in tuner.memory_table().message[0]


def test_a_doubtful_candidate_runs_and_one_that_fits_is_not_pruned():
    peak = search(BatchSizes(), [1000], project_name="free").memory_table().peak_ram_mb[0]
    assert reasons(search(BatchSizes(), [1000], max_ram_mb=1.1 * peak)) == [""]
    with pytest.raises(memtune.BudgetError, match="Ended on reaching"):
        search(BatchSizes(), [1000], max_ram_mb=0.95 * peak, project_name="tight", predict=False)


def test_an_unknown_candidate_runs_under_the_enforced_budget():
    tuner = search(BatchSizes(run_eagerly=True), [4000, 16], max_ram_mb=200)
    assert reasons(tuner) == ["over_budget", ""]
    assert tuner.memory_table().predicted_ram_mb.isna().all()


def test_predict_false_estimates_nothing():
    tuner = search(BatchSizes(), [4000, 16], max_ram_mb=200, predict=False)
    assert reasons(tuner) == ["over_budget", ""]
    assert tuner.memory_table().predicted_ram_mb.isna().all()


@pytest.mark.parametrize("isolation", ["process", "inline"])
def test_a_trial_that_catches_everything_is_pruned_all_the_same(isolation):
    class Catching(BatchSizes):
        def fit(self, hp, *args, **kwargs):
            try:
                return super().fit(hp, *args, **kwargs)
            except BaseException as error:
                if hp["case"] == 4001:
                    raise RuntimeError from error
                return 0.0

    tuner = search(Catching(), [4000, 4001, 16], max_ram_mb=200, isolation=isolation)
    assert reasons(tuner) == ["predicted", "predicted", ""]


def test_a_failing_estimator_fails_no_trial(monkeypatch):
    monkeypatch.setattr(forecast, "of_step", lambda *args: 1 / 0)
    assert reasons(search(BatchSizes(), [16], isolation="inline")) == [""]
    assert notes() == ["fit 16", *["step 16"] * 3]


def test_when_nothing_fits_the_error_gives_the_smallest_need():
    with pytest.raises(
        memtune.BudgetError, match=r"at least [45]\d\d MiB, in trial 0001.*largest part"
    ):
        search(BatchSizes(), [8000, 2000], max_ram_mb=200)


def test_a_larger_budget_runs_again_only_what_may_now_fit():
    search(BatchSizes(), [8000, 1000, 16], max_ram_mb=150)
    tuner = search(BatchSizes(), [8000, 1000, 16], max_ram_mb=600)
    assert reasons(tuner) == ["predicted", "", ""]
    assert notes().count("fit 8000") == 1


def test_finished_trials_correct_later_predictions_also_after_resuming():
    class Hoarding(BatchSizes):
        def fit(self, hp, model, **kwargs):
            hoard = np.ones(200 * 2**20, np.uint8)
            return super().fit(hp, model, **kwargs).history["loss"][0] * hoard[0]

    search(Hoarding(), [400, 401])
    tuner = search(Hoarding(), [400, 401, 402])
    table = tuner.memory_table()
    errors = abs(table.predicted_ram_mb / table.peak_ram_mb - 1)
    assert errors[0] > 0.4 > 0.25 > errors[1] > errors[2]


@pytest.mark.oldest
def test_the_gpu_is_what_a_model_is_held_against(driver):
    driver.add_gpu("GPU-a", 8000)
    tuner = search(BatchSizes(), [4000, 400], max_gpu_mb=400)
    pruned, completed = tuner.memory_table().itertuples()
    assert "400 MiB that max_gpu_mb allows" in pruned.message
    assert pruned.reason == "predicted"
    assert completed.predicted_gpu_mb == pytest.approx(completed.peak_gpu_mb, rel=0.35)
    assert completed.predicted_ram_mb < 50


class SetInBuild(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight((2**15,), "ones")
        self.table.assign(keras.ops.zeros(2**15))

    def call(self, x):
        return x * keras.ops.mean(self.table)


class Traced(layers.Dense):
    @tf.function(input_signature=[tf.TensorSpec((None, 8))])
    def multiply(self, x):
        return x @ self.kernel

    def call(self, x):
        return self.multiply(x)


def trained(model):
    x, y = digits()
    model.compile("adam", "mse")
    model.fit(x, y[:, None], shuffle=False, verbose=0)
    return model.get_weights()


def with_a_shared_seed():
    seed = keras.random.SeedGenerator(1)
    normal = keras.initializers.RandomNormal(seed=seed)
    stack = [layers.Dense(width, kernel_initializer=normal) for width in (4096, 1)]
    return keras.Sequential([keras.Input((8,)), *stack]).get_weights()


def with_numpys_numbers():
    def draw(shape, dtype):
        return np.random.rand(*shape).astype(dtype)

    model = keras.Sequential([keras.Input((8,)), layers.Dense(4096, kernel_initializer=draw)])
    return [np.random.rand(), *model.get_weights()]


def with_a_buffer_filled_again():
    buffer, made = np.zeros((8, 4096), np.float32), []
    for value in (1, 2):
        buffer[:] = value
        made.append(layers.Dense(4096, kernel_initializer=keras.initializers.Constant(buffer)))
        made[-1].build((None, 8))
    return [layer.kernel.numpy() for layer in made]


def called_in_its_own_function():
    x = keras.Input((8,))
    layer = Traced(4096)
    layer(x)
    return [layer.multiply(digits()[0])]


def in_a_dataset():
    model = wide()
    return list(tf.data.Dataset.from_tensors(digits()[0]).map(model).as_numpy_iterator())


USES = {
    "training": lambda: trained(classifier(layers.Dense(4096), layers.Dropout(0.5))),
    "building in fit": lambda: trained(keras.Sequential([layers.Dense(4096), layers.Dense(1)])),
    "assigning in build": lambda: trained(keras.Sequential([SetInBuild()])),
    "copying": lambda: [one.numpy() for one in copy.deepcopy(wide().weights)],
    "a shared seed": with_a_shared_seed,
    "NumPy's numbers": with_numpys_numbers,
    "a function of its own": called_in_its_own_function,
    "a buffer": with_a_buffer_filled_again,
    "a dataset": in_a_dataset,
}


@pytest.mark.parametrize("use", USES)
def test_weights_that_come_late_are_the_weights_that_would_have_come(use):
    def run():
        keras.utils.set_random_seed(0)
        return USES[use]()

    late, at_once = observe(run), observe(run, predict=False)
    for one, other in itertools.zip_longest(late, at_once):
        np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-7)


def test_an_inline_trial_leaves_a_captured_layer_usable():
    layer = layers.Dense(4096)
    run_cases(lambda case: layer.build((None, 8)) or 0.0, isolation="inline", max_ram_mb=100)
    assert np.abs(layer(digits()[0])).max() > 0

"""Validation and a second `fit` are checked too, and a missing prediction has a reason."""

import contextlib

import keras
import numpy as np
import pytest
from keras import layers

from memtune import backends
from memtune.budget.limits import Budget
from memtune.core.result import PrunedBeforeTraining
from memtune.estimation.checks import MemoryChecks
from tests.support import BACKEND, MIB, classifier, digits, only_on

IS_OLD_KERAS = keras.__version__.startswith("3.10") and BACKEND == "tensorflow"


def guarded(train, budget_mib=400):
    """Runs a function under the checks, and returns what they reported and the steps that ran."""
    events = []
    note = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: events.append("step"))

    budget = Budget(ram_bytes=budget_mib * MIB)

    def judge(estimate):
        too_large = estimate.why_too_large(budget)
        events.append("refused" if too_large else estimate.reason or estimate)
        return too_large

    checks = MemoryChecks(backends.current(), budget, judge)
    with contextlib.suppress(PrunedBeforeTraining), checks.guarding():
        train(callbacks=[note], verbose=0)
    return events


def kinds(events):
    return [one if isinstance(one, str) else "estimate" for one in events]


def wide(**arguments):
    """It holds 128 KiB for each row of a batch."""
    stack = [layers.Dense(32768, "relu")]
    if BACKEND == "jax":  # Else XLA hands both products to a library, and is certain of nothing.
        stack.append(layers.Lambda(lambda x: keras.ops.flip(x, axis=1)))
    return classifier(*stack, **arguments)


@pytest.mark.oldest
@pytest.mark.every_backend
@pytest.mark.parametrize(
    "data",
    [
        {"validation_data": digits(8000), "validation_batch_size": 8000},
        {"validation_split": 0.999, "validation_batch_size": 10**6},
    ],
    ids=["data", "split"],
)
def test_a_validation_batch_that_cannot_fit_is_refused_before_training(data):
    events = guarded(lambda **common: wide().fit(*digits(8000), 8, **data, **common))
    assert kinds(events) == ["estimate", "refused"]


def test_a_larger_validation_batch_that_fits_is_predicted_at_the_size_of_its_data():
    data = {"validation_data": digits(800), "validation_batch_size": 10**6}
    training, validation, *rest = guarded(lambda **c: wide().fit(*digits(8), **data, **c))
    assert rest == ["step"]
    assert 99 < validation.breakdown["activations"] < 320
    assert validation.peak_mb > training.peak_mb + 85


def test_a_validation_batch_that_is_no_larger_is_not_traced_again():
    events = guarded(lambda **common: wide().fit(*digits(16), validation_split=0.5, **common))
    assert kinds(events) == ["estimate", "step"]


def test_a_validation_that_never_comes_refuses_nothing():
    data = {"validation_data": digits(8000), "validation_batch_size": 8000, "validation_freq": 2}
    assert kinds(guarded(lambda **c: wide().fit(*digits(8), **data, **c))) == ["estimate", "step"]


class LargeBatches(keras.utils.PyDataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return digits(8000)


@pytest.mark.oldest
@pytest.mark.every_backend
@pytest.mark.skipif(IS_OLD_KERAS, reason="it traces one step for a dataset's batches of any size")
def test_a_validation_dataset_is_refused_before_its_first_step():
    events = guarded(lambda **c: wide().fit(*digits(8), validation_data=LargeBatches(), **c))
    assert kinds(events) == ["estimate", "step", "refused"]


@pytest.mark.parametrize("rows", [8, 9], ids=["whole batches", "a short last batch"])
def test_a_second_fit_with_a_larger_batch_is_refused_without_another_compile(rows):
    def train(**common):
        model = wide()
        model.fit(*digits(rows), batch_size=4, **common)
        model.fit(*digits(8001), batch_size=8000, **common)

    events = kinds(guarded(train))
    assert events == ["estimate", *["step"] * -(-rows // 4), "refused"]


@only_on("tensorflow")
def test_so_it_is_with_several_steps_at_once():
    def train(**common):
        model = wide(steps_per_execution=2)
        model.fit(*digits(5), batch_size=4, **common)
        model.fit(*digits(8001), batch_size=8000, **common)

    assert kinds(guarded(train)) == ["estimate", "step", "refused"]


@pytest.mark.oldest
@pytest.mark.every_backend
def test_a_second_fit_after_unfreezing_is_refused():
    def train(**common):
        base = keras.Sequential([keras.Input((8,)), *(layers.Dense(2048) for _ in range(7))])
        base.trainable = False
        model = classifier(base)
        model.fit(*digits(32), **common)
        base.trainable = True
        model.compile("adam", model.loss)
        model.fit(*digits(32), **common)

    assert kinds(guarded(train, 250)) == ["estimate", "step", "refused"]


@only_on("tensorflow")
def test_unfreezing_without_another_compile_changes_no_step_and_so_no_prediction():
    def train(**common):
        model = wide()
        model.layers[0].trainable = False
        model.fit(*digits(8), **common)
        model.layers[0].trainable = True
        model.fit(*digits(8), **common)

    assert kinds(guarded(train)) == ["estimate", "step", "step"]


def test_a_custom_loop_has_a_reason_for_its_missing_prediction():
    [reason] = guarded(lambda **common: classifier()(np.ones((1, 8))))
    assert "Model.fit is not called" in reason


@pytest.mark.skipif(BACKEND == "torch", reason="PyTorch always runs eagerly")
def test_so_has_a_step_that_cannot_be_traced():
    reason, step = guarded(lambda **c: classifier(run_eagerly=True).fit(*digits(8), **c))
    assert ("it runs eagerly" in reason, step) == (True, "step")


@only_on("tensorflow")
@pytest.mark.parametrize("ragged", [False, True], ids=["of unknown rank", "ragged"])
def test_validation_batches_of_unknown_shape_fail_no_fit(ragged):
    import tensorflow as tf

    class Dense(keras.Sequential):
        def test_step(self, data):
            x = data[0].to_tensor() if ragged else data[0]
            return super().test_step((tf.reshape(x, (-1, 8)), tf.reshape(data[1], (-1,))))

    x, y = digits(64)
    if ragged:
        batches = tf.data.Dataset.from_tensors((tf.RaggedTensor.from_tensor(x), y))
    else:
        specs = tf.TensorSpec(None), tf.TensorSpec(None, tf.int32)
        batches = tf.data.Dataset.from_generator(lambda: [(x, y)], output_signature=specs).repeat()

    def train(**common):
        model = Dense(classifier().layers)
        model.compile("sgd", "sparse_categorical_crossentropy")
        history = model.fit(*digits(8), validation_data=batches, validation_steps=1, **common)
        assert history.history["val_loss"][0] > 0

    assert kinds(guarded(train))[:2] == ["estimate", "step"]


class Stop(BaseException):
    pass


@pytest.mark.oldest
@pytest.mark.every_backend
@pytest.mark.parametrize("eagerly", [False, True])
@pytest.mark.parametrize("hook", ["judge", "wait_for_memory"])
def test_the_callers_hooks_can_stop_the_run(hook, eagerly):
    def stop(*args):
        raise Stop

    checks = MemoryChecks(backends.current(), Budget(), **{"judge": lambda *args: None, hook: stop})
    with pytest.raises(Stop), checks.guarding():
        classifier(run_eagerly=eagerly).fit(*digits(8), verbose=0)

"""Every kind of input reaches a trial's process, whole and in order."""

import math
import os
import signal
import threading
import time
import warnings

import keras
import keras_tuner
import numpy as np
import pandas as pd
import psutil
import pytest
import tensorflow as tf

import memtune
from memtune.serialize import feeds
from tests.support import MIB, Scripted, classifier, digits, observe, touch, tuner_for

X, Y = digits()


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return X[index::3], Y[index::3]


def slices():
    return tf.data.Dataset.from_tensor_slices((X, Y))


def from_files():
    pd.DataFrame(X).assign(label=Y).to_csv("rows.csv", header=False, index=False)

    def parse(line):
        *features, label = tf.io.decode_csv(line, [0.0] * 8 + [0])
        return tf.stack(features), label

    return tf.data.TextLineDataset("rows.csv").map(parse).batch(32)


def from_generator():
    signature = (tf.TensorSpec((8,), tf.float32), tf.TensorSpec((), tf.int32))
    rows = tf.data.Dataset.from_generator(
        lambda: zip(X, Y, strict=True), output_signature=signature
    )
    return rows.batch(32)


def through_python():
    def same(x, y):
        return tf.ensure_shape(tf.py_function(lambda x: x.numpy(), [x], tf.float32), [None, 8]), y

    return slices().batch(32).map(same)


def memory_mapped():
    np.save("x.npy", np.tile(X, (30, 1)))
    return np.load("x.npy", mmap_mode="r"), np.tile(Y, 30)


def endless():
    while True:
        yield X, Y


INPUTS = {
    "arrays in a list": lambda: ([X], Y),
    "memory map": memory_mapped,
    "pandas": lambda: (pd.DataFrame(np.tile(X, (30, 1))), pd.Series(np.tile(Y, 30))),
    "tensors": lambda: (tf.constant(np.tile(X, (30, 1))), tf.constant(np.tile(Y, 30))),
    "dataset": lambda: slices().cache().shuffle(96).batch(32).prefetch(tf.data.AUTOTUNE),
    "dataset of files": from_files,
    "from_generator": from_generator,
    "py_function": through_python,
    "PyDataset": Batches,
    "PyDataset with threads": lambda: Batches(workers=2),
    "PyDataset with processes": lambda: Batches(workers=2, use_multiprocessing=True),
    "live generator": endless,
}


def build_fixed(hp):
    model = classifier(optimizer=keras.optimizers.SGD(0.0))
    model.set_weights([np.linspace(-1, 1, 16).reshape(8, 2), np.zeros(2)])
    return model


class Recording(memtune.Tuner):
    def on_epoch_end(self, trial, model, epoch, logs=None):
        self.pid, self.logs = os.getpid(), dict(logs)


@pytest.fixture(scope="module")
def true_loss():
    return build_fixed(None).evaluate(X, Y, verbose=0)[0]


@pytest.mark.parametrize("kind", INPUTS)
def test_an_input_serves_for_training_and_validation(kind, true_loss):
    training, validation = INPUTS[kind](), INPUTS[kind]()
    steps = {"steps_per_epoch": 2, "validation_steps": 2} if kind == "live generator" else {}
    tuner = Recording(build_fixed, "val_loss", max_trials=1)
    arguments = training if isinstance(training, tuple) else (training,)
    tuner.search(*arguments, validation_data=validation, epochs=2, verbose=0, **steps)
    assert tuner.pid != os.getpid()
    assert [tuner.logs["loss"], tuner.logs["val_loss"]] == pytest.approx([true_loss] * 2, rel=1e-4)


def as_lists(dataset):
    def plain(part):
        if isinstance(part, tf.SparseTensor):
            part = tf.sparse.to_dense(part)
        if isinstance(part, tf.RaggedTensor):
            return part.to_list()
        return part if part is None else np.array(part.numpy(), object).tolist()

    return [tf.nest.map_structure(plain, element) for element in dataset]


def adapted():
    words = keras.layers.TextVectorization(output_sequence_length=3)
    words.adapt(["the cat sat", "the dog"])
    scale = keras.layers.Normalization()
    scale.adapt(X)
    rows = tf.data.Dataset.from_tensor_slices((["dog cat", "the bird"], X[:2])).batch(1)
    return rows.map(lambda text, x: {"words": words(text), "x": scale(x)})


def mixed():
    ragged = tf.ragged.constant([[1], [2, 3], [], [4]])
    parts = {"text": ["a", "", "\0", "é"], "ragged": ragged, "sparse": tf.sparse.eye(4)}
    return tf.data.Dataset.from_tensor_slices(parts).batch(2).map(lambda part: (part, None))


def calling_python(dataset):
    return dataset.filter(lambda *_: tf.reshape(tf.numpy_function(lambda: True, [], tf.bool), []))


@pytest.mark.parametrize("fed", [False, True])
@pytest.mark.parametrize("make", [adapted, mixed])
def test_a_captured_dataset_has_the_same_elements_in_a_trial(make, fed):
    dataset = calling_python(make()) if fed else make()
    nested = {"sets": [dataset]}
    assert observe(lambda: as_lists(nested["sets"][0])) == as_lists(dataset)


def test_a_folder_of_images():
    for label in range(2):
        os.makedirs(f"images/{label}")
        keras.utils.save_img(f"images/{label}/a.png", np.full((4, 4, 3), label * 9), scale=False)
    images = keras.utils.image_dataset_from_directory("images", image_size=(4, 4), shuffle=False)
    assert observe(as_lists, images) == as_lists(images)


def test_the_data_in_a_datasets_graph_costs_only_the_copy_that_tensorflow_makes_to_iterate():
    dataset = tf.data.Dataset.from_tensor_slices(touch(200).reshape(200, -1))

    def trial(_, dataset):
        return float(sum(row.numpy().sum() for row in dataset.batch(2)))

    tuner = tuner_for(trial, max_ram_mb=260)
    tuner.search(dataset, verbose=0)
    assert tuner.memory_table().score[0] == 200 * MIB


def test_a_dataset_too_large_for_a_graph_is_fed_with_its_length_and_options():
    options = tf.data.Options()
    options.deterministic = False
    dataset = tf.data.Dataset.from_tensor_slices(touch(600).reshape(600, -1)).with_options(options)

    def look(dataset):
        return len(dataset), dataset.options().deterministic, int(next(iter(dataset))[0])

    assert observe(look, dataset, max_ram_mb=60) == (600, False, 1)


@pytest.mark.parametrize(
    "make",
    [lambda: touch(2), lambda: b"x" * 2 * MIB, lambda: [b"x" * MIB] * 2],
    ids=["numbers", "a string", "strings"],
)
def test_a_trials_peak_does_not_depend_on_how_fast_its_feed_is(make, monkeypatch):
    monkeypatch.setattr(feeds, "_CHUNK_SECONDS", math.inf)
    dataset = calling_python(tf.data.Dataset.from_tensors(make()).repeat(100))
    assert observe(lambda: sum(1 for _ in dataset), max_ram_mb=100) == 100


def test_a_split_of_a_shuffled_dataset_stays_a_split():
    tf.random.set_seed(None)
    shuffled = tf.data.Dataset.range(100).shuffle(100, reshuffle_each_iteration=False)
    halves = shuffled.take(50), shuffled.skip(50)
    assert observe(lambda: [as_lists(half) for half in halves]) == list(map(as_lists, halves))


def test_a_dataset_is_shuffled_anew_each_epoch():
    dataset = tf.data.Dataset.range(100).shuffle(100)
    first, second = observe(lambda: [as_lists(dataset), as_lists(dataset)])
    assert first != second
    assert sorted(first) == sorted(second)


def test_a_trial_that_is_killed_does_not_leave_a_cache_file_locked():
    def trial(mib, dataset):
        return float(sum(touch(mib)[0] for _ in dataset))

    tuner = tuner_for(trial, [500, 1], max_ram_mb=100)
    tuner.search(tf.data.Dataset.range(9).cache("cached"), verbose=0)
    assert tuner.memory_table().score[1] == 9


def test_a_live_generator_goes_on_from_trial_to_trial_and_opens_no_port():
    def numbers():
        for number in range(99):
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            assert not [one for process in family for one in process.net_connections("inet")]
            yield number

    tuner = tuner_for(lambda _, numbers: float(next(numbers) + next(numbers)), [0, 1])
    tuner.search(numbers(), verbose=0)
    assert list(tuner.memory_table().score) == [0 + 1, 2 + 3]


def test_an_error_in_a_generator_fails_the_trial_with_its_traceback():
    def broken():
        yield 1 / 0

    tuner = tuner_for(lambda _, numbers: next(numbers))
    tuner.search(broken(), verbose=0)
    assert "yield 1 / 0" in tuner.memory_table().message[0]


def test_an_image_data_generator():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        maker = tf.keras.preprocessing.image.ImageDataGenerator(rescale=0.5)
    flow = maker.flow(np.ones((4, 2, 2, 3)), np.arange(4), batch_size=2, shuffle=False)
    assert observe(lambda: (flow[1][0].max(), list(next(flow)[1]))) == (0.5, [0, 1])


def test_data_changed_between_construction_and_search_is_what_trials_see():
    x, scale = np.zeros(1_000_000), keras.layers.Normalization()
    scale.adapt(np.zeros((2, 1)))

    class Reading(keras_tuner.HyperModel):
        def build(self, hp):
            return classifier()

        def fit(self, hp, model, **kwargs):
            return float(x.sum() + scale.adapt_mean[0])

    tuner = memtune.Tuner(Reading(), max_trials=1)
    x[1] = 1
    scale.adapt(np.full((2, 1), 10.0))
    tuner.search(verbose=0)
    assert tuner.memory_table().score[0] == 11


class Noisy(keras.callbacks.Callback):
    def __init__(self):
        self.lock = threading.Lock()


def test_what_cannot_cross_is_refused_by_name_before_the_first_trial():
    tuner = memtune.Tuner(Scripted([0]), build_fixed)
    with pytest.raises(memtune.MemtuneError) as raised:
        tuner.search(X, Y, callbacks=[keras.callbacks.History(), Noisy()])
    assert "kwargs['callbacks'][1].lock, a lock, cannot be sent" in str(raised.value)
    assert "Take kwargs['callbacks'][1] out of the arguments of search" in str(raised.value)
    assert tuner.memory_table().empty


def test_a_captured_object_that_cannot_cross_is_named_with_its_user():
    with open("log.txt", "w") as log:

        def build(hp):
            print(hp, file=log)

        with pytest.raises(memtune.MemtuneError, match=r"log \(used by .*build\), a TextIOWrapper"):
            memtune.Tuner(build)


def test_a_split_of_a_cached_order_stays_a_split():
    rows = tf.data.Dataset.range(100).shuffle(100).cache()
    assert len(list(rows)) == 100
    halves = observe(
        lambda *both: [list(map(int, one)) for one in both], rows.take(80), rows.skip(80)
    )
    assert sorted(halves[0] + halves[1]) == list(range(100))


@pytest.mark.parametrize("fed", [False, True])
def test_a_dataset_keeps_its_attributes(fed):
    dataset = tf.data.Dataset.range(3).shuffle(3, reshuffle_each_iteration=not fed)
    dataset.class_names = ["cat", "dog"]
    assert observe(lambda: list(dataset.class_names)) == ["cat", "dog"]


def test_ctrl_c_reaches_a_search_that_waits_for_a_slow_dataset():
    over = threading.Event()

    def slow():
        os.kill(os.getpid(), signal.SIGINT)
        yield over.wait(30)

    dataset = tf.data.Dataset.from_generator(slow, output_signature=tf.TensorSpec((), tf.bool))
    began = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        observe(lambda: [bool(one) for one in dataset])
    over.set()
    assert time.monotonic() - began < 30

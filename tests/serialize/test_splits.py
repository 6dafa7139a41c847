"""A `tf.data` pipeline gives a trial the split that it gives the caller."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import memtune
from memtune.process.task import Task
from memtune.serialize.payload import Packer
from tests.support import tuner_for

Dataset, ROWS = tf.data.Dataset, 60


def with_draw(draw):
    return Dataset.range(ROWS).map(lambda row: (row, draw()))


def uniform():
    return tf.random.uniform(())


def by_draw(rows):
    def half(is_first):
        return rows.filter(lambda _, draw: (draw < 0.5) == is_first).map(lambda row, _: row)

    return half(True), half(False)


def by_place(rows):
    return rows.take(ROWS // 2), rows.skip(ROWS // 2)


def read(rows, count=None):
    list(rows if count is None else rows.take(count))
    return rows


def shuffled(**options):
    return Dataset.range(ROWS).shuffle(ROWS, **options)


def splits():
    tf.random.set_seed(None)
    generator, nested = tf.random.Generator.from_seed(0), tf.function(uniform)
    noise = keras.layers.RandomBrightness(0.5, value_range=(0, 1))
    mixed = Dataset.sample_from_datasets(by_place(Dataset.range(ROWS)))
    fixed = Dataset.random().map(lambda number: tf.cast(number % 2, tf.float32))
    inner = Dataset.range(1).flat_map(lambda _: shuffled())
    yield "full", by_draw(read(with_draw(uniform).cache()))
    yield "empty", by_draw(with_draw(uniform).cache())
    yield "partly filled", by_place(read(shuffled().cache(), 5))
    yield "nested", by_draw(with_draw(lambda: tf.cond(uniform() < 2, nested, nested)).cache())
    yield "generator", by_draw(with_draw(lambda: generator.uniform(())).cache())
    yield "layer", by_draw(with_draw(lambda: noise(tf.fill((1, 1, 1), 0.5))[0, 0, 0]).cache())
    yield "seeded, second pass", by_place(read(shuffled(seed=1)).cache())
    yield "inner shuffle", by_place(inner.cache())
    yield "file", by_place(shuffled().cache("cached"))
    yield "snapshot", by_draw(with_draw(uniform).snapshot("snapshot"))
    yield "Dataset.random", by_draw(Dataset.zip(Dataset.range(ROWS), fixed))
    yield "sampled", by_place(mixed)
    yield "shuffled once", by_place(shuffled(reshuffle_each_iteration=False))
    yield "seeded once", by_place(shuffled(seed=1, reshuffle_each_iteration=False).cache())
    tf.random.set_seed(1)
    yield "seeded draws", by_draw(with_draw(uniform))
    tf.random.set_seed(None)


def test_parallel_trials_and_the_caller_all_have_one_split():
    halves, whole = dict(splits()), read(shuffled().cache())

    def look():
        found = {**halves, "split in the trial": by_place(whole)}
        return {name: [sorted(map(int, one)) for one in both] for name, both in found.items()}

    def trial(case):
        Path(f"{case}.json").write_text(json.dumps(look()))
        return 0.0

    tuner_for(trial, [0, 1], parallel=2).search(verbose=0)
    here = look()
    assert [json.loads(Path(f"{case}.json").read_text()) for case in (0, 1)] == [here, here]
    del here["Dataset.random"], here["sampled"]  # Here too, each half has a seed of its own.
    assert [name for name, (a, b) in here.items() if sorted(a + b) != list(range(ROWS))] == []


def test_only_a_pipeline_whose_graph_gives_the_same_elements_can_go_to_a_cluster():
    def can_go(dataset):
        packer = Packer(is_local=False)
        try:
            return bool(packer.pack(Task(len, {"rows": dataset})))
        except memtune.MemtuneError as error:
            assert "nothing random before its cache()" in str(error)  # noqa: PT017
            return False
        finally:
            packer.close()

    tf.random.set_seed(None)
    keras.utils.save_img("a.png", np.zeros((4, 4, 3)), scale=False)
    words, flip = keras.layers.TextVectorization(vocabulary=["a"]), keras.layers.RandomFlip()
    images = keras.utils.image_dataset_from_directory(".", labels=None, shuffle=False)
    parallel = Dataset.range(9).map(tf.square, num_parallel_calls=2)
    sloppy = tf.data.Options()
    sloppy.deterministic = False
    ordinary = [
        images.cache().shuffle(9).map(flip).prefetch(1),
        Dataset.from_tensors(["a b"]).map(words).cache().shuffle(9),
        parallel.cache().take(5),
        with_draw(uniform).shuffle(9).with_options(sloppy),
    ]
    others = [
        parallel.cache().with_options(sloppy),
        Dataset.range(9).interleave(Dataset.range, 2, 1, 2, deterministic=False).cache(),
        Dataset.list_files("*.png").cache(),
    ]
    assert list(map(can_go, ordinary + others)) == [True] * 4 + [False] * 3


@pytest.mark.timeout(60)
def test_a_cache_that_never_ends_is_not_filled():
    def endless():
        while True:
            yield 1

    rows = Dataset.from_generator(endless, output_signature=tf.TensorSpec((), tf.int32))
    assert memtune.run_isolated(lambda: sum(map(int, rows.cache().take(3)))).value == 3

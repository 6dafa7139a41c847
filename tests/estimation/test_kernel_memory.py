"""What particular layers take on TensorFlow, beyond or short of the tensors in their graphs."""

import keras
import numpy as np
import pytest
from keras import layers

import memtune
from memtune.backends.dataflow import Buffer
from memtune.estimation import pool
from tests.estimated import compiled, trial_peak
from tests.support import MIB


def step_mb(estimate):
    return sum(estimate.breakdown[name] for name in ("gradients", "activations", "backward pass"))


def head():
    return layers.Flatten(), layers.Dense(1)


def test_one_turn_of_a_loop_holds_only_what_is_alive_together():
    def build():
        return compiled(keras.Input((2, 32, 32, 1)), layers.ConvLSTM2D(16, 1), *head())

    # A state takes 8 MiB. Each of the two turns keeps seven, and works with fewer than twelve.
    assert 14 * 8 < step_mb(memtune.estimate(build, batch_size=128)) < 30 * 8


def test_a_recurrent_layer_that_returns_its_last_output_does_not_keep_the_others():
    def build():
        return compiled(keras.Input((200, 1)), layers.SimpleRNN(256), layers.Dense(1))

    estimate = memtune.estimate(build, batch_size=1024, training=False)
    assert estimate.lower_bound_mb < estimate.peak_mb < 50  # All 200 would take 200 MiB.


@pytest.mark.parametrize("optimizer", ["adagrad", "rmsprop"])
def test_an_optimizer_reads_only_the_rows_of_an_embedding_that_a_batch_used(optimizer):
    def build():
        table = layers.Embedding(2**19, 32)
        return compiled(keras.Input((4,), dtype="int32"), table, *head(), optimizer=optimizer)

    estimate = memtune.estimate(build, batch_size=8)
    assert not [one for one in estimate.tensors if "Gather" in one.name and one.mb > 1]


def test_group_normalisation_copies_its_input_to_reduce_it():
    def estimate(groups):
        def build():
            return compiled(keras.Input((64, 64, 32)), layers.GroupNormalization(groups))

        return step_mb(memtune.estimate(build, batch_size=128, training=False))

    # With one group, the axes to reduce are neighbours, and nothing is copied.
    assert estimate(4) - estimate(1) == pytest.approx(64, abs=2)


@pytest.mark.parametrize("rows", [32, 128])
def test_the_gradient_of_a_3d_convolution_unfolds_only_a_large_batch(rows):
    def build():
        return compiled(keras.Input((16, 16, 16, 8)), layers.Conv3D(8, 3, padding="same"), *head())

    x, y = np.ones((rows, 16, 16, 16, 8), np.float32), np.ones((rows, 1), np.float32)
    estimate = memtune.estimate(build, batch_size=rows, x=x, y=y)
    assert estimate.peak_mb == pytest.approx(trial_peak(build, x, y, rows), rel=0.35, abs=15)


def test_what_the_heap_has_had_is_of_no_use_to_a_large_tensor():
    items, large = Buffer(50 * MIB, "", pieces=100), Buffer(30 * MIB, "")
    assert pool.unpooled_bytes([(items, True), (items, False), (large, True)]) == 80 * MIB
    assert pool.unpooled_bytes([(large, True), (large, False), (items, True)]) == 50 * MIB

"""What TensorFlow can do to make a step smaller than its graph, and what a GPU adds to it."""

import os
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import memtune
from memtune.estimation import forecast
from memtune.estimation.inputs import Inputs
from tests.estimated import compiled, trial_peak
from tests.support import MIB, observe


def estimate_on(device, build, shape, rows):
    def work():
        tracer = memtune.backends.current().tracer(lambda: None, need_values=False)
        with tracer.deferring():
            model = build()
            batch = keras.KerasTensor((rows, *shape)), keras.KerasTensor((rows, 1))
            step = tracer.trace(model, batch, training=True)
            result = forecast.of_step(model, tracer.alive(), step, Inputs(), device)
        return result.as_plain_data()

    return observe(work, predict=False)


def deep():
    """Each of its ten activations takes 32 MiB for 64 rows."""
    stack = [layers.Dense(16, "tanh") for _ in range(10)]
    return compiled(keras.Input((8192, 16)), *stack, layers.Flatten(), layers.Dense(1))


def least(device="cpu"):
    return estimate_on(device, deep, (8192, 16), 64)["lower_bound_mb"]


@pytest.mark.oldest
def test_xlas_constants_are_not_certain():
    class Table(layers.Layer):
        def call(self, x):
            table = tf.constant(np.random.default_rng(0).random((8, 2**19), np.float32))
            return x * tf.reduce_max(x @ table)

    def build():
        return compiled(keras.Input((8,)), Table(), layers.Dense(1), jit_compile=True)

    assert estimate_on("GPU", build, (8,), 1)["lower_bound_mb"] < 4  # The table takes 16.


@pytest.mark.oldest
def test_on_a_gpu_tensors_that_grappler_can_swap_out_are_not_certain():
    assert least("cpu") > 320
    assert 30 < least("GPU") < 100  # One kernel's own tensors.


def test_but_a_recurrent_layers_lists_are():
    def build():
        return compiled(keras.Input((256, 8)), layers.LSTM(64), layers.Dense(1))

    assert estimate_on("GPU", build, (256, 8), 256)["lower_bound_mb"] > 4 * 16


@pytest.mark.oldest
@pytest.mark.parametrize("way", ["set_jit", "flags", "scope"])
def test_with_auto_clustering_no_tensor_is_certain(way):
    def build():
        if way == "set_jit":
            tf.config.optimizer.set_jit("autoclustering")
        if way == "flags":
            os.environ["TF_XLA_FLAGS"] = "--tf_xla_cpu_global_jit --tf_xla_auto_jit=2"
        model = deep()
        if way == "scope":
            model.train_step = tf.xla.experimental.jit_scope()(model.train_step)
        return model

    result = estimate_on("GPU", build, (8192, 16), 64)
    assert result["lower_bound_mb"] < 2 < 320 < result["peak_mb"]


@pytest.mark.parametrize("name", ["auto_mixed_precision", "auto_mixed_precision_onednn_bfloat16"])
def test_with_automatic_mixed_precision_half_of_each_tensor_is_certain(name):
    def build():
        tf.config.optimizer.set_experimental_options({name: True})
        return deep()

    halved = estimate_on("GPU", build, (8192, 16), 64)["lower_bound_mb"]
    assert halved == pytest.approx(least("GPU") / 2, abs=1)


def test_the_terms_of_a_long_sum_need_not_exist_together():
    def build():
        return compiled(keras.Input((24, 4)), layers.SimpleRNN(2048, unroll=True), layers.Dense(1))

    x, y = np.ones((8, 24, 4), np.float32), np.ones((8, 1), np.float32)
    bound = memtune.estimate(build, batch_size=8, x=x, y=y).lower_bound_mb
    assert bound < trial_peak(build, x, y, 8)


@pytest.mark.oldest
@pytest.mark.parametrize(("kind", "gates"), [(layers.LSTM, 4), (layers.GRU, 3)])
def test_cudnns_reserve_space_is_likely_and_not_certain(kind, gates):
    def build():
        # Keras then traces cuDNN's kernel. Nothing runs it.
        sys.modules["keras.src.backend.tensorflow.rnn"]._is_gpu_available = lambda: True
        return compiled(keras.Input((200, 64)), kind(256), layers.Dense(1))

    result = estimate_on("GPU", build, (200, 64), 512)
    output = 512 * 200 * 256 * 4 / MIB
    largest = result["tensors"][0]
    assert "CudnnRNN" in largest["name"]
    assert largest["mb"] == (gates + 1) * output
    assert result["lower_bound_mb"] < gates * output < result["peak_mb"]

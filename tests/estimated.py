"""Models to estimate, and the real trial to hold an estimate against."""

import keras
from keras import layers

import memtune
from tests.support import Scripted


def compiled(*stack, optimizer="sgd", loss="mse", **arguments):
    model = keras.Sequential(stack)
    model.compile(optimizer, loss, **arguments)
    return model


def wide(**arguments):
    """1 MiB of weights, and 1 MiB of activations for every 8 rows."""
    return compiled(
        keras.Input((4,)), layers.Dense(32768, "relu", name="wide"), layers.Dense(3), **arguments
    )


def trial_peak(build, x, y, batch_size):
    tuner = memtune.Tuner(Scripted([0], objective="loss"), lambda hp: build(), overwrite=True)
    tuner.search(x, y, batch_size=batch_size, verbose=0)
    [row] = tuner.memory_table().itertuples()
    assert row.status == "completed", row.message
    return row.peak_ram_mb

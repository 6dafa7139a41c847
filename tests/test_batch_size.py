"""`memtune.max_batch_size`, against real trials."""

import keras
import numpy as np
import pytest
from keras import layers

import memtune
from tests.estimated import compiled, trial_peak, wide
from tests.support import MIB


def test_the_largest_batch_fits_a_trial_and_half_as_much_again_does_not():
    rows = memtune.max_batch_size(wide, max_ram_mb=300)
    x, y = np.ones((5 * rows, 4), np.float32), np.ones((5 * rows, 3), np.float32)
    assert 220 < trial_peak(wide, x[: 3 * rows], y[: 3 * rows], rows) < 300
    assert trial_peak(wide, x, y, rows * 3 // 2) > 300
    assert memtune.max_batch_size(wide, max_gpu_mb=300, training=False) > 1.5 * rows


def test_the_largest_batch_is_found_without_an_estimate():
    rows = memtune.max_batch_size(lambda: wide(run_eagerly=True), max_ram_mb=100)
    assert 32 < rows < 100 * MIB / (32768 * 4)


def test_when_no_batch_fits_the_error_says_what_is_too_large():
    def build():
        return compiled(keras.Input((8192,)), layers.Dense(8192))

    with pytest.raises(memtune.BudgetError, match=r"batch of one.*largest part is the weights"):
        memtune.max_batch_size(build, max_ram_mb=200)

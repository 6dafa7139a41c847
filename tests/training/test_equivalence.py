"""The check on a few rows tells rounding errors from another result."""

import keras
import numpy as np
import pytest
from keras import layers

from memtune import backends
from memtune.training.equivalence import Check


@pytest.mark.parametrize(("shift", "differs"), [(0.0, False), (0.1, True)])
def test_a_moving_mean_of_zero_may_hold_other_rounding_errors(shift, differs):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((50, 8)), layers.BatchNormalization()])
    model.compile("sgd", "mse")
    model.optimizer.build(model.trainable_weights)
    x, y = np.random.default_rng(0).normal(size=(2, 3, 50, 8)).astype("float32")
    x -= x.mean(axis=(0, 1))
    model.test_on_batch(x, y)
    steps = backends.current().steps()

    def tensors(*arrays):
        return tuple(keras.ops.convert_to_tensor(one.copy()) for one in arrays)

    def in_reverse(*state_and_batch):
        return model.train_step(*state_and_batch[:-1], tensors(x[::-1] + shift, y[::-1]))

    check = Check(steps, model, tensors(x, y), on_gpu=False)
    assert ("moving_mean" in str(check.difference(in_reverse))) == differs

"""A description changes with the model or the data, and with nothing else."""

import json
import random

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from keras import layers

from memtune.descriptions import arguments, models
from memtune.descriptions.differences import differences
from tests.support import digits, needs

X, Y = digits(64)


def changes(describe, first, second):
    old, new = (json.loads(json.dumps(describe(one))) for one in (first, second))
    return [str(one) for one in differences(old, new)]


def data_changes(first, second):
    return changes(lambda x: arguments.of_fit((x,), {}), first, second)


class Scaled(layers.Layer):
    def __init__(self, factor):
        super().__init__()
        self.twice, self.inner = 2 * factor, [layers.Dense(2)]

    def call(self, x):
        return self.inner[0](x) * self.twice


def model(activation="relu", factor=1, join=keras.ops.add, rate=0.1, delta=1.0, last=None):
    first = keras.initializers.Constant(np.random.default_rng().random((8, 2)))
    inputs = keras.Input((8,))
    hidden = layers.Dense(2, activation, kernel_initializer=first)(inputs)
    hidden = layers.Dropout(0.1, seed=random.randrange(99))(hidden)
    outputs = layers.Lambda(last or (lambda x: x * 2))(join(hidden, Scaled(factor)(hidden)))
    built = keras.Model(inputs, outputs)
    built.compile(keras.optimizers.Adam(rate), keras.losses.Huber(delta))
    return built


def test_a_model_differs_where_it_was_changed_and_not_by_names_seeds_or_first_weights():
    first = model()
    assert changes(models.describe, first, model(last=lambda renamed: renamed * 2)) == []
    expected = {
        "layers[0].activation is 'sigmoid' and was 'relu'": {"activation": "sigmoid"},
        "layers[1].twice is 4 and was 2": {"factor": 2},
        "layers[2] is Multiply and was Add": {"join": keras.ops.multiply},
        "layers[3].function has other code": {"last": lambda x: x + 2},
        "optimizer.learning_rate is 0.01 and was 0.1": {"rate": 0.01},
        "loss.fn_kwargs.delta is 2 and was 1": {"delta": 2.0},
    }
    for change, options in expected.items():
        assert changes(models.describe, first, model(**options)) == [change]


def test_a_subclassed_models_code_counts_and_its_comments_do_not():
    def subclass(body):
        names = {"keras": keras, "__name__": "__main__"}
        exec(f"class Own(keras.Model):\n  def call(self, x):\n    {body}", names)
        return names["Own"]()

    relu = subclass("return keras.ops.relu(x)")
    commented = subclass('"""Doc."""\n    # Why.\n    return keras.ops.relu( x )')
    assert changes(models.describe, relu, commented) == []
    assert "call has other code" in changes(
        models.describe, relu, subclass("return keras.ops.elu(x)")
    )


def test_arrays_count_by_their_values_alone():
    tensor = keras.ops.convert_to_tensor(X)
    for same in (X.astype(float), np.asfortranarray(X), pd.DataFrame(X), X.tolist(), tensor):
        assert data_changes(X, same) == []
    assert data_changes(pd.Series(["/a/cat.png", "b"]), ["/b/cat.png", "b"]) == []
    other = X.copy()
    other[-1, -1] += 0.001
    large = np.arange(9) + 2**40
    for first, second in [
        (X, other),
        (X, X[::-1]),
        ({"a": X, "b": [Y]}, {"a": X, "b": [1 - Y]}),
        (large, large + 1),
        (scipy.sparse.csr_matrix(X), scipy.sparse.csr_matrix(other)),
        ([[1], [2, 3]], [[1], [2, 4]]),
    ]:
        [change] = data_changes(first, second)
        assert change.endswith("has other values")


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y, size=8, **kwargs):
        super().__init__(**kwargs)
        order = np.random.default_rng().permutation(len(x))
        self.rows, self.labels, self.size, self.order = x[order], y[order], size, order

    def __len__(self):
        return len(self.rows) // self.size

    def __getitem__(self, index):
        return self.rows[: self.size], self.labels[: self.size]


def generator(x, y, size=8):
    for start in range(0, len(x), size):
        yield x[start : start + size], y[start : start + size]


def pipeline(x, y, size=8):
    import tensorflow as tf

    rows = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(64)
    batches = rows.map(lambda a, b: (a / 2, b)).batch(size)
    return batches.prefetch(1) if random.random() < 0.5 else batches


def from_generator(x, y, size=8):
    import tensorflow as tf

    kinds = tf.TensorSpec((None, 8)), tf.TensorSpec((None,), tf.int32)
    return tf.data.Dataset.from_generator(lambda: generator(x, y, size), output_signature=kinds)


def loader(x, y, size=8):
    import torch

    rows = torch.utils.data.TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
    return torch.utils.data.DataLoader(rows, size, shuffle=True)


@pytest.mark.parametrize(
    "make",
    [
        Batches,
        generator,
        pytest.param(pipeline, marks=needs("tensorflow")),
        pytest.param(from_generator, marks=needs("tensorflow")),
        pytest.param(loader, marks=needs("torch")),
    ],
)
def test_a_dataset_counts_by_its_rows_and_settings_and_not_by_its_order_or_position(make):
    balanced = np.arange(64, dtype=np.int32) % 2
    used = make(X, balanced)
    next(iter(used))
    assert data_changes(make(X, balanced), used) == []
    assert data_changes(used, make(X, 1 - balanced)) == ["x has other values"]
    assert "size is 16 and was 8" in data_changes(used, make(X, balanced, 16))[0]


def test_a_short_list_counts_in_any_order_and_a_setting_under_any_name():
    class Files(keras.utils.PyDataset):
        def __init__(self, names, batch_size):
            super().__init__()
            self.names, self.rows = names, batch_size

        def __len__(self):
            return 1

    assert data_changes(Files(["a", "b"], 2), Files(["b", "a"], 2)) == []
    assert data_changes(Files(["a", "b"], 2), Files(["a", "c"], 2))
    assert data_changes(Files(["a", "b"], 2), Files(["a", "b"], 4))


def test_describing_a_generator_takes_nothing_from_it():
    batches = generator(X, Y)
    data_changes(batches, batches)
    assert len(list(batches)) == 8

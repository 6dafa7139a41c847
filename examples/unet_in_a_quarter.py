"""Trains a segmentation U-Net in a quarter of the memory that Model.fit takes, to the same weights.

The images are drawn here: a disc on a noisy background, whose pixels are to be found.
"""

import keras
import numpy as np
from keras import layers

import memtune

SIDE, BATCH_SIZE = 96, 96


def build_unet():
    def convolutions(x, filters):
        for _ in range(2):
            x = layers.Conv2D(filters, 3, padding="same", activation="relu")(x)
        return x

    x = inputs = keras.Input((SIDE, SIDE, 1))
    skips = []
    for filters in (16, 32):
        skips.append(x := convolutions(x, filters))
        x = layers.MaxPooling2D()(x)
    x = convolutions(x, 64)
    for skip in reversed(skips):
        x = layers.Concatenate()([layers.UpSampling2D()(x), skip])
        x = convolutions(x, skip.shape[-1])
    model = keras.Model(inputs, layers.Conv2D(1, 1, activation="sigmoid")(x))
    model.compile(keras.optimizers.SGD(0.1), "binary_crossentropy")
    return model


def discs(count):
    random = np.random.default_rng(0)
    rows, columns = np.mgrid[:SIDE, :SIDE]
    row, column, radius = random.uniform(SIDE / 6, SIDE / 2, (3, count, 1, 1))
    masks = ((rows - row) ** 2 + (columns - column) ** 2 < radius**2)[..., None]
    images = masks + random.normal(0, 0.5, masks.shape)
    return images.astype("float32"), masks.astype("float32")


def train(budget_mb=None):
    keras.utils.set_random_seed(0)
    model = build_unet()
    arguments = {"batch_size": BATCH_SIZE, "shuffle": False, "verbose": 2}
    if budget_mb is None:
        model.fit(*discs(2 * BATCH_SIZE), **arguments)
    else:
        memtune.fit(model, *discs(2 * BATCH_SIZE), max_gpu_mb=budget_mb, **arguments)
    return model.get_weights()


def peak_of(result):
    return result.peak_gpu_mb or result.peak_ram_mb


if __name__ == "__main__":
    plain = memtune.run_isolated(train)
    budget = int(peak_of(plain) / 4)
    lean = memtune.run_isolated(train, budget, max_gpu_mb=budget)  # This enforces the budget.
    difference = max(abs(a - b).max() for a, b in zip(plain.value, lean.value, strict=True))
    print(f"Model.fit took {peak_of(plain):.0f} MiB, and memtune.fit {peak_of(lean):.0f} MiB.")
    print(f"Their weights differ by at most {difference:.1e}.")

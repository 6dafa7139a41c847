"""How long `max_batch_size` takes on a U-Net for 64 x 64 images, by each method.

The progress lines show that most of the time goes into the steps, which slow down with the batch.

Usage: python benchmarks/batch_size.py [BUDGET_MIB]
"""

import time

import harness
import keras
from keras import layers

import memtune


def block(x, filters):
    for _ in range(2):
        x = layers.Conv2D(filters, 3, padding="same", activation="relu")(x)
    return x


def build():
    x = images = keras.Input((64, 64, 3))
    skips = []
    for filters in (32, 64, 128):
        skips.append(block(x, filters))
        x = layers.MaxPool2D()(skips[-1])
    x = block(x, 256)
    for skip in reversed(skips):
        x = layers.Conv2DTranspose(skip.shape[-1], 2, strides=2)(x)
        x = block(layers.Concatenate()([x, skip]), skip.shape[-1])
    model = keras.Model(images, layers.Conv2D(1, 1, activation="sigmoid")(x))
    model.compile("adam", "binary_crossentropy")
    return model


def compare(budget_mib=2048):
    memtune.run_isolated(int)  # This starts the fork server, so that neither method has to.
    for method in ("estimate", "run"):
        began = time.perf_counter()
        rows = memtune.max_batch_size(build, max_ram_mb=budget_mib, method=method)
        print(f'method="{method}": a batch of {rows}, in {time.perf_counter() - began:.0f} s')


if __name__ == "__main__":
    harness.main(compare, None)

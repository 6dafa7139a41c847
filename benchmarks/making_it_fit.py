"""The peak and the time of `memtune.fit`, beside `Model.fit` and Keras's own two options.

Each run is a fresh process under `run_isolated`, and trains five steps of SGD on one batch. Its
peak includes that batch, and its time is the median of the last three steps. Its error is the
largest difference of any weight from that of the plain run, beside the largest change of any
weight. No model has dropout, so the runs can be compared.
Keras's options are `gradient_accumulation_steps=8` for a model that can be split, and `RematScope`
for one with batch statistics. With --reversed, a plain run on the rows in reverse order shows how
closely two orders of summation agree.

It needs keras-hub, which `make build/hub/installed` puts in build/hub.

Usage: PYTHONPATH=build/hub python benchmarks/making_it_fit.py [--shares 0.25,0.5]
       [--without-options] [--reversed] [--rows N] [--steps N] [MODEL]...
"""

import argparse
import contextlib
import statistics
import tempfile
import time

import harness
import keras
import keras_hub
import numpy as np
from keras import layers

import memtune

STEPS, PARTS = 5, 8
LABELS = {"options": "Keras's option", "reversed": "plain, with the rows reversed"}


def application(kind):
    return lambda: kind(weights=None, input_shape=(128, 128, 3), classes=10)


def efficient_net():
    model = application(keras.applications.EfficientNetB0)()
    for layer in model.layers:
        if isinstance(layer, layers.Dropout):
            layer.rate = 0.0
    return model


def unet():
    def convolutions(x, filters):
        for _ in range(2):
            x = layers.Conv2D(filters, 3, padding="same", activation="relu")(x)
        return x

    x = inputs = keras.Input((128, 128, 3))
    skips = []
    for filters in (16, 32, 64):
        skips.append(x := convolutions(x, filters))
        x = layers.MaxPooling2D()(x)
    x = convolutions(x, 128)
    for skip in reversed(skips):
        x = layers.Conv2DTranspose(skip.shape[-1], 2, 2)(x)
        x = convolutions(layers.Concatenate()([x, skip]), skip.shape[-1])
    return keras.Model(inputs, layers.Conv2D(1, 1, activation="sigmoid")(x))


def transformer():
    inputs = keras.Input((256,), dtype="int32")
    x = keras_hub.layers.TokenAndPositionEmbedding(1000, 256, 128)(inputs)
    for _ in range(4):
        x = keras_hub.layers.TransformerEncoder(256, 4)(x)
    return keras.Model(inputs, layers.Dense(10, "softmax")(layers.GlobalAveragePooling1D()(x)))


def stacked_lstm():
    stack = [layers.LSTM(128, return_sequences=number < 2) for number in range(3)]
    return keras.Sequential([keras.Input((32, 32)), *stack, layers.Dense(10, "softmax")])


# The model, whether it has batch statistics, and its batch size on each backend. Those sizes
# give a plain peak of 1.5 to 4 GiB.
MODELS = {
    "ResNet50": (application(keras.applications.ResNet50), True, {"tensorflow": 88, "torch": 48}),
    "EfficientNetB0": (efficient_net, True, {"tensorflow": 88, "torch": 48}),
    "U-Net": (unet, False, {"tensorflow": 128, "torch": 112, "jax": 96}),
    "transformer": (transformer, False, {"tensorflow": 160, "torch": 320, "jax": 128}),
    "LSTM": (stacked_lstm, False, {"tensorflow": 4096, "torch": 3072, "jax": 3072}),
}


class Clock(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.times = [time.perf_counter()]

    def on_epoch_end(self, epoch, logs=None):
        self.times.append(time.perf_counter())


def one_batch(model, rows):
    random, shape = np.random.default_rng(0), (rows, *model.input_shape[1:])
    is_text = model.inputs[0].dtype == "int32"
    x = random.integers(0, 1000, shape, "int32") if is_text else random.random(shape, "float32")
    return x, random.integers(0, 2, (rows, *model.output_shape[1:-1]), "int32")


def train(name, way, rows, steps):
    """Returns the seconds of each step, and how the weights have changed. `way` may be a budget."""
    build, has_statistics, _ = MODELS[name]
    keras.utils.set_random_seed(0)
    uses_remat = way == "options" and has_statistics
    parts = PARTS if way == "options" and not has_statistics else 1
    with keras.RematScope("full") if uses_remat else contextlib.nullcontext():
        model = build()
    accumulation = parts if parts > 1 else None
    optimizer = keras.optimizers.SGD(0.01, gradient_accumulation_steps=accumulation)
    kind = "binary" if model.output_shape[-1] == 1 else "sparse_categorical"
    model.compile(optimizer, f"{kind}_crossentropy")
    clock, data = Clock(), one_batch(model, rows)
    if way == "reversed":
        data = [one[::-1].copy() for one in data]
    arguments = {"batch_size": rows // parts, "epochs": steps, "shuffle": False, "verbose": 0}
    model.save_weights("before.weights.h5")
    if isinstance(way, str):
        model.fit(*data, callbacks=[clock], **arguments)
    else:
        memtune.fit(model, *data, callbacks=[clock], max_ram_mb=way, **arguments)
    model.save_weights(f"{way}.weights.h5")
    return np.diff(clock.times)


def largest_difference(first, second):
    import h5py

    differences = []

    def compare(path, array):
        if isinstance(array, h5py.Dataset) and not path.startswith("optimizer"):
            differences.append(np.abs(array[()] - other[path][()]).max())

    with h5py.File(f"{first}.weights.h5") as one, h5py.File(f"{second}.weights.h5") as other:
        one.visititems(compare)
    return max(differences)


def compare(name, shares, others, rows, steps):
    rows = rows or MODELS[name][2][keras.config.backend()]
    plain = memtune.run_isolated(train, name, "plain", rows, steps)
    step = statistics.median(plain.value[-3:])
    moved = largest_difference("plain", "before")
    print(f"{name}: plain {plain.peak_ram_mb:.0f} MiB, {step:.2f} s a step, moved {moved:.1e}")
    shares = shares or ([0.4, 0.5] if MODELS[name][1] else [0.25])
    for way in [*(int(share * plain.peak_ram_mb) for share in shares), *others]:
        label = LABELS.get(way) or f"{way / plain.peak_ram_mb:.2f} ({way} MiB)"
        try:
            run = memtune.run_isolated(train, name, way, rows, steps)
        except Exception as error:
            print(f"  {label}: {type(error).__name__}: {' '.join(str(error).split())[:400]}")
            continue
        seconds = statistics.median(run.value[-3:])
        more = run.value[0] - seconds - (plain.value[0] - step)
        print(
            f"  {label}: peak {run.peak_ram_mb / plain.peak_ram_mb:.2f}, "
            f"time {seconds / step:.2f}, "
            f"error {largest_difference('plain', way):.1e}, {more:.0f} s more to start",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    offered = [name for name, (*_, sizes) in MODELS.items() if keras.config.backend() in sizes]
    parser.add_argument("models", nargs="*", default=offered)
    parser.add_argument("--shares", type=lambda text: list(map(float, text.split(","))))
    parser.add_argument("--without-options", action="store_true")
    parser.add_argument("--reversed", action="store_true")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--steps", type=int, default=STEPS)
    given = parser.parse_args()
    controls = ["options"] * (not given.without_options) + ["reversed"] * given.reversed
    harness.describe_machine()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for one in given.models:
            compare(one, given.shares, controls, given.rows, given.steps)

"""Random Keras models of every family that the estimator claims to cover.

`draw(seed)` gives one `Case`. The seed's remainder chooses the family, so two ranges of seeds give
two independent sets with the same mix of families. Importing this builds no model.
"""

import contextlib
import random
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

import keras
import numpy as np
from keras import layers

import memtune

STEPS = 4
CLASSES = 10
OPTIMIZERS = ("sgd", "momentum", "adam", "adamw", "rmsprop", "adagrad", "nadam", "lion", "adadelta")


@dataclass(frozen=True)
class Case:
    """A model and its data. Each of `inputs` and `targets` is a shape and a bound for integers."""

    name: str
    network: Callable[[], keras.Model]
    inputs: list
    batch_size: int
    targets: list = (((), CLASSES),)
    optimizer: str = "adam"
    policy: str = "float32"

    def build(self, xla=False):
        jit_compile = xla if keras.config.backend() == "tensorflow" else "auto"
        keras.config.set_dtype_policy(self.policy)
        model = self.network()
        losses = [
            "mse" if bound is None else keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            for _, bound in self.targets
        ]
        is_momentum = self.optimizer == "momentum"
        optimizer = keras.optimizers.SGD(momentum=0.9) if is_momentum else self.optimizer
        model.compile(optimizer, losses if len(losses) > 1 else losses[0], jit_compile=jit_compile)
        return model

    def data(self, batches=STEPS):
        generator = np.random.default_rng(0)

        def make(shape, bound):
            shape = (batches * self.batch_size, *shape)
            if bound is None:
                return generator.random(shape, np.float32)
            return generator.integers(0, bound, shape, np.int32)

        x, y = ([make(*one) for one in side] for side in (self.inputs, self.targets))
        return (x if len(x) > 1 else x[0]), (y if len(y) > 1 else y[0])


def dense(pick):
    width, batch_size = pick((256, 16384), (512, 4096), (1024, 1024), (2048, 256), (3072, 64))
    depth, features = pick(2, 3, 4, 6), pick(100, 400, 784)
    activation, extra = (
        pick("relu", "gelu", "tanh", "silu"),
        pick(None, "dropout", "batch", "layer"),
    )

    def network():
        stack = [keras.Input((features,))]
        for _ in range(depth):
            stack += [layers.Dense(width, activation), *_extra(extra)]
        return keras.Sequential([*stack, layers.Dense(CLASSES)])

    return network, [((features,), None)], batch_size


def _extra(kind):
    kinds = {
        "dropout": lambda: layers.Dropout(0.2),
        "batch": layers.BatchNormalization,
        "layer": layers.LayerNormalization,
    }
    return [kinds[kind]()] if kind else []


def _convolutions(pick):
    filters, stages, repeats, kernel = pick(16, 24, 32), pick(2, 3, 4), pick(1, 2), pick(3, 3, 3, 5)
    extra, pool = pick(None, "batch", "dropout"), pick(layers.MaxPool2D, layers.AveragePooling2D)
    kind = pick(layers.Conv2D, layers.Conv2D, layers.SeparableConv2D)

    def stack():
        for stage in range(stages):
            for _ in range(repeats):
                yield kind(filters * 2**stage, kernel, padding="same", activation="relu")
                yield from _extra(extra)
            yield pool(2)

    return stack


def convolutional(pick):
    side, stack = pick(64, 96, 128), _convolutions(pick)
    head = pick(layers.Flatten, layers.GlobalAveragePooling2D)

    def network():
        top = [head(), layers.Dense(128, "relu"), layers.Dense(CLASSES)]
        return keras.Sequential([keras.Input((side, side, 3)), *stack(), *top])

    return network, [((side, side, 3), None)], pick(32, 48, 64, 96)


def without_input(pick):
    side, stack = pick(64, 96, 112), _convolutions(pick)

    def network():
        return keras.Sequential([*stack(), layers.Flatten(), layers.Dense(CLASSES)])

    return network, [((side, side, 3), None)], pick(32, 64, 96)


def unet(pick):
    side, filters, levels = pick(96, 128, 160), pick(8, 16, 24), pick(2, 3, 4)
    transposed, extra = pick(True, False), pick(None, "batch")

    def block(x, width):
        for _ in range(2):
            for layer in (layers.Conv2D(width, 3, padding="same"), *_extra(extra), layers.ReLU()):
                x = layer(x)
        return x

    def network():
        x = images = keras.Input((side, side, 3))
        skips = []
        for level in range(levels):
            skips.append(block(x, filters * 2**level))
            x = layers.MaxPool2D()(skips[-1])
        x = block(x, filters * 2**levels)
        for skip in reversed(skips):
            width = skip.shape[-1]
            up = layers.Conv2DTranspose(width, 2, 2) if transposed else layers.UpSampling2D()
            x = block(layers.Concatenate()([up(x), skip]), width)
        return keras.Model(images, layers.Conv2D(3, 1)(x))

    return network, [((side, side, 3), None)], pick(8, 16, 24), [((side, side), 3)]


def residual(pick):
    side, filters, stages, blocks = pick(48, 64, 80), pick(16, 32), pick(2, 3), pick(1, 2)
    activation = pick("relu", "relu", "swish")

    def normalized(x, width, stride):
        return layers.BatchNormalization()(layers.Conv2D(width, 3, stride, "same")(x))

    def network():
        images = keras.Input((side, side, 3))
        x = layers.Conv2D(filters, 3, padding="same")(images)
        for stage in range(stages):
            for block in range(blocks):
                width, stride = filters * 2**stage, 2 if stage and not block else 1
                y = normalized(
                    layers.Activation(activation)(normalized(x, width, stride)), width, 1
                )
                x = layers.Conv2D(width, 1, stride)(x) if stride == 2 else x
                x = layers.Activation(activation)(x + y)
        return keras.Model(images, layers.Dense(CLASSES)(layers.GlobalAveragePooling2D()(x)))

    return network, [((side, side, 3), None)], pick(32, 48, 64)


def recurrent(pick):
    kind, units = pick(layers.LSTM, layers.LSTM, layers.GRU, layers.SimpleRNN), pick(128, 256, 384)
    length, depth, both_ways = pick(100, 200, 300), pick(1, 2), pick(False, False, True)

    def network():
        stack = [kind(units, return_sequences=level < depth - 1) for level in range(depth)]
        stack = map(layers.Bidirectional, stack) if both_ways else stack
        ends = keras.Input((length,), dtype="int32"), layers.Embedding(5000, 64)
        return keras.Sequential([*ends, *stack, layers.Dense(CLASSES)])

    return network, [((length,), 5000)], pick(64, 128, 256)


def attention(pick):
    length, width, heads, depth = (
        pick(128, 256, 384),
        pick(64, 128, 256),
        pick(2, 4, 8),
        pick(1, 2, 3),
    )
    rate, activation, causal = pick(0.0, 0.1), pick("relu", "gelu"), pick(False, True)

    def network():
        tokens = keras.Input((length,), dtype="int32")
        x = layers.Embedding(8000, width)(tokens)
        for _ in range(depth):
            attend = layers.MultiHeadAttention(heads, width // heads, dropout=rate)
            x = layers.LayerNormalization()(x + attend(x, x, use_causal_mask=causal))
            y = layers.Dense(width)(layers.Dense(4 * width, activation)(x))
            x = layers.LayerNormalization()(x + layers.Dropout(rate)(y))
        return keras.Model(tokens, layers.Dense(CLASSES)(layers.GlobalAveragePooling1D()(x)))

    return network, [((length,), 8000)], pick(16, 24, 32)


def embedding(pick):
    rows, width, length = pick(50_000, 150_000, 300_000), pick(64, 128, 200), pick(20, 100, 300)
    head = pick(layers.GlobalAveragePooling1D, layers.GlobalMaxPooling1D, layers.Flatten)

    def network():
        lookup = keras.Input((length,), dtype="int32"), layers.Embedding(rows, width)
        return keras.Sequential([*lookup, head(), layers.Dense(64, "relu"), layers.Dense(CLASSES)])

    return network, [((length,), rows)], pick(128, 512, 1024)


def application(pick, frozen=False):
    name = pick("MobileNet", "MobileNetV2", "ResNet50", "VGG16", "Xception", "EfficientNetB0")
    side = pick(96, 128) if frozen else pick(72, 96)

    def network():
        make = getattr(keras.applications, name)
        base = make(include_top=False, weights=None, input_shape=(side, side, 3), pooling="avg")
        for layer in base.layers[: len(base.layers) * 4 // 5 * frozen]:
            layer.trainable = False
        return keras.Sequential([keras.Input((side, side, 3)), base, layers.Dense(CLASSES)])

    return network, [((side, side, 3), None)], pick(32, 48) if frozen else pick(8, 16)


def frozen(pick):
    return application(pick, frozen=True)


def subclassed(pick):
    length, width, depth = pick(256, 512, 1024), pick(64, 128), pick(2, 3, 4)

    class Gated(keras.Model):
        def __init__(self):
            super().__init__()
            self.entry, self.exit = layers.Dense(width), layers.Dense(CLASSES)
            self.mixers = [
                layers.Conv1D(2 * width, 3, padding="causal", dilation_rate=2**level)
                for level in range(depth)
            ]

        def call(self, x):
            x = self.entry(x)
            for mix in self.mixers:
                signal, gate = keras.ops.split(mix(x), 2, axis=-1)
                x = x + keras.ops.tanh(signal) * keras.ops.sigmoid(gate)
            return self.exit(keras.ops.mean(x, axis=1))

    return Gated, [((length, 16), None)], pick(32, 64, 96)


def several_ends(pick):
    side, stack, length, width = pick(48, 64), _convolutions(pick), pick(100, 400), pick(256, 1024)

    def network():
        x = images = keras.Input((side, side, 3))
        tokens = keras.Input((length,), dtype="int32")
        for layer in stack():
            x = layer(x)
        text = layers.Conv1D(128, 5, activation="relu")(layers.Embedding(30_000, 128)(tokens))
        both = layers.Concatenate()([layers.Flatten()(x), layers.GlobalMaxPooling1D()(text)])
        both = layers.Dense(width, "relu")(both)
        return keras.Model([images, tokens], [layers.Dense(CLASSES)(both), layers.Dense(4)(both)])

    inputs = [((side, side, 3), None), ((length,), 30_000)]
    return network, inputs, pick(64, 128, 192), [((), CLASSES), ((4,), None)]


def mixed_precision(pick):
    return pick(dense, convolutional, attention)(pick)


FAMILIES = (
    *(dense, convolutional, unet, residual, recurrent, attention, embedding, application),
    *(subclassed, without_input, several_ends, frozen, mixed_precision),
)


def draw(seed):
    """Returns the case for a seed."""
    generator = random.Random(seed)
    family = FAMILIES[seed % len(FAMILIES)]

    def pick(*choices):
        return generator.choice(choices)

    parts = family(pick)
    policy = "mixed_bfloat16" if family is mixed_precision else "float32"
    return Case(f"{family.__name__}-{seed}", *parts, optimizer=pick(*OPTIMIZERS), policy=policy)


def run_trial(case, xla=False, **options):
    """Trains a case for one short epoch, as a search would, and returns memtune's record of it."""
    with tempfile.TemporaryDirectory() as folder:
        tuner = memtune.Tuner(
            lambda hp: case.build(xla), "val_loss", 1, directory=folder, **options
        )
        with contextlib.suppress(memtune.BudgetError):
            tuner.search(
                *case.data(), batch_size=case.batch_size, validation_split=1 / STEPS, verbose=0
            )
        [record] = tuner.oracle.memory_records.values()
    return record


def estimate(case, xla=False, data=None):
    """Returns `memtune.estimate`'s answer for that trial."""
    x, y = data or case.data()
    return memtune.estimate(lambda: case.build(xla), batch_size=case.batch_size, x=x, y=y)

"""Whole architectures on which no overhead of the estimator is fitted.

The estimator's formula for `Conv3D` is based on `volumes`, so that architecture does not show how
well an unseen model is estimated.
"""

import random

import keras
from architectures import OPTIMIZERS, Case
from keras import layers
from layer_families import applying, chain, new


def vision_transformer(pick):
    width = pick(64, 96)

    def make(x):
        x = layers.Reshape((144, width))(layers.Conv2D(width, 4, 4)(x))
        for _ in range(3):
            y = layers.LayerNormalization()(x)
            x = x + layers.MultiHeadAttention(4, width // 4)(y, y)
            mix = new("LayerNormalization"), new("Dense", 2 * width, "gelu"), new("Dense", width)
            x = x + applying(*mix)(x)
        return x

    return chain((48, 48, 3), pick(1, 1.25), make)


def convnext(pick):
    width = pick(32, 48)
    block = new("DepthwiseConv2D", 7, padding="same"), new("LayerNormalization")
    block += new("Dense", 4 * width, "gelu"), new("Dense", width)

    def make(x):
        x = layers.Conv2D(width, 2, 2)(x)
        for _ in range(3):
            x = x + applying(*block)(x)
        return x

    return chain((64, 64, 3), pick(1.25, 1.5), make)


def denoiser(pick):
    def block(x, width):
        stack = new("Conv2D", width, 3, padding="same"), new("GroupNormalization", 8)
        return applying(*stack, new("Activation", "swish"))(x)

    def make(x):
        top = block(x, 32)
        middle = block(block(layers.AveragePooling2D(2)(top), 64), 64)
        up = layers.UpSampling2D(interpolation="bilinear")(middle)
        return block(layers.Concatenate()([up, top]), 32)

    return chain((48, 48, 3), pick(1, 1.5), make)


def video(pick):
    def frames():
        return layers.TimeDistributed(layers.Conv2D(16, 3, 2, "same", activation="relu"))

    memory = new("ConvLSTM2D", pick(16, 24), 3, padding="same", return_sequences=True)
    return chain((8, 48, 48, 1), 2, applying(frames, memory, new("BatchNormalization"), memory))


def volumes(pick):
    def stage(width):
        convolve = new("Conv3D", width, 3, padding="same", activation="relu")
        return convolve, new("MaxPooling3D"), new("BatchNormalization")

    return chain((32, 32, 32, 1), pick(1, 1.5), applying(*stage(16), *stage(32), *stage(32)))


def recommender(pick):
    rows = pick(150_000, 200_000)

    def make(x):
        user = layers.Embedding(rows, 64)(x[:, 0])
        seen = layers.GlobalAveragePooling1D()(layers.Embedding(rows, 64)(x[:, 1:]))
        return layers.Dense(256, "relu")(layers.Concatenate()([user, seen, user * seen]))

    return chain((51,), 0.1, make, rows)


def handwriting(pick):
    def both_ways():
        return layers.Bidirectional(layers.LSTM(64, return_sequences=True, dropout=0.2))

    stage = new("Conv2D", 32, 3, padding="same", activation="relu"), new("MaxPooling2D")
    stack = *stage * 2, new("Reshape", (50, 256)), new("Dense", 64, "relu"), both_ways
    return chain((200, 32, 1), pick(2, 3), applying(*stack))


def language_model(pick):
    words, length = pick(6000, 8000), 40

    def network():
        stack = layers.Embedding(words, 96, mask_zero=True), layers.GRU(192, return_sequences=True)
        return keras.Sequential(
            [keras.Input((length,), dtype="int32"), *stack, layers.Dense(words)]
        )

    return network, [((length,), words)], pick(48, 64), [((length,), words)]


def autoencoder(pick):
    def network():
        down = [layers.Conv2D(width, 3, 2, "same", activation="relu") for width in (32, 64)]
        code = layers.Flatten(), layers.Dense(128), layers.Dense(16 * 16 * 64, "relu")
        up = [layers.Conv2DTranspose(width, 3, 2, "same", activation="relu") for width in (64, 32)]
        stack = *down, *code, layers.Reshape((16, 16, 64)), *up, layers.Conv2D(1, 3, 1, "same")
        return keras.Sequential([keras.Input((64, 64, 1)), *stack])

    return network, [((64, 64, 1), None)], pick(64, 96), [((64, 64, 1), None)]


def squeeze_and_excite(pick):
    def make(x):
        x = layers.Conv1D(64, 7, padding="same")(x)
        for _ in range(3):
            stack = (
                new("Conv1D", 64, 3, padding="same"),
                new("BatchNormalization"),
                new("LeakyReLU"),
            )
            y = applying(*stack)(x)
            pool = new("GlobalAveragePooling1D", keepdims=True)
            gate = applying(pool, new("Dense", 8, "relu"), new("Dense", 64, "sigmoid"))(y)
            x = layers.Add()([x, layers.Multiply()([y, gate])])
        return x

    return chain((1000, 12), pick(2, 3), make)


FAMILIES = (
    *(vision_transformer, convnext, denoiser, video, volumes, recommender, handwriting),
    *(language_model, autoencoder, squeeze_and_excite),
)


def draw(seed):
    """Returns the case for a seed."""
    generator = random.Random(seed)
    chosen = FAMILIES[seed % len(FAMILIES)]

    def pick(*choices):
        return generator.choice(choices)

    return Case(f"{chosen.__name__}-{seed}", *chosen(pick), optimizer=pick(*OPTIMIZERS))

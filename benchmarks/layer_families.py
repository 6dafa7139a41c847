"""Random Keras models in which one family of layers takes most of the memory.

`architectures.py` draws the models that people usually build. This covers the rest of
`keras.layers`. `draw(seed)` gives one `Case`, and the seed's remainder chooses the family.
"""

import functools
import math
import random

import keras
from architectures import CLASSES, OPTIMIZERS, Case
from keras import layers

FAMILIES = []


def family(function):
    FAMILIES.append(function)
    return function


def chain(shape, mib, make, bound=None):
    """Returns a model of `make(x)` under a small head, with a batch of about `mib` as floats."""

    def network():
        entry = keras.Input(shape, dtype="float32" if bound is None else "int32")
        x = make(entry)
        if len(x.shape) > 2:
            x = getattr(layers, f"GlobalAveragePooling{min(3, len(x.shape) - 2)}D")()(x)
        return keras.Model(entry, layers.Dense(CLASSES)(x))

    return network, [(shape, bound)], max(2, round(mib * 2**18 / math.prod(shape)))


def applying(*makers):
    """Returns a function that passes a tensor through new layers."""
    return lambda x: functools.reduce(lambda y, make: make()(y), makers, x)


def new(name, *args, **kwargs):
    return lambda: getattr(layers, name)(*args, **kwargs)


def grid(pick, rank, channels):
    sides = {1: (512, 1024, 2048), 2: (32, 48, 64), 3: (12, 16, 20)}
    return (*[pick(*sides[rank])] * rank, channels)


def around(pick, rank, *makers, mib=16):
    """Repeats some layers between convolutions, whose outputs take about `mib` each."""
    width = pick(16, 32, 64)
    block = (new(f"Conv{rank}D", width, pick(1, 3), padding="same"), *makers)
    size = mib * pick(0.75, 1, 1.25) * 4 / width
    return chain(grid(pick, rank, 4), size, applying(*block * pick(2, 3)))


@family
def convolution_1d(pick):
    dilated = new("Conv1D", pick(32, 64), pick(3, 5), padding="causal", dilation_rate=pick(1, 2, 4))
    return around(pick, 1, dilated, new("ReLU"), mib=20)


@family
def convolution_3d(pick):
    return around(pick, 3, new("Activation", pick("relu", "elu")), mib=28)


@family
def dilated_or_grouped(pick):
    options = pick({"dilation_rate": 2}, {"dilation_rate": 3}, {"groups": 4})
    return around(pick, 2, new("Conv2D", 32, 3, padding="same", activation="relu", **options))


@family
def transposed(pick):
    rank = pick(1, 2, 3)
    up = new(f"Conv{rank}DTranspose", pick(16, 32), pick(2, 3), 2, "same", activation="relu")
    return chain(grid(pick, rank, 8), 24 / 4**rank, applying(up, up))


@family
def depthwise(pick):
    rank = pick(1, 2)
    layer = new(f"DepthwiseConv{rank}D", pick(3, 5), padding="same", depth_multiplier=pick(1, 2))
    return around(pick, rank, layer, new("ReLU", 6.0))


@family
def separable(pick):
    rank = pick(1, 2)
    return around(pick, rank, new(f"SeparableConv{rank}D", 48, 3, activation="relu"))


@family
def pooling(pick):
    rank = pick(1, 2, 3)
    pool = new(f"{pick('Max', 'Average')}Pooling{rank}D", pick(2, 3), pick(1, 2), "same")
    return around(pick, rank, new("ReLU"), pool, mib=32)


@family
def upsampling(pick):
    rank = pick(1, 2, 2, 3)
    options = {"interpolation": pick("nearest", "bilinear")} if rank == 2 else {}
    block = new(f"Conv{rank}D", 16, 1, activation="relu"), new(f"UpSampling{rank}D", **options)
    return chain(grid(pick, rank, 4), 16 / 4**rank, applying(*block * 2))


@family
def reshaping(pick):
    moves = new("ZeroPadding2D", 2), new("Permute", (2, 1, 3)), new("Cropping2D", pick(1, 2))
    return around(pick, 2, new("ReLU"), *moves, mib=28)


@family
def batch_normalization(pick):
    return around(pick, pick(1, 2, 3), new("BatchNormalization"), new("ReLU"))


@family
def layer_normalization(pick):
    return around(pick, pick(1, 2), new("LayerNormalization"), new("Activation", "gelu"), mib=10)


@family
def group_normalization(pick):
    layer = new("GroupNormalization", pick(4, 8, -1))
    return around(pick, pick(1, 2, 2), layer, new("Activation", pick("relu", "silu")))


@family
def other_normalization(pick):
    return around(pick, pick(1, 2), new(pick("RMSNormalization", "UnitNormalization")), mib=20)


@family
def spectral_normalization(pick):
    width = pick(1536, 2048)

    def wrapped():
        return layers.SpectralNormalization(layers.Dense(width, "relu"))

    return chain((512,), 1, applying(*[wrapped] * pick(3, 4)))


@family
def activations(pick):
    kinds = [new("PReLU", shared_axes=[1, 2]), new("LeakyReLU"), new("ELU"), new("Softmax")]
    kinds += [new("Activation", name) for name in ("mish", "hard_silu", "selu", "softplus")]
    return around(pick, 2, pick(*kinds), pick(*kinds))


@family
def noise(pick):
    kinds = ("GaussianNoise", "GaussianDropout", "AlphaDropout", "SpatialDropout2D", "Dropout")
    return around(pick, 2, new(pick(*kinds), 0.2), new("ActivityRegularization", l2=1e-6), mib=20)


@family
def merging(pick):
    kinds = ("Add", "Average", "Maximum", "Minimum", "Multiply", "Subtract", "Concatenate")
    chosen, width = [pick(*kinds) for _ in range(3)], pick(64, 128)

    def make(x):
        for kind in chosen:
            x = getattr(layers, kind)()([layers.Dense(width, "tanh")(x) for _ in range(2)])
        return x

    return chain((256, 8), 20 * 8 / width, make)


@family
def einsum_and_dot(pick):
    length, width = pick(128, 256), pick(64, 128)

    def make(x):
        for _ in range(2):
            y = layers.EinsumDense("abc,cd->abd", (length, width), "relu", "d")(x)
            x = layers.Dot((2, 1))([layers.Dot(2, normalize=True)([y, y]), y])
        return x

    return chain((length, 16), 16 * 16 / width, make)


def recurrent_family(kind):
    def draw_one(pick):
        units, options = pick(64, 128, 192), pick({}, {}, {"dropout": 0.1}, {"go_backwards": True})
        stack = [new(kind, units, return_sequences=True, **options)] * pick(1, 2)
        mib = {"SimpleRNN": 30, "GRU": 14, "LSTM": 12}[kind]
        return chain((pick(40, 80, 120), 16), mib * 16 / units, applying(*stack))

    draw_one.__name__ = kind.lower()
    return family(draw_one)


for _kind in ("SimpleRNN", "GRU", "LSTM"):
    recurrent_family(_kind)


@family
def recurrent_wrappers(pick):
    units, cell = pick(64, 128), pick("LSTMCell", "GRUCell")

    def stacked():
        return layers.RNN([new(cell, units)() for _ in range(2)])

    def both_ways():
        return layers.Bidirectional(layers.GRU(units, recurrent_dropout=0.1))

    return chain(
        (pick(50, 100), 16), 160 / units, applying(new("Masking"), pick(stacked, both_ways))
    )


@family
def encoder_decoder(pick):
    units, length = pick(96, 128), pick(30, 60)
    decode = new("RepeatVector", length), new("LSTM", units, return_sequences=True)

    def each_step():
        return layers.TimeDistributed(layers.Dense(256, "relu"))

    return chain((length, 16), 160 / units, applying(new("GRU", units), *decode, each_step))


def convolutional_recurrent_family(rank):
    def draw_one(pick):
        filters, side = pick(8, 16, 24), {1: pick(128, 256), 2: pick(16, 24, 32), 3: 8}[rank]
        layer = functools.partial(new, f"ConvLSTM{rank}D", filters, 3, padding="same")
        stack = [layer(return_sequences=True)] * pick(0, 1) + [layer()]
        return chain((pick(6, 10, 16), *[side] * rank, 2), 20 / filters, applying(*stack))

    draw_one.__name__ = f"conv_lstm_{rank}d"
    return family(draw_one)


for _rank in (1, 2, 3):
    convolutional_recurrent_family(_rank)


@family
def time_distributed(pick):
    filters = pick(16, 32)

    def each_frame():
        return layers.TimeDistributed(layers.Conv2D(filters, 3, activation="relu"))

    return chain((pick(6, 12), 32, 32, 3), 120 / filters, applying(each_frame, each_frame))


@family
def simple_attention(pick):
    kind, length = pick(("Attention", 384), ("AdditiveAttention", 64))

    def make(x):
        x = layers.Dense(32)(x)
        return getattr(layers, kind)()([x, x])

    return chain((length, 8), pick(0.8, 1.2) * (1 if kind == "Attention" else 0.25), make)


@family
def several_heads(pick):
    heads, length, rate = pick(4, 8), pick(128, 192, 256), pick(0.0, 0.1)
    grouped = new("GroupQueryAttention", 16, heads, 2, dropout=rate)
    attend = pick(grouped, new("MultiHeadAttention", heads, 16, dropout=rate))

    def make(x):
        for _ in range(2):
            x = x + attend()(x, x)
        return x

    return chain((length, 32), 28 * 32 / heads / length, make)


@family
def large_embedding(pick):
    rows, width = pick((100_000, 128), (400_000, 32), (250_000, 64), (60_000, 300))
    return chain((pick(10, 50),), 0.02, applying(new("Embedding", rows, width)), rows)


@family
def several_embeddings(pick):
    rows, width, count = pick(50_000, 100_000), pick(32, 64), pick(3, 5)

    def make(x):
        tables = [layers.Embedding(rows, width)(x[:, index]) for index in range(count)]
        return layers.Dense(128, "relu")(layers.Concatenate()(tables))

    return chain((count,), 0.01, make, rows)


@family
def categories(pick):
    bins, mode = pick(8192, 16384), pick("multi_hot", "count")
    encode = new("Hashing", bins), new("CategoryEncoding", bins, mode), new("Dense", 64, "relu")
    return chain((4,), 200 / bins, applying(*encode), 10**6)


@family
def image_preprocessing(pick):
    resize = new("Resizing", 128, 128), new("Rescaling", 0.5), new("CenterCrop", 112, 112)
    stack = *resize, new("Normalization", mean=0.5, variance=2.0), new("Conv2D", 8, 3, 2)
    return chain((pick(64, 96), 96, 3), pick(16, 24), applying(*stack))


@family
def augmentation(pick):
    moves = [new(f"Random{name}", 0.1) for name in ("Rotation", "Zoom", "Contrast", "Brightness")]
    moves += [new("RandomFlip"), new("RandomTranslation", 0.1, 0.1), new("RandomCrop", 56, 56)]
    stack = pick(*moves), pick(*moves), pick(*moves), new("Conv2D", 8, 3, 2, activation="relu")
    return chain((64, 64, 3), pick(12, 20), applying(*stack))


@family
def audio(pick):
    shape, spectrum = pick(
        ((8192,), new("MelSpectrogram", 512, 128, num_mel_bins=64)),
        ((8192, 1), new("STFTSpectrogram", "log", 256, 64)),
    )
    return chain(shape, pick(8, 12), applying(spectrum, new("Conv1D", 32, 3, activation="relu")))


@family
def frozen_base(pick):
    name, side = pick("MobileNet", "MobileNetV2", "MobileNetV3Small", "VGG16"), pick(96, 128, 160)

    def base():
        make = getattr(keras.applications, name)
        model = make(include_top=False, weights=None, input_shape=(side, side, 3))
        model.trainable = False
        return model

    return chain((side, side, 3), 3, applying(base))


def draw(seed):
    """Returns the case for a seed."""
    generator = random.Random(seed)
    chosen = FAMILIES[seed % len(FAMILIES)]

    def pick(*choices):
        return generator.choice(choices)

    return Case(f"{chosen.__name__}-{seed}", *chosen(pick), optimizer=pick(*OPTIMIZERS))

"""Shows why a U-Net with 7 MiB of weights needs gigabytes, without training or allocating it."""

import keras
from keras import layers

import memtune


def block(x, filters, name):
    for step in "ab":
        x = layers.Conv2D(filters, 3, padding="same", activation="relu", name=f"{name}_{step}")(x)
    return x


def build():
    x = images = keras.Input((512, 512, 3))
    skips = []
    for level, filters in enumerate([32, 64, 128]):
        skips.append(block(x, filters, f"down{level}"))
        x = layers.MaxPool2D()(skips[-1])
    x = block(x, 256, "bottom")
    for level, skip in reversed(list(enumerate(skips))):
        x = layers.Conv2DTranspose(skip.shape[-1], 2, strides=2, name=f"grow{level}")(x)
        x = block(layers.Concatenate(name=f"join{level}")([x, skip]), skip.shape[-1], f"up{level}")
    model = keras.Model(images, layers.Conv2D(1, 1, activation="sigmoid")(x))
    model.compile("adam", "binary_crossentropy")
    return model


print(memtune.estimate(build, batch_size=16))

print("\nThe layers at full resolution take the most memory, so the batch size matters most:")
for batch_size in (1, 4):
    print(f"{memtune.estimate(build, batch_size=batch_size).peak_mb:6.0f} MiB for {batch_size}")

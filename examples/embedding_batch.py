"""Tunes the batch size of a model whose embedding table is small but whose output is huge.

The batch that is too large is pruned before training, and the message names the largest tensor.
"""

import keras
import keras_tuner
import numpy as np

import memtune

WORDS, LENGTH = 1000, 512


class Classifier(keras_tuner.HyperModel):
    def build(self, hp):
        model = keras.Sequential(
            [
                keras.Input((LENGTH,), dtype="int32"),
                keras.layers.Embedding(WORDS, 256, name="words"),
                keras.layers.Flatten(),
                keras.layers.Dense(1, activation="sigmoid"),
            ]
        )
        model.compile("adam", "binary_crossentropy")
        return model

    def fit(self, hp, model, *args, **kwargs):
        return model.fit(*args, batch_size=hp.Choice("batch_size", [32, 8192]), **kwargs)


x = np.random.default_rng(0).integers(0, WORDS, (8192, LENGTH), np.int32)
y = (x == 7).any(axis=1).astype(np.float32)

tuner = memtune.GridSearch(
    Classifier(), "loss", max_gpu_mb="1GB", directory="searches", project_name="embedding"
)
tuner.search(x, y, steps_per_epoch=4, verbose=0)

tuner.memory_summary()
print(*tuner.memory_table().message.dropna())

"""Trains an LSTM text classifier with GPU memory growth, and prints how much memory it used.

The model learns to tell comments from code in Python's own library, so nothing is downloaded.
"""

import argparse
import inspect

import keras
import numpy as np

import memtune

memtune.configure(allocation="growth")  # This must come before the first tensor or model.

LENGTH = 32
lines = [line.strip() for line in inspect.getsource(argparse).splitlines() if len(line.split()) > 2]
y = np.array([line.startswith("#") for line in lines], np.float32)
letters = [list(line.lstrip("# ").encode()) for line in lines]
x = keras.utils.pad_sequences(letters, LENGTH, truncating="post")

model = keras.Sequential(
    [
        keras.Input((LENGTH,), dtype="int32"),
        keras.layers.Embedding(256, 32),
        keras.layers.LSTM(64),
        keras.layers.Dense(1, activation="sigmoid"),
    ]
)
model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=["accuracy"])

with memtune.track() as usage:
    history = model.fit(x, y, epochs=4, callbacks=[memtune.MemoryCallback()], verbose=2)

print(f"Accuracy {history.history['accuracy'][-1]:.0%} on its training lines, with {usage}")
del model, history
print(memtune.release())

"""An ordinary Keras script, for `share_a_gpu.py` to run. It takes the width of its layers."""

import sys

import keras
from sklearn.datasets import load_digits

units = int(sys.argv[1])
x, y = load_digits(return_X_y=True)
hidden = [keras.layers.Dense(units, activation="relu") for _ in range(2)]
model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
history = model.fit(x / 16, y, epochs=2, verbose=0)
print(f"{units} units: accuracy {history.history['accuracy'][-1]:.0%}")

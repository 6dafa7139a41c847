"""An ordinary keras-tuner script, with memtune.Tuner in place of keras_tuner.RandomSearch."""

import keras
from sklearn.datasets import load_digits

import memtune


def build_model(hp):
    units = hp.Choice("units", [32, 256, 8192])
    model = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(units, activation="relu"),
            keras.layers.Dense(units, activation="relu"),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


x, y = load_digits(return_X_y=True)

tuner = memtune.Tuner(
    build_model, objective="val_accuracy", max_trials=3, max_gpu_mb=256, directory="searches"
)
tuner.search(x / 16, y, epochs=3, validation_split=0.2)

tuner.memory_summary()
print("Best:", tuner.get_best_hyperparameters()[0].values)

"""A real search under a budget, on the handwritten digits that come with scikit-learn."""

import tempfile
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras
import keras_tuner
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from memtune.core.flags import in_flags
from memtune.tuning.oracles.base import describe
from memtune.tuning.tuner import Tuner

_TRIALS = 8


def build_model(hp: keras_tuner.HyperParameters) -> keras.Model:
    """Builds a classifier of between 5 thousand and 34 million weights."""
    units = hp.Choice("units", [64, 256, 512, 1024, 4096])
    hidden = [keras.layers.Dense(units, "relu") for _ in range(hp.Int("layers", 1, 3))]
    model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10, "softmax")])
    optimizer = keras.optimizers.Adam(hp.Choice("rate", [0.001, 0.003]))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


class _BriefTuner(Tuner):
    """Prints memtune's line for each trial, without the progress of keras-tuner and Keras."""

    def on_trial_end(self, trial: Any) -> None:
        super().on_trial_end(trial)
        line = describe(trial, self.oracle.memory_records[trial.trial_id])
        print(in_flags("demo", line), flush=True)


def run(
    max_gpu_mb: str, directory: str | None, starting: Callable[[], AbstractContextManager[None]]
) -> None:
    """Searches, then prints the memory table and the best model's accuracy on unseen digits.

    Args:
        starting: Returns a context manager, inside which the backend starts in this process.
    """
    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(images / 16, labels, test_size=0.2, random_state=0)
    keras.utils.set_random_seed(0)
    with tempfile.TemporaryDirectory(prefix="memtune-demo-") as scratch:
        tuner = _BriefTuner(
            build_model,
            objective="val_accuracy",
            max_trials=_TRIALS,
            seed=4,
            max_gpu_mb=max_gpu_mb,
            directory=directory or scratch,
            project_name="digits",
        )
        print(f"Training {_TRIALS} classifiers on {len(x)} handwritten digits.", flush=True)
        tuner.search(x, y, epochs=12, batch_size=64, validation_split=0.2, verbose=0)
        print()
        tuner.memory_summary()
        with starting():
            keras.ops.zeros(1)
        with warnings.catch_warnings():
            # keras-tuner loads the weights without the optimizer's state, and Keras says so.
            warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
            [best] = tuner.get_best_models()
        _, accuracy = best.evaluate(x_test, y_test, verbose=0)
    print(f"\nThe best model's accuracy on {len(x_test)} unseen digits: {accuracy:.1%}")

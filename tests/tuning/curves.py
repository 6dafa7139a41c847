"""Trials of real Keras models whose learning curves a test writes."""

import time
from pathlib import Path

import keras
import keras_tuner
import numpy as np

import memtune
from tests.support import Scripted, digits

QUALITY = keras_tuner.Objective("val_quality", "max")


def spend(minutes):
    """Moves `fast_clock` on. Returns the real seconds that this takes."""
    with Path("spent").open("a") as file:
        file.write("x" * minutes)
    return 0


def hang_if(condition):
    """Takes `fast_clock` past any limit, and waits to be killed."""
    if condition:
        spend(1000)
        time.sleep(600)
    return 0


class Marked(keras.Model):
    """Its bias tells at which epoch its weights were saved. Only `fit` builds it."""

    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1)

    def call(self, x):
        return self.dense(x)

    @property
    def mark(self):
        return float(keras.ops.convert_to_numpy(self.dense.bias)[0])


def rising(level, epoch):
    return level * (1 - 0.5 ** (epoch + 1))


class Scores(keras.callbacks.Callback):
    def __init__(self, hypermodel, level):
        super().__init__()
        self.hypermodel, self.level, self.done = hypermodel, level, 0

    def on_epoch_end(self, epoch, logs):
        time.sleep(self.hypermodel.seconds(self.level, self.done))
        if self.hypermodel.reports(logs):
            logs["val_quality"] = self.hypermodel.curve(self.level, self.done)
        self.done += 1
        if keras.config.backend() == "jax" and hasattr(self.model, "jax_state_sync"):
            self.model.jax_state_sync()
        self.model.dense.bias.assign(np.full(1, self.done, np.float32))


class Curves(keras_tuner.HyperModel):
    """The hyperparameter "case" is the level to which a trial's score rises."""

    def __init__(self, curve=rising, seconds=lambda level, epoch: 0, reports=lambda logs: True):
        super().__init__()
        self.curve, self.seconds, self.reports = curve, seconds, reports

    def build(self, hp):
        hp.Float("case", 0, 1)
        model = Marked()
        model.compile(keras.optimizers.SGD(0.0), "mse", run_eagerly=True)
        return model

    def fit(self, hp, model, callbacks, **kwargs):
        return self.train(model, [Scores(self, hp.get("case")), *callbacks], **kwargs)

    def train(self, model, callbacks, **kwargs):
        return model.fit(*digits(8), callbacks=callbacks, **kwargs)


class Loop(Curves):
    """The custom loop of keras-tuner's guide, which never looks at `stop_training`."""

    def train(self, model, callbacks, epochs, **kwargs):
        model(digits(8)[0])
        scores = []
        for epoch in range(epochs):
            logs = {}
            for callback in callbacks:
                callback.set_model(model)
                callback.on_epoch_end(epoch, logs)
            scores.append(logs["val_quality"])
        return max(scores)


def tuner_of(levels, hypermodel=None, objective=QUALITY, **options):
    options = {"predict": False, **options}
    return memtune.Tuner(Scripted(levels, objective=objective), hypermodel or Curves(), **options)


def endings(tuner):
    table = tuner.memory_table()
    return list(zip(table.status, table.reason, table.epochs_trained, strict=True))

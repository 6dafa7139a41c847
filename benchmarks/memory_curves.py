"""Draws the memory of all of a search's processes from trial to trial, for both libraries.

Run it on the oldest supported versions, which `make build/oldest/installed` sets up.

Usage: build/oldest/bin/python benchmarks/memory_curves.py [TRIALS]
"""

import importlib.metadata
from pathlib import Path

import harness
import numpy as np
import psutil
from matplotlib.figure import Figure

FIRST_COUNTED = 10


def side(library, trials):
    import keras
    import keras_tuner

    import memtune

    def build(hp):
        hidden = [keras.layers.Dense(hp.Int("units", 16, 512), "relu") for _ in range(2)]
        model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10, "softmax")])
        model.compile("adam", "sparse_categorical_crossentropy")
        return model

    class Watched({"keras-tuner": keras_tuner.RandomSearch, "memtune": memtune.Tuner}[library]):
        def pre_create_trial(self):
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            self.held.append(sum(one.memory_full_info().uss for one in family) / 2**20)

    random = np.random.default_rng(0)
    tuner = Watched(build, objective="loss", max_trials=int(trials), seed=1)
    tuner.held = []
    tuner.search(random.random((64, 64), np.float32), random.integers(0, 10, 64), verbose=0)
    harness.report(held=tuner.held)


def compare(trials=60):
    figure = Figure((6, 3.6), layout="constrained")
    axes = figure.subplots()
    for library in ("keras-tuner", "memtune"):
        held = harness.run_side(__file__, library, trials)["held"]
        axes.plot(np.subtract(held[1:], held[1]), label=library)
        growth = (held[trials] - held[FIRST_COUNTED]) / (trials - FIRST_COUNTED)
        print(f"{library}: {growth:.2f} MiB a trial, from trial {FIRST_COUNTED} on")
    versions = map(importlib.metadata.version, ("tensorflow", "keras"))
    axes.set(xlabel="Trials after the first", ylabel="Growth of all processes (MiB)")
    axes.set_title("TensorFlow {}, Keras {}".format(*versions))
    axes.legend()
    figure.savefig(Path(__file__).parent.parent / "docs" / "memory-curves.png", dpi=110)


if __name__ == "__main__":
    harness.main(compare, side)

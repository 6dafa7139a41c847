"""Times `memtune table` on 1,000 trials, and keras-tuner's reloading and listing of the same.

Usage: python benchmarks/large_table.py
"""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness

TRIALS = 1000
RELOAD = """
import keras_tuner, sys
tuner = keras_tuner.RandomSearch(lambda hp: None, "val_accuracy", directory=sys.argv[1])
tuner.results_summary(1000)
"""


def side(folder):
    """Runs one real trial. The others are copies of it."""
    import keras
    import numpy as np

    import memtune

    def build(hp):
        sizes = [hp.Int(f"units_{layer}", 8, 64) for layer in range(4)]
        model = keras.Sequential([*map(keras.layers.Dense, sizes), keras.layers.Dense(1)])
        model.compile("adam", "mse", metrics=["accuracy"])
        return model

    tuner = memtune.Tuner(build, "val_accuracy", 1, max_gpu_mb=1024, directory=folder)
    tuner.search(np.ones((64, 8)), np.ones(64), epochs=5, validation_split=0.2, verbose=0)
    harness.report()


def compare():
    with tempfile.TemporaryDirectory() as folder:
        harness.run_side(__file__, folder)
        first = Path(folder, "untitled_project", "trial_0")
        state = json.loads((first / "trial.json").read_text())
        for number in map(str, range(1, TRIALS)):
            copy = first.with_name(f"trial_{number}")
            shutil.copytree(first, copy, ignore=shutil.ignore_patterns("*.h5"))
            (copy / "trial.json").write_text(json.dumps({**state, "trial_id": number}))
        table = ["-m", "memtune", "table", folder]
        sides = {"table": table, "--csv": [*table, "--csv"], "keras-tuner": ["-c", RELOAD, folder]}
        seconds = {name: [] for name in sides}
        for _ in range(3):
            for name, arguments in sides.items():
                began = time.perf_counter()
                subprocess.run([sys.executable, *arguments], capture_output=True, check=True)
                seconds[name].append(time.perf_counter() - began)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, median in medians.items():
        print(f"{name}: {median:.2f} s, {median / medians['keras-tuner']:.2f} of keras-tuner's")


if __name__ == "__main__":
    harness.main(compare, side)

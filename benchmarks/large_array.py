"""Whether a 1 GiB input slows the start of a trial, and how many copies of it are made.

memtune reads the whole array before each trial, to see whether it has changed, and after it, to see
whether the trial has written to its copy. Each trial reads all of the array too. Copies are counted
from the memory in use on the whole machine, read inside the trial and compared with that before the
search.

Usage: python benchmarks/large_array.py
"""

import statistics
import time

import harness
import psutil

TRIALS, LARGE_MIB = 20, 1024


def used_mib():
    memory = psutil.virtual_memory()
    return (memory.total - memory.available) / 2**20


def side(library, mib):
    import keras_tuner
    import numpy as np

    import memtune

    class Timed({"keras-tuner": keras_tuner.RandomSearch, "memtune": memtune.Tuner}[library]):
        def on_trial_begin(self, trial):
            self.begun = time.time()

        def run_trial(self, trial, x, verbose):
            self.waits.append(time.time() - self.begun)
            total = float(x.sum())
            self.used.append(used_mib())
            return total * trial.hyperparameters.Float("x", 0, 1)

    x = np.ones(int(mib) * 2**18, np.float32)
    tuner = Timed(max_trials=TRIALS)
    tuner.waits, tuner.used = [], []
    before, began = used_mib(), time.time()
    type(tuner).on_search_begin = lambda self: setattr(self, "setup", time.time() - began)
    tuner.search(x, verbose=0)
    whole = (time.time() - began - tuner.setup) / TRIALS
    added = statistics.median(tuner.used) - before
    harness.report(wait=statistics.median(tuner.waits), added=added, whole=whole, setup=tuner.setup)


def compare():
    for library in ("keras-tuner", "memtune"):
        tiny, large = (harness.run_side(__file__, library, mib) for mib in (1, LARGE_MIB))
        print(
            f"{library}: user's code is reached in {tiny['wait'] * 1000:.1f} ms with 1 MiB and "
            f"{large['wait'] * 1000:.1f} ms with {LARGE_MIB} MiB "
            f"({large['wait'] / tiny['wait']:.2f} times); "
            f"a whole trial takes {tiny['whole'] * 1000:.0f} and {large['whole'] * 1000:.0f} ms; "
            f"{(large['added'] - tiny['added']) / LARGE_MIB:.2f} copies added, "
            f"in {large['setup'] - tiny['setup']:.1f} s before the first trial"
        )


if __name__ == "__main__":
    harness.main(compare, side)

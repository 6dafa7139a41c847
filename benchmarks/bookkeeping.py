"""What bookkeeping costs per trial, once a search has 1,000 trials.

Trials do nothing. Bookkeeping is the time in the oracle's `create_trial`, `update_trial` and
`end_trial` and the tuner's `save`, which between them write every file. The whole time per trial,
which for memtune includes a process and TensorFlow's start in it, is given beside it.

Usage: python benchmarks/bookkeeping.py
"""

import statistics
import time

import harness

TRIALS, LAST = 1000, 100


def side(library):
    import keras_tuner

    import memtune

    base = {"keras-tuner": keras_tuner.RandomSearch, "memtune": memtune.Tuner}[library]
    spent, moments = [], []

    def timed(method):
        def call(*args, **kwargs):
            began = time.perf_counter()
            result = method(*args, **kwargs)
            spent[-1] += time.perf_counter() - began
            return result

        return call

    class Idle(base):
        def run_trial(self, trial, verbose):
            return sum(trial.hyperparameters.Float(name, 0, 1) for name in "abcd")

    tuner = Idle(max_trials=TRIALS, seed=1)
    spent.append(0.0)
    for name in ("create_trial", "update_trial", "end_trial"):
        setattr(tuner.oracle, name, timed(getattr(tuner.oracle, name)))
    # The subclass is pickled for each trial, so these are set on the library's class instead.
    base.save = timed(base.save)
    base.pre_create_trial = lambda self: (spent.append(0.0), moments.append(time.perf_counter()))
    tuner.search(verbose=0)
    assert len(tuner.oracle.get_best_trials(TRIALS)) == TRIALS
    whole = (moments[-1] - moments[-1 - LAST]) / LAST
    harness.report(spent=statistics.mean(spent[-1 - LAST : -1]), whole=whole)


def compare():
    runs = {library: harness.run_side(__file__, library) for library in ("keras-tuner", "memtune")}
    for library, run in runs.items():
        print(f"{library}: {run['spent'] * 1000:.1f} ms of {run['whole'] * 1000:.1f} ms a trial")
    ratio = runs["memtune"]["spent"] / runs["keras-tuner"]["spent"]
    print(f"memtune / keras-tuner: {ratio:.2f} in bookkeeping")


if __name__ == "__main__":
    harness.main(compare, side)

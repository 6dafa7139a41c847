"""Whether a long search leaks, and whether memory comes back after a large trial.

100 small trials, of which the 50th is a model with 67 million weights. Memory is read as each trial
is about to start: the caller's resident size, and the proportional size of all its processes.

Usage: python benchmarks/caller_memory.py
"""

import harness
import psutil

TRIALS, LARGE = 100, 50


def side(library):
    import keras
    import keras_tuner
    import numpy as np

    import memtune

    def build(hp):
        units = 8192 if hp.values.get("large") else hp.Int("units", 16, 512)
        hidden = [keras.layers.Dense(units, "relu") for _ in range(2)]
        model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10, "softmax")])
        model.compile("adam", "sparse_categorical_crossentropy")
        return model

    class Watched({"stock": keras_tuner.RandomSearch, "memtune": memtune.Tuner}[library]):
        def on_trial_begin(self, trial):
            trial.hyperparameters.values["large"] = len(self.oracle.trials) == LARGE

        def pre_create_trial(self):
            caller = psutil.Process()
            family = [caller, *caller.children(recursive=True)]
            self.caller.append(caller.memory_info().rss / 2**20)
            self.family.append(sum(one.memory_full_info().pss for one in family) / 2**20)

    random = np.random.default_rng(0)
    tuner = Watched(build, objective="loss", max_trials=TRIALS, seed=1)
    tuner.caller, tuner.family = [], []
    tuner.search(random.random((64, 64), np.float32), random.integers(0, 10, 64), verbose=0)
    assert len(tuner.oracle.get_best_trials(TRIALS)) == TRIALS
    harness.report(caller=tuner.caller, family=tuner.family)


def compare():
    for library in ("stock", "memtune"):
        after = harness.run_side(__file__, library)
        caller, family = after["caller"], after["family"]
        print(
            f"{library}: the caller grew by {caller[TRIALS] - caller[10]:.1f} MiB from trial 10 to "
            f"trial {TRIALS}; all processes held {family[LARGE - 1]:.0f} MiB before the large "
            f"trial, {family[LARGE]:.0f} after it, and {family[LARGE + 1]:.0f} a trial later"
        )


if __name__ == "__main__":
    harness.main(compare, side)

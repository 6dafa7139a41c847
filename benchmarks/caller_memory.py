"""How much memory a whole search takes, with keras-tuner and with memtune.

Each library runs two searches of small dense models. The first is an ordinary one. In the second,
the middle trial is replaced by a large model, of 67 million weights by default, to show whether
its memory comes back.

The total is the proportional set size of all of the search's processes, so a page that several of
them share counts once. It is read between trials, and also sampled from outside while they run.

Usage: python benchmarks/caller_memory.py [TRIALS [LARGE_UNITS]]
"""

import contextlib
import statistics
import threading

import harness
import psutil

MIB = 2**20
SAMPLE_SECONDS = 0.2


def total_mib(processes):
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total / MIB


def side(library, trials, large_units):
    import keras
    import keras_tuner
    import numpy as np

    import memtune

    trials, large_units = int(trials), int(large_units)

    def build(hp):
        units = large_units if hp.values.get("large") else hp.Int("units", 16, 512)
        hidden = [keras.layers.Dense(units, "relu") for _ in range(2)]
        model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10, "softmax")])
        model.compile("adam", "sparse_categorical_crossentropy")
        return model

    class Measured({"keras-tuner": keras_tuner.RandomSearch, "memtune": memtune.Tuner}[library]):
        def on_trial_begin(self, trial):
            is_middle = len(self.oracle.trials) == trials // 2
            trial.hyperparameters.values["large"] = is_middle and large_units > 0

        def pre_create_trial(self):
            """Item n of each list is the reading after n trials."""
            caller = psutil.Process()
            self.caller.append(caller.memory_info().rss / MIB)
            self.total.append(total_mib([caller, *caller.children(recursive=True)]))

    random = np.random.default_rng(0)
    tuner = Measured(build, objective="loss", max_trials=trials, seed=1)
    tuner.caller, tuner.total = [], []
    tuner.search(random.random((64, 64), np.float32), random.integers(0, 10, 64), verbose=0)
    assert len(tuner.oracle.get_best_trials(trials)) == trials
    harness.report(caller=tuner.caller, total=tuner.total)


def run_sampled(*arguments):
    """Runs one search, and adds "samples": its total memory, five times a second."""
    samples, done = [], threading.Event()

    def sample():
        while not done.wait(SAMPLE_SECONDS):
            samples.append(total_mib(psutil.Process().children(recursive=True)))

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    figures = harness.run_side(__file__, *arguments)
    done.set()
    sampler.join()
    return {**figures, "samples": samples}


def compare(trials=100, large_units=8192):
    early, middle = max(1, trials // 10), trials // 2
    searches = {"An ordinary search": 0, f"A search whose trial {middle} is large": large_units}
    for name, units in searches.items():
        print(f"\n{name}, {trials} trials, in MiB:")
        for library in ("keras-tuner", "memtune"):
            run = run_sampled(library, trials, units)
            total, caller, samples = run["total"], run["caller"], run["samples"]
            moments = {early, trials, *([middle - 1, middle] if units else [])}
            between = ", ".join(f"{total[one]:.0f} after trial {one}" for one in sorted(moments))
            print(
                f"  {library}\n"
                f"    All processes between trials: {between}\n"
                f"    All processes, sampled throughout: median {statistics.median(samples):.0f}, "
                f"highest {max(samples):.0f}\n"
                f"    Growth of the caller alone from trial {early} to trial {trials}: "
                f"{caller[trials] - caller[early]:.1f}",
                flush=True,
            )


if __name__ == "__main__":
    harness.main(compare, side)

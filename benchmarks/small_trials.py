"""What isolation and prediction cost where it costs most: 30 small trials, start-up included.

Usage: python benchmarks/small_trials.py [ROUNDS]
"""

import statistics

import harness

TRIALS = 30
OPTIONS = {"memtune": {}, "predict=False": {"predict": False}, "parallel": {"parallel": "auto"}}
SIDES = ("stock", *OPTIONS)


def side(library):
    # In the order of an ordinary script, which loads Keras before it creates a tuner.
    import keras
    import keras_tuner
    import numpy as np

    def build(hp):
        units = hp.Int("units", 16, 128, step=8)
        hidden = [keras.layers.Dense(units, "relu") for _ in range(hp.Int("layers", 1, 3))]
        model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10, "softmax")])
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
        return model

    random = np.random.default_rng(0)
    x, y = random.random((1000, 64), np.float32), random.integers(0, 10, 1000)
    arguments = {"objective": "val_accuracy", "max_trials": TRIALS, "seed": 1}
    if library == "stock":
        tuner = keras_tuner.RandomSearch(build, **arguments)
    else:
        import memtune

        tuner = memtune.Tuner(build, max_gpu_mb=1024, **OPTIONS[library], **arguments)
    tuner.search(x, y, epochs=2, validation_split=0.2, verbose=0)
    trials = tuner.oracle.trials.values()
    harness.report(values=[t.hyperparameters.values for t in trials if t.status == "COMPLETED"])


def compare(rounds=5):
    runs = []
    for number in range(rounds):
        order = SIDES if number % 2 == 0 else SIDES[::-1]
        runs.append({library: harness.run_side(__file__, library) for library in order})
        assert len(runs[-1]["stock"]["values"]) == TRIALS
        assert all(run["values"] == runs[-1]["stock"]["values"] for run in runs[-1].values())
        times = (f"{one} {runs[-1][one]['wall']:.1f} s" for one in SIDES)
        print(", ".join(times), flush=True)
    for over, under in (("memtune", "stock"), ("memtune", "predict=False"), ("stock", "parallel")):
        wall, cpu = (
            statistics.median(run[over][clock] / run[under][clock] for run in runs)
            for clock in ("wall", "cpu")
        )
        print(f"{over} / {under}, median of {rounds}: {wall:.2f} in time, {cpu:.2f} in CPU time")


if __name__ == "__main__":
    harness.main(compare, side)

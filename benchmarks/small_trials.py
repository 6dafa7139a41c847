"""What isolation costs where it costs most: 30 small trials, start-up included.

Usage: python benchmarks/small_trials.py [PAIRS]
"""

import statistics

import harness

TRIALS = 30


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

        tuner = memtune.Tuner(build, max_gpu_mb=1024, **arguments)
    tuner.search(x, y, epochs=2, validation_split=0.2, verbose=0)
    trials = tuner.oracle.trials.values()
    harness.report(values=[t.hyperparameters.values for t in trials if t.status == "COMPLETED"])


def compare(pairs=5):
    ratios = []
    for pair in range(pairs):
        order = ("stock", "memtune") if pair % 2 == 0 else ("memtune", "stock")
        runs = {library: harness.run_side(__file__, library) for library in order}
        stock, ours = runs["stock"], runs["memtune"]
        assert len(stock["values"]) == TRIALS
        assert ours["values"] == stock["values"]
        ratios.append((ours["wall"] / stock["wall"], ours["cpu"] / stock["cpu"]))
        print(
            f"stock {stock['wall']:.1f} s ({stock['cpu']:.1f} s CPU), "
            f"memtune {ours['wall']:.1f} s ({ours['cpu']:.1f} s CPU): {ratios[-1][0]:.2f}"
        )
    wall, cpu = map(statistics.median, zip(*ratios, strict=True))
    print(f"memtune / stock, median of {pairs}: {wall:.2f} in time, {cpu:.2f} in CPU time")


if __name__ == "__main__":
    harness.main(compare, side)

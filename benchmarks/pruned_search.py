"""The time to reach 10 trained models within a budget, when most candidates are over it.

keras-tuner trains all of the same candidates, in the same order, and its time does not include
measuring them. The script also times the pruning of a model with 20 GiB of weights.

Usage: python benchmarks/pruned_search.py [EPOCHS]
"""

import harness

WANTED, BUDGET_MIB = 10, 130


def side(library, epochs=1, candidates=0):
    import keras
    import keras_tuner
    import numpy as np

    import memtune

    def build(hp):
        filters = hp.Int("filters", 8, 128, step=8)
        stack = [
            keras.layers.Conv2D(filters, 3, padding="same", activation="relu")
            for _ in range(hp.Int("layers", 1, 4))
        ]
        top = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(10, "softmax")]
        return compiled([keras.Input((32, 32, 3)), *stack, *top])

    def build_huge(hp):
        return compiled([keras.Input((16384,)), *(keras.layers.Dense(16384) for _ in range(20))])

    def compiled(layers):
        model = keras.Sequential(layers)
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
        return model

    random = np.random.default_rng(0)
    x, y = random.random((640, 32, 32, 3), np.float32), random.integers(0, 10, 640)
    if library == "huge":
        tuner = memtune.Tuner(build_huge, "val_accuracy", max_gpu_mb=4096)
        try:
            tuner.search(np.zeros((8, 16384), np.float32), y[:8], verbose=0)
        except memtune.BudgetError:
            [row] = tuner.memory_table().itertuples()
            harness.report(reason=row.reason, seconds=row.seconds, peak=row.peak_ram_mb)
        return
    if library == "keras-tuner":
        tuner = keras_tuner.RandomSearch(build, "val_accuracy", int(candidates), seed=1)
    else:
        options = {"max_gpu_mb": BUDGET_MIB, "predict": library == "memtune"}
        tuner = memtune.Tuner(build, "val_accuracy", WANTED, seed=1, **options)
    tuner.search(x, y, batch_size=256, epochs=int(epochs), validation_split=0.2, verbose=0)
    reasons = [] if library == "keras-tuner" else tuner.memory_table().reason.fillna("").tolist()
    values = [trial.hyperparameters.values for trial in tuner.oracle.trials.values()]
    harness.report(values=values, reasons=reasons)


def compare(epochs=1):
    huge = harness.run_side(__file__, "huge")
    print(
        f"20 GiB of weights: {huge['reason']}, in {huge['seconds']:.2f} s, {huge['peak']:.0f} MiB"
    )
    runs = {
        library: harness.run_side(__file__, library, epochs)
        for library in ("memtune", "predict=False")
    }
    for run in runs.values():
        assert run["reasons"].count("") == WANTED, "the space holds too few models that fit"
    values = runs["memtune"]["values"]
    assert len(values) >= 3 * WANTED, f"only {len(values) - WANTED} were over budget"
    baseline = harness.run_side(__file__, "keras-tuner", epochs, len(values))
    assert baseline["values"] == values
    print(f"keras-tuner: {len(values)} candidates in {baseline['wall']:.0f} s")
    for library, run in runs.items():
        predicted, stopped = map(run["reasons"].count, ("predicted", "over_budget"))
        print(
            f"{library}: {predicted} pruned before training, {stopped} stopped, "
            f"in {run['wall']:.0f} s: {run['wall'] / baseline['wall']:.2f} of keras-tuner's time"
        )


if __name__ == "__main__":
    harness.main(compare, side)

"""The best score and the time of a search under a tight budget, with and without `rescue`.

It tunes convolutional models on scikit-learn's handwritten digits, enlarged to 24 by 24. Both
searches of a seed draw the same candidates, and go on until the same number of them has trained.

Usage: python benchmarks/rescued_search.py [SEEDS [TRIALS [BUDGET_MIB]]]
"""

import harness


def side(rescue, seed, trials, budget):
    import keras
    from keras import layers
    from sklearn.datasets import load_digits

    import memtune

    def build(hp):
        keras.utils.set_random_seed(int(seed))
        filters = hp.Choice("filters", [2, 4, 8, 16])
        stack = [keras.Input((8, 8, 1)), layers.UpSampling2D(3)]
        for _ in range(hp.Int("layers", 1, 5)):
            stack.append(layers.Conv2D(filters, 3, padding="same", activation="relu"))
        model = keras.Sequential([*stack, layers.Flatten(), layers.Dense(10, "softmax")])
        optimizer = keras.optimizers.Adam(hp.Choice("rate", [0.003, 0.01]))
        model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
        return model

    digits = load_digits()
    options = {"max_ram_mb": int(budget), "rescue": rescue == "True", "seed": int(seed)}
    tuner = memtune.Tuner(build, "val_accuracy", int(trials), **options)
    x, y = digits.images[..., None] / 16, digits.target
    tuner.search(x, y, batch_size=720, epochs=10, validation_split=0.2, verbose=0)
    table = tuner.memory_table()
    pruned, planned = (table.status == "pruned").sum(), table.plan.notna().sum()
    harness.report(best=table.score.max(), pruned=int(pruned), planned=int(planned))


def compare(seeds=3, trials=6, budget=130):
    for seed in range(1, seeds + 1):
        for rescue in (False, True):
            run = harness.run_side(__file__, rescue, seed, trials, budget)
            print(
                f"Seed {seed}, rescue={rescue}: best accuracy {run['best']:.3f} in "
                f"{run['wall']:.0f} s, {run['pruned']} pruned, {run['planned']} with a plan",
                flush=True,
            )


if __name__ == "__main__":
    harness.main(compare, side)

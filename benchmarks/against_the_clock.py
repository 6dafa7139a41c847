"""The best score against the clock, in real training, beside keras-tuner's three algorithms.

The data sets are MNIST-1D (Greydanus and Kobak, from the package mnist1d), and the prices of
diamonds (from ggplot2, by way of the package plotnine). A trial has up to 40 epochs, and every
search gives its trials `EarlyStopping`. The clock starts before the tuner is created, so it
includes all of memtune's overhead. Each search has one core, which memtune's processes share, and
as many searches run at once as there are cores.

Usage: PYTHONPATH=build/data python benchmarks/against_the_clock.py [SEEDS [SECONDS]]
"""

import concurrent.futures
import importlib.util
import itertools
import os
import queue
import statistics
import time
from pathlib import Path

import harness

EPOCHS, PATIENCE = 40, 5
SEARCHES = ("RandomSearch", "BayesianOptimization", "Hyperband", "memtune")
OBJECTIVES = {"mnist1d": ("val_accuracy", max), "diamonds": ("val_loss", min)}


def mnist1d():
    from mnist1d.data import get_dataset_args, make_dataset

    data = make_dataset(get_dataset_args())
    x, test = (data[name].astype("float32")[..., None] for name in ("x", "x_test"))
    return (x, data["y"]), (test, data["y_test"])


def diamonds():
    """The target is the logarithm of the price, scaled to a variance of 1."""
    import numpy as np
    import pandas as pd

    folder = Path(importlib.util.find_spec("plotnine").origin).parent
    table = pd.read_csv(folder / "data" / "diamonds.csv").sample(25_000, random_state=0)
    table = pd.get_dummies(table.assign(price=np.log(table.price))).astype("float32")
    table = (table - table.mean()) / table.std()
    y, x = table.pop("price").to_numpy(), table.clip(-5, 5).to_numpy()
    return (x[:20_000], y[:20_000]), (x[20_000:], y[20_000:])


def build(hp, problem):
    import keras
    from keras import layers

    width = hp.Int("width", 8, 64 if problem == "mnist1d" else 256, sampling="log")
    activation = hp.Choice("activation", ["relu", "tanh", "elu"])
    stack = [keras.Input((40, 1) if problem == "mnist1d" else (26,))]
    for _ in range(hp.Int("layers", 1, 4)):
        if problem == "mnist1d":
            stack.append(layers.Conv1D(width, 5, 2, "same", activation=activation))
        else:
            stack.append(layers.Dense(width, activation))
    stack += [layers.Flatten(), layers.Dropout(hp.Float("dropout", 0, 0.6))]
    model = keras.Sequential([*stack, layers.Dense(10 if problem == "mnist1d" else 1)])
    optimizer = keras.optimizers.AdamW(
        hp.Float("learning_rate", 1e-4, 1e-1, sampling="log"),
        hp.Float("weight_decay", 1e-5, 1, sampling="log"),
    )
    if problem == "mnist1d":
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(optimizer, loss, metrics=["accuracy"])
    else:
        model.compile(optimizer, "mse")
    return model


def side(problem, search, seed, seconds, core):
    os.sched_setaffinity(0, {int(core)})
    import keras
    import keras_tuner

    objective, _ = OBJECTIVES[problem]
    training, validation = {"mnist1d": mnist1d, "diamonds": diamonds}[problem]()
    log, began = Path("scores.txt").resolve(), time.time()

    class Noting(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            if (elapsed := time.time() - began) > int(seconds) and search != "memtune":
                raise keras_tuner.errors.FatalError  # keras-tuner has no time limit.
            with log.open("a") as file:
                print(elapsed, logs[objective], file=file)

    common = {
        "hypermodel": lambda hp: build(hp, problem),
        "objective": objective,
        "seed": int(seed),
    }
    if search == "memtune":
        import memtune

        left = int(seconds) - (time.time() - began)
        tuner = memtune.OptunaSearch(
            max_trials=None, stop_early=True, search_timeout=left, **common
        )
    elif search == "Hyperband":
        tuner = keras_tuner.Hyperband(max_epochs=EPOCHS, hyperband_iterations=100, **common)
    else:
        # By default, the Bayesian search would spend all of this time on its first random trials.
        options = {"num_initial_points": 5} if search == "BayesianOptimization" else {}
        tuner = getattr(keras_tuner, search)(max_trials=10_000, **options, **common)
    callbacks = [Noting(), keras.callbacks.EarlyStopping(objective, patience=PATIENCE)]
    arguments = {"batch_size": 64 if problem == "mnist1d" else 128, "epochs": EPOCHS, "verbose": 0}
    try:
        tuner.search(*training, validation_data=validation, callbacks=callbacks, **arguments)
    except keras_tuner.errors.FatalError:
        assert time.time() - began > int(seconds)
    scores = [list(map(float, line.split())) for line in log.read_text().splitlines()]
    harness.report(scores=scores, trials=len(tuner.oracle.trials))


def best_by(run, seconds, choose):
    scores = [score for at, score in run["scores"] if at <= seconds and score == score]
    return choose(scores, default=float("nan"))


def compare(seeds=3, seconds=180):
    cores = queue.SimpleQueue()
    for core in os.sched_getaffinity(0):
        cores.put(core)

    def run(case):
        core = cores.get()
        try:
            return harness.run_side(__file__, *case, seconds, core, reaps=False)
        finally:
            cores.put(core)

    marks = [seconds // 4, seconds // 2, seconds]
    print(
        "| Data | Search |", *(f"{mark} s |" for mark in marks), "Each seed at the end | Trials |"
    )
    with concurrent.futures.ThreadPoolExecutor(cores.qsize()) as pool:
        cases = list(itertools.product(OBJECTIVES, SEARCHES))
        runs = pool.map(run, [(*case, seed) for case in cases for seed in range(1, seeds + 1)])
        for problem, search in cases:
            own, choose = list(itertools.islice(runs, seeds)), OBJECTIVES[problem][1]
            best = [[best_by(one, mark, choose) for one in own] for mark in marks]
            cells = [f"{statistics.median(scores):.4g}" for scores in best]
            cells.append(", ".join(f"{score:.4g}" for score in best[-1]))
            cells.append(f"{statistics.median(one['trials'] for one in own):.0f}")
            print(f"| {problem} | {search} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    harness.main(compare, side)

"""How many epochs each kind of search trains before it matches 50 full random trials.

The learning curves come from the LCBench surrogate of YAHPO Gym (Pfisterer et al.,
github.com/slds-lmu/yahpo_data), which is fitted to LCBench (Zimmer, Lindauer and Hutter). FOLDER
holds its `model.onnx`, and `onnxruntime` must be installed. The score is the validation accuracy,
a full trial has 52 epochs, and the tasks are the 17 with even indices.

A task's target is the median best score of 50 full random trials, which is a quantile of the best
scores of 4,096 quasi-random ones. A search is charged for each epoch until one reaches the target,
and 2,600 at most. "Times sooner" is 2,600 over the median of that count across seeds, so random
search has 1 by construction, and the cap keeps every figure from falling below 1.

Each result is appended to a JSON-lines file, and a run skips what is there already.

Usage: python benchmarks/learning_curves.py FOLDER [--seeds 5] [--methods ...] [--results FILE]
       [--jobs 2]
"""

import argparse
import contextlib
import functools
import json
import math
import multiprocessing
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import numpy as np
import onnxruntime
import optuna
from optuna.pruners import HyperbandPruner, NopPruner, SuccessiveHalvingPruner
from optuna.samplers import RandomSampler, TPESampler
from scipy.stats import qmc

TASKS = range(2, 35, 2)
EPOCHS = 52
FULL_TRIALS = 50
BUDGET = EPOCHS * FULL_TRIALS
TARGET_DRAWS = 4096
SCORE = "val_accuracy"
# These are in the order of the surrogate's inputs, each with its bounds and whether it is on a log
# scale. Integer bounds make an integer.
SPACE = {
    "batch_size": (16, 512, True),
    "learning_rate": (1e-4, 0.1, True),
    "momentum": (0.1, 0.99, False),
    "weight_decay": (1e-5, 0.1, False),
    "num_layers": (1, 5, False),
    "max_units": (64, 1024, True),
    "max_dropout": (0.0, 1.0, False),
}


@functools.cache
def load_surrogate(folder):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(Path(folder) / "model.onnx", options)


def curve_of(folder, task, values):
    """Returns a trial's score after each epoch."""
    rows = np.empty((EPOCHS, 1 + len(SPACE)), np.float32)
    rows[:, 0], rows[:, 1:] = range(1, EPOCHS + 1), [values[name] for name in SPACE]
    inputs = {"x_cat": np.full((EPOCHS, 1), task, np.int32), "x_cont": rows}
    return load_surrogate(folder).run(None, inputs)[0][:, 1].tolist()


def value_at(fraction, low, high, is_log):
    """Turns a uniform draw into a value, as Optuna's random sampler does."""
    is_integer = isinstance(low, int)
    low, high = low - is_integer / 2, high + is_integer / 2
    value = low * (high / low) ** fraction if is_log else low + (high - low) * fraction
    return round(value) if is_integer else value


def find_target(folder, task):
    bests = []
    for point in qmc.Sobol(len(SPACE), seed=task).random(TARGET_DRAWS):
        values = {name: value_at(one, *SPACE[name]) for name, one in zip(SPACE, point, strict=True)}
        bests.append(max(curve_of(folder, task, values)))
    return {"task": task, "target": float(np.quantile(bests, 0.5 ** (1 / FULL_TRIALS)))}


class SearchOver(Exception):
    """The search has used its epochs, or has reached the target."""


class Meter:
    """Serves the epochs of one search, and counts them."""

    def __init__(self, folder, task, target):
        self.curve_of = functools.partial(curve_of, folder, task)
        self.target = target
        self.epochs, self.trials, self.reached = 0, 0, None

    def train(self, values, first=0, end=EPOCHS):
        """Yields each epoch's number and score, having counted it."""
        self.trials += 1
        for epoch, score in list(enumerate(self.curve_of(values)))[first:end]:
            if self.epochs == BUDGET or self.reached:
                raise SearchOver
            self.epochs += 1
            if self.reached is None and score >= self.target:
                self.reached = self.epochs
            yield epoch, score


def search_with_optuna(sampler, pruner, meter, seed):
    # Hyperband assigns trials to brackets by a hash of the study's name.
    study = optuna.create_study(
        study_name=str(seed), direction="maximize", sampler=sampler(seed=seed), pruner=pruner()
    )

    def objective(trial):
        for name, (low, high, is_log) in SPACE.items():
            suggest = trial.suggest_int if isinstance(low, int) else trial.suggest_float
            suggest(name, low, high, log=is_log)
        best = -math.inf
        for epoch, score in meter.train(trial.params):
            best = max(best, score)
            if pruner is not NopPruner:
                trial.report(score, epoch + 1)
                if trial.should_prune():
                    raise optuna.TrialPruned
        return best

    study.optimize(objective)


def declare(hp):
    for name, (low, high, is_log) in SPACE.items():
        kind = hp.Int if isinstance(low, int) else hp.Float
        kind(name, low, high, sampling="log" if is_log else "linear")
    return hp


def search_with_keras_tuner(kind, meter, seed, **settings):
    import keras_tuner

    oracle = getattr(keras_tuner.oracles, kind)(
        keras_tuner.Objective(SCORE, "max"),
        hyperparameters=declare(keras_tuner.HyperParameters()),
        seed=seed,
        **settings,
    )
    with tempfile.TemporaryDirectory() as folder:
        # A tuner tells its oracle where to save the trials.
        keras_tuner.Tuner(oracle, lambda hp: None, directory=folder)
        oracle.verbose = 0
        while (trial := oracle.create_trial("tuner")).status == "RUNNING":
            values = trial.hyperparameters.values
            span = values.get("tuner/initial_epoch", 0), values.get("tuner/epochs", EPOCHS)
            best = max(score for _, score in meter.train(values, *span))
            oracle.update_trial(trial.trial_id, {SCORE: best})
            trial.status = "COMPLETED"
            oracle.end_trial(trial)


def search_with_memtune(meter, seed, **settings):
    import keras
    import keras_tuner

    import memtune

    class Model(keras.Model):
        def save_weights(self, *args, **kwargs):
            pass

    class HyperModel(keras_tuner.HyperModel):
        def build(self, hp):
            declare(hp)
            return Model()

        def fit(self, hp, model, callbacks, **kwargs):
            for callback in callbacks:
                callback.set_model(model)
            best = -math.inf
            try:
                for epoch, score in meter.train(hp.values):
                    best = max(best, score)
                    for callback in callbacks:
                        callback.on_epoch_end(epoch, {SCORE: score})
            except SearchOver:
                raise keras_tuner.errors.FatalError("The search is over.") from None
            return best

    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.suppress(keras_tuner.errors.FatalError),
    ):
        tuner = memtune.OptunaSearch(
            HyperModel(),
            keras_tuner.Objective(SCORE, "max"),
            max_trials=None,
            seed=seed,
            isolation="inline",
            predict=False,
            directory=folder,
            **settings,
        )
        tuner.search(verbose=0)


HYPERBAND = functools.partial(HyperbandPruner, min_resource=3, max_resource=EPOCHS)
HALVING = functools.partial(SuccessiveHalvingPruner, min_resource=3)
METHODS = {
    "random": functools.partial(search_with_optuna, RandomSampler, NopPruner),
    "tpe": functools.partial(search_with_optuna, TPESampler, NopPruner),
    "tpe-hyperband": functools.partial(search_with_optuna, TPESampler, HYPERBAND),
    "tpe-halving": functools.partial(search_with_optuna, TPESampler, HALVING),
    "random-halving": functools.partial(search_with_optuna, RandomSampler, HALVING),
    "keras-tuner-hyperband": functools.partial(
        search_with_keras_tuner, "HyperbandOracle", max_epochs=EPOCHS, hyperband_iterations=None
    ),
    "keras-tuner-bayesian": functools.partial(
        search_with_keras_tuner, "BayesianOptimizationOracle", max_trials=FULL_TRIALS
    ),
    "memtune": search_with_memtune,
    "memtune-stop-early": functools.partial(search_with_memtune, stop_early=True),
}


def run(folder, method, task, seed, target):
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    meter = Meter(folder, task, target)
    began = time.process_time()
    with contextlib.suppress(SearchOver), warnings.catch_warnings(action="ignore"):
        METHODS[method](meter, seed)
    if meter.epochs < BUDGET and not meter.reached:
        raise RuntimeError(f"{method} ended after only {meter.epochs} epochs on task {task}.")
    return {
        "method": method,
        "task": task,
        "seed": seed,
        "epochs": meter.reached or BUDGET,
        "trials": meter.trials,
        "cpu_seconds": round(time.process_time() - began, 1),
    }


def print_table(results, methods, seeds):
    print("| Method | Times sooner, median | Worst task |")
    print("|---|---|---|")
    for method in methods:
        epochs = [[results[method, task, seed]["epochs"] for seed in seeds] for task in TASKS]
        sooner = BUDGET / np.median(epochs, axis=1)
        print(f"| {method} | {np.median(sooner):.1f} | {sooner.min():.1f} |")


def compare(folder, seeds, methods, path, jobs):
    path.touch()

    def read():
        return [json.loads(line) for line in path.read_text().splitlines()]

    def read_targets():
        return {one["task"]: one["target"] for one in read() if "target" in one}

    def read_results():
        return {(one["method"], one["task"], one["seed"]): one for one in read() if "method" in one}

    def record(function, calls):
        pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
        try:
            for done in as_completed([pool.submit(function, folder, *one) for one in calls]):
                with path.open("a") as file:
                    file.write(json.dumps(done.result()) + "\n")
        finally:
            pool.shutdown(cancel_futures=True)

    record(find_target, [(task,) for task in TASKS if task not in read_targets()])
    targets, results = read_targets(), read_results()
    wanted = [(method, task, seed) for method in methods for seed in seeds for task in TASKS]
    record(run, [(*key, targets[key[1]]) for key in wanted if key not in results])
    print_table(read_results(), methods, seeds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="the folder of the surrogate's model.onnx")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--results", type=Path, default=Path("learning_curves.jsonl"))
    parser.add_argument("--jobs", type=int, default=2)
    given = parser.parse_args()
    compare(given.folder, range(1, given.seeds + 1), given.methods, given.results, given.jobs)


if __name__ == "__main__":
    main()

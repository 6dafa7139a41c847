"""How samplers fare when the best model only just fits the budget, over 10 seeds.

Every sampler gets as many started trials, and is told the same of each: its score and peak if it
fits, and otherwise only that it was stopped at the budget. Three problems are formulas. The fourth
trains real models in real trials, each configuration once for all samplers; that takes a quarter
of an hour, so the results are kept in build/budget_boundary.json. There, a model that is pruned
before training counts as started and over budget too.

Usage: python benchmarks/budget_boundary.py [SEEDS]
"""

import contextlib
import dataclasses
import functools
import json
import math
import statistics
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import harness
import keras
import keras_tuner
import numpy as np
import optuna
from sklearn.datasets import load_digits

import memtune
from memtune.core.result import Reason, TrialResult
from memtune.process.launcher import shared_launcher
from memtune.storage import records
from memtune.tuning.oracles import optuna_space

MIB = 2**20
KEPT = Path(__file__).parent.parent / "build" / "budget_boundary.json"


@dataclasses.dataclass
class Problem:
    """`run` takes values, and returns a score to maximise, or None if over budget, and a record."""

    name: str
    declare: Callable
    run: Callable
    trials: int

    @property
    def space(self):
        hp = keras_tuner.HyperParameters()
        self.declare(hp)
        return hp


def formula(name, declare, need, score, budget):
    def run(values):
        mib = need(**values)
        record = TrialResult(
            device="cpu", ram_budget_bytes=budget * MIB, peak_ram_bytes=int(mib * MIB)
        )
        if mib <= budget:
            return score(**values), record
        stopped = {"peak_is_lower_bound": True, "peak_ram_bytes": (budget + 1) * MIB}
        return None, dataclasses.replace(record, **stopped).ended_by(Reason.OVER_BUDGET, None)

    return Problem(name, declare, run, trials=40)


def miss(rate, best):
    return math.log10(rate / best) ** 2


def dense_space(hp):
    hp.Int("width", 32, 2048, step=32), hp.Int("depth", 1, 8)
    hp.Float("rate", 1e-5, 1e-1, sampling="log"), hp.Float("dropout", 0, 0.6)


def image_space(hp):
    hp.Int("side", 32, 256, step=8), hp.Int("filters", 8, 128, sampling="log")
    hp.Choice("batch", [16, 32, 64, 128, 256]), hp.Float("rate", 1e-5, 1e-1, sampling="log")


def sequence_space(hp):
    hp.Choice("kind", ["recurrent", "attention"]), hp.Int("length", 32, 1024, step=32)
    hp.Int("width", 32, 512, step=16), hp.Float("rate", 1e-5, 1e-1, sampling="log")
    with hp.conditional_scope("kind", ["attention"]):
        hp.Int("heads", 1, 8)


FORMULAS = [
    formula(
        "dense",
        dense_space,
        lambda width, depth, **_: 30 + depth * width**2 / 4000,
        lambda width, depth, rate, dropout: (
            1 - 4 / math.sqrt(width * depth) - 0.02 * miss(rate, 1e-3) - 0.2 * (dropout - 0.2) ** 2
        ),
        budget=1000,
    ),
    formula(
        "images",
        image_space,
        lambda side, filters, batch, **_: 60 + side**2 * filters * batch / 30_000,
        lambda side, filters, batch, rate: (
            1 - 10 / side - 1.5 / filters - 1 / batch - 0.02 * miss(rate, 3e-5 * batch)
        ),
        budget=1200,
    ),
    formula(
        "sequences",
        sequence_space,
        lambda length, width, heads=0, **_: 80 + length * width / 100 + heads * length**2 / 1000,
        lambda length, width, rate, heads=0, **_: (
            0.9
            - 2 / math.sqrt(length)
            - 8 / width
            + 0.03 * math.sqrt(heads)
            - 0.02 * miss(rate, 5e-4)
        ),
        budget=1600,
    ),
]


def digits_space(hp):
    hp.Int("filters", 16, 256, step=16), hp.Int("layers", 1, 3), hp.Choice("zoom", [2, 3])


@functools.cache
def train(filters, layers, zoom):
    def build(hp):
        keras.utils.set_random_seed(0)
        stack = [keras.layers.SeparableConv2D(filters, 3, activation="relu") for _ in range(layers)]
        ends = keras.layers.Flatten(), keras.layers.Dense(10, "softmax")
        model = keras.Sequential(
            [keras.Input((8, 8, 1)), keras.layers.UpSampling2D(zoom), *stack, *ends]
        )
        model.compile(
            keras.optimizers.Adam(0.003), "sparse_categorical_crossentropy", metrics=["accuracy"]
        )
        return model

    kept = json.loads(KEPT.read_text()) if KEPT.exists() else {}
    key = f"{filters} {layers} {zoom}"
    if key not in kept:
        x, y = load_digits(return_X_y=True)
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(None):
            tuner = memtune.Tuner(build, "val_loss", 1, directory=folder, max_ram_mb=DIGITS_BUDGET)
            with contextlib.suppress(memtune.BudgetError):
                data = x.reshape(-1, 8, 8, 1) / 16, y
                tuner.search(*data, batch_size=128, validation_split=0.2, verbose=0)
        [trial], [record] = tuner.oracle.trials.values(), tuner.oracle.memory_records.values()
        kept[key] = trial.score and -trial.score, records.to_json(record)
        KEPT.parent.mkdir(exist_ok=True)
        KEPT.write_text(json.dumps(kept))
    return kept[key][0], records.from_json(kept[key][1])


DIGITS_BUDGET = 110
DIGITS = Problem("digits (real models)", digits_space, lambda values: train(**values), trials=20)


def with_oracle(kind, problem, seed):
    """Yields each started trial's score, from a tuner's own oracle."""
    is_ours = kind.__module__.startswith("memtune")
    with tempfile.TemporaryDirectory() as folder:
        arguments = {"hyperparameters": problem.space, "seed": seed, "directory": folder}
        if not is_ours:
            arguments["max_consecutive_failed_trials"] = problem.trials + 1
        objective = keras_tuner.Objective("score", "max")
        idle = type("Idle", (kind,), {"run_trial": lambda *_: None})  # Only its oracle is used.
        oracle = idle(objective=objective, max_trials=problem.trials, **arguments).oracle
        oracle.verbose, oracle.memory_budget = 0, None
        for _ in range(problem.trials):
            trial = oracle.create_trial("tuner0")
            score, record = problem.run(trial.hyperparameters.values)
            if score is not None:
                oracle.update_trial(trial.trial_id, {"score": score})
            if is_ours:
                oracle.take_record(trial.trial_id, record)
            trial.status = "FAILED" if score is None else "COMPLETED"
            oracle.end_trial(trial)
            yield score


def with_constrained_tpe(problem, seed):
    """The same from Optuna alone. A trial over budget is pruned, with a constraint."""
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    dimensions = optuna_space.dimensions_of(problem.space.space)
    for _ in range(problem.trials):
        trial, hp = study.ask(), keras_tuner.HyperParameters()
        for one in dimensions:
            if hp.is_active(one.hp):
                one.suggest(trial)
                hp.values[one.hp.name] = one.value_of(trial.params[one.name])
        score, record = problem.run(hp.values)
        need = max(record.peak_ram_bytes, (score is None and record.predicted_ram_bytes) or 0)
        trial.set_constraint("memory", need / record.ram_budget_bytes - 1)
        study.tell(trial, score, optuna.trial.TrialState.PRUNED if score is None else None)
        yield score


SAMPLERS = {
    "memtune.OptunaSearch": functools.partial(with_oracle, memtune.OptunaSearch),
    "Optuna's constrained TPE": with_constrained_tpe,
    "keras_tuner.BayesianOptimization": functools.partial(
        with_oracle, keras_tuner.BayesianOptimization
    ),
    "keras_tuner.RandomSearch": functools.partial(with_oracle, keras_tuner.RandomSearch),
}


def compare(seeds=10, problems=(*FORMULAS, DIGITS), samplers=SAMPLERS, first=1):
    shared_launcher().hold()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    warnings.simplefilter("ignore")
    for problem in problems:
        print(f"\n{problem.name}, {problem.trials} started trials")
        for name in samplers:
            # Far apart, since keras-tuner's draws for one seed are the next one's, shifted.
            runs = [list(SAMPLERS[name](problem, 10_007 * n)) for n in range(first, first + seeds)]
            over = statistics.mean(score is None for run in runs for score in run)
            best = [max(score for score in run if score is not None) for run in runs]
            spread = np.std(best, ddof=1) / math.sqrt(seeds)
            print(
                f"  {name}: {over:.0%} over budget, best {np.mean(best):.4f} ± {spread:.4f}",
                flush=True,
            )


if __name__ == "__main__":
    harness.main(compare, side=None)

"""The grid's oracle alone: any number of workers, late hyperparameters, and resuming."""

import itertools
import random

import keras_tuner
import pytest

import memtune
from tests.support import scoring


def flat(hp):
    return hp.Choice("a", [2, 1, 3]), hp.Boolean("b"), hp.Int("c", 1, 3, default=2)


def scoped(hp):
    kind = hp.Choice("kind", ["a", "b", "c"])
    with hp.conditional_scope("kind", ["a", "c"]):
        deep = hp.Boolean("deep")
        with hp.conditional_scope("deep", [True]):
            depth = hp.Int("depth", 1, 2)
    return kind, deep, depth, hp.Choice("batch", [8, 16])


def declared_in_a_branch(hp):
    kind, size = hp.Choice("kind", ["a", "b", "c"]), None
    if kind != "a":
        with hp.conditional_scope("kind", [kind]):  # One name, with a range for each kind.
            size = hp.Choice("size", {"b": [1, 2], "c": [3, 4, 5]}[kind])
    return kind, size, hp.Boolean("shuffle")


def fractions(hp):
    return hp.Choice("rate", [0.1, 0.3]), round(hp.Float("drop", 0.1, 0.35, step=0.1), 4)


GRIDS = {
    fractions: set(itertools.product([0.1, 0.3], [0.1, 0.2, 0.3])),
    flat: set(itertools.product([1, 2, 3], [False, True], [1, 2, 3])),
    scoped: {
        (*model, batch)
        for kind in "ac"
        for model in [(kind, False, None), (kind, True, 1), (kind, True, 2), ("b", None, None)]
        for batch in (8, 16)
    },
    declared_in_a_branch: {
        (kind, size, shuffle)
        for kind, sizes in {"a": [None], "b": [1, 2], "c": [3, 4, 5]}.items()
        for size in sizes
        for shuffle in (False, True)
    },
}


def open_oracle(declare, known, name, kind=memtune.GridSearch, oracle=None):
    """Returns an oracle that knows only the first few hyperparameters, as if `fit` had the rest."""
    everything, hp = keras_tuner.HyperParameters(), keras_tuner.HyperParameters()
    declare(everything)
    hp.merge(everything.space[:known])
    given = {"oracle": oracle(hyperparameters=hp)} if oracle else {"hyperparameters": hp}
    oracle = scoring(None, kind)(project_name=name, **given).oracle
    oracle.verbose = 0
    return oracle


def finish(oracle, trial, declare, as_a_worker=False):
    def send(trial):
        return type(trial).from_proto(trial.to_proto()) if as_a_worker else trial

    trial = send(trial)
    read = declare(trial.hyperparameters)
    oracle.update_trial(trial.trial_id, {"default_objective": 0.0})
    trial.status = "COMPLETED"
    oracle.end_trial(send(trial))
    return read


def one_by_one(oracle, declare):
    trials = itertools.takewhile(
        lambda trial: trial.status == "RUNNING", (oracle.create_trial("0") for _ in range(99))
    )
    return [finish(oracle, trial, declare) for trial in trials]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("declare", GRIDS)
def test_every_combination_runs_once_whatever_the_workers_do(declare, seed):
    chance, known = random.Random(seed), seed % 3
    oracle = open_oracle(declare, known, "grid")
    workers, running, ran = list("wxyz"[: chance.randint(2, 4)]), {}, []
    while workers:
        worker = chance.choice(workers)
        if chance.random() < 0.03:  # The search dies, and resumes.
            oracle.save()
            oracle, running = open_oracle(declare, known, "grid"), {}
        elif worker in running:
            ran.append(finish(oracle, running.pop(worker), declare, as_a_worker=seed % 2))
        elif (trial := oracle.create_trial(worker)).status == "RUNNING":
            running[worker] = trial
        elif trial.status == "STOPPED":
            assert not running
            workers.remove(worker)
        assert len(ran) <= len(GRIDS[declare])
    assert set(ran) == GRIDS[declare]


def unscoped(hp):
    layers = hp.Int("layers", 1, 3)
    return [hp.Choice(f"units_{n}", [4, 8]) for n in range(layers)], hp.Float("x", 0, 1, step=1)


@pytest.mark.parametrize("known", [0, 1, 9])
@pytest.mark.parametrize("declare", [flat, scoped, unscoped])
def test_one_worker_walks_in_keras_tuners_order(declare, known):
    theirs = open_oracle(declare, known, "theirs", keras_tuner.GridSearch)
    assert one_by_one(open_oracle(declare, known, "ours"), declare) == one_by_one(theirs, declare)


def test_a_trial_that_overwrites_its_values_is_not_proposed_again():
    def clamped(hp):
        given = hp.Choice("x", [1, 5, 9])
        hp.values["x"] = min(given, 2)
        return given

    oracle = open_oracle(clamped, 1, "grid")
    assert one_by_one(oracle, clamped) == [1, 5, 9]
    oracle.save()
    assert one_by_one(open_oracle(clamped, 1, "grid"), clamped) == []


def test_a_users_subclass_keeps_its_override_above_the_walk():
    class Mine(keras_tuner.oracles.GridSearchOracle):
        def populate_space(self, trial_id):
            self.asked = trial_id
            return super().populate_space(trial_id)

    oracle = open_oracle(declared_in_a_branch, 1, "grid", memtune.Tuner, Mine)
    ran = one_by_one(oracle, declared_in_a_branch)
    assert (len(ran), set(ran), oracle.asked) == (12, GRIDS[declared_in_a_branch], "0012")

"""A cost of a forward pass holds only for the machine that it was found on."""

import os
import socket
import time

import keras
import pytest

import memtune
from memtune.budget.deployment import Deployment, name_machine
from memtune.core.result import TrialResult
from tests.support import classifier, digits
from tests.tuning.test_deployment import time_once


def build(hp):
    """Each machine is slow at one of the two models."""
    time_once()
    is_slow = hp.Choice("kind", ["a", "b"]) == os.environ["SLOW_KIND"]
    model = classifier(keras.layers.Dense(2))
    predict = model.predict_on_batch
    model.predict_on_batch = lambda x: (time.sleep(0.15 * is_slow), predict(x))[1]
    return model


def test_a_search_on_another_machine_times_its_candidates_again(monkeypatch):
    def search_on(host, slow):
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        monkeypatch.setenv("SLOW_KIND", slow)
        tuner = memtune.GridSearch(build, "loss", max_latency_ms=100, predict=False)
        tuner.search(*digits(8), verbose=0)
        return tuner.memory_table(), tuner.get_best_hyperparameters(2)

    first, _ = search_on("desk", slow="b")
    assert list(first.status) == ["completed", "pruned"]
    same, _ = search_on("desk", slow="a")
    assert list(same.latency_ms) == list(first.latency_ms)
    moved, best = search_on("laptop", slow="a")
    assert list(moved.status) == ["completed", "completed"]
    assert moved.latency_ms[0] >= 150 > moved.latency_ms[1]
    assert moved.score[0] == first.score[0]
    assert [one["kind"] for one in best] == ["b"]


@pytest.mark.parametrize(
    ("machine", "known"),
    [
        (name_machine("jax", "T4", "desk"), [1, 2, 3]),
        (name_machine("jax", "T4", "laptop"), [1, 2, None]),
        (name_machine("jax", "cpu", "desk"), [1, None, None]),
        (name_machine("torch", "T4", "desk"), [1, None, None]),
        (None, [1, None, None]),  # An older project does not say.
    ],
)
def test_each_cost_is_kept_as_long_as_what_it_depends_on(machine, known):
    costs = {"model_mb": 1, "inference_mb": 2, "latency_ms": 3}
    record = TrialResult(**costs, inference_batch_size=1, latency_machine=machine)
    here = Deployment(machine=name_machine("jax", "T4", "desk"))
    assert [here.cost(name, record) for name in costs] == known
    assert [Deployment().cost(name, record) for name in costs] == [1, 2, 3]

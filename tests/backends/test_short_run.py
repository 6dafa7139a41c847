"""The main path in about a minute. `make test-colab` runs it on the versions of Colab."""

import importlib.metadata

import keras
import numpy as np
import pytest
from keras import layers

import memtune
from memtune import backends
from memtune.tools import compiling
from tests.support import classifier, digits, only_on


def build(hp):
    units = hp.Choice("units", [8, 16, 20_000])
    return classifier(layers.Dense(units, "relu"), layers.Dense(units, "relu"))


def test_a_search_prunes_what_cannot_fit_and_its_best_model_has_its_score():
    x, y = digits()
    tuner = memtune.GridSearch(build, "val_loss", max_ram_mb=400)
    tuner.search(x, y, epochs=2, validation_data=(x, y), verbose=0)
    table = tuner.memory_table()
    assert list(table.status) == ["completed", "completed", "pruned"]
    assert table.reason[2] == "predicted"
    assert (table.peak_ram_mb[:2] > 0).all()
    loss, _ = tuner.get_best_models()[0].evaluate(x, y, verbose=0)
    assert loss == pytest.approx(table.score.min(), rel=1e-5)


def train(**budget):
    keras.utils.set_random_seed(0)
    hidden = [layers.Dense(128, "tanh") for _ in range(8)]
    model = keras.Sequential([keras.Input((256, 4)), *hidden, layers.Dense(1)])
    model.compile("sgd", "mse")
    x = np.random.default_rng(0).random((1024, 256, 4), np.float32)
    fit = memtune.fit if budget else keras.Model.fit
    fit(model, x, x[..., :1], batch_size=512, shuffle=False, verbose=0, **budget)
    return model.get_weights()


def test_a_planned_fit_stays_within_half_of_the_plain_peak_and_ends_the_same():
    plain = memtune.run_isolated(train)
    budget = plain.peak_ram_mb / 2
    planned = memtune.run_isolated(lambda: train(max_ram_mb=budget), max_ram_mb=budget)
    for mine, theirs in zip(planned.value, plain.value, strict=True):
        np.testing.assert_allclose(mine, theirs, atol=1e-5)


@only_on("jax")
def test_a_trial_on_jax_with_a_gpu_reports_its_peak(driver, monkeypatch):
    from tests.stand_ins.jax_gpu import StandInJax

    monkeypatch.setattr(backends, "current", StandInJax)
    driver.add_gpu("GPU-a", 8000)
    tuner = memtune.Tuner(lambda hp: classifier(*map(layers.Dense, (1024, 1024))), "loss", 1)
    tuner.search(*digits(), epochs=2, verbose=0)
    [row] = tuner.memory_table().itertuples()
    assert (row.status, row.device) == ("completed", "StandIn"), row.message
    assert row.model_mb < row.peak_gpu_mb < 10 * row.model_mb


@only_on("jax")
def test_compiling_for_another_gpu_is_refused_at_once_on_a_jax_that_cannot(monkeypatch):
    monkeypatch.setattr(compiling, "has_cuda_plugin", lambda: True)
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.7.2")
    with pytest.raises(memtune.MemtuneError, match=r'newer JAX than 0\.7\.2.*method="estimate"'):
        memtune.estimate(classifier, batch_size=8, device="H100", method="compile")

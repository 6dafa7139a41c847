"""The installed libraries have the private names, and each kind of work says so if one is gone."""

import re
import sys
import warnings
from pathlib import Path

import keras
import pytest

import memtune
from memtune.compat import keras_steps, versions
from memtune.errors import MemtuneError
from memtune.tools import doctor, version_checks
from tests.support import classifier, digits, touch

pytestmark = [pytest.mark.every_backend, pytest.mark.oldest]


def refusal(purpose, name):
    return rf"memtune cannot {purpose} with keras {keras.__version__}.*{name}.*Upgrade memtune"


@pytest.fixture
def without_module(monkeypatch):
    versions.require_names.cache_clear()
    return lambda name: monkeypatch.setitem(sys.modules, name, None)


def test_every_check_passes_with_the_installed_versions():
    assert list(version_checks.problems().values()) == [None] * 4


def test_a_search_that_cannot_estimate_warns_once_and_enforces_its_budget(without_module):
    def build(hp):
        held = touch(hp.Choice("mib", [50, 500]))
        model = classifier()
        model.held = lambda: held
        return model

    without_module("keras.src.backend.common.symbolic_scope")
    with warnings.catch_warnings(record=True, action="always") as caught:
        tuner = memtune.GridSearch(build, "loss", max_ram_mb=400)
        tuner.search(*digits(), verbose=0)
        estimate = memtune.estimate(classifier, batch_size=8)
    [warning] = [str(one.message) for one in caught if "memtune cannot" in str(one.message)]
    assert re.match(refusal(versions.ESTIMATING, "symbolic_scope"), warning)
    assert estimate.peak_mb is None
    assert warning.startswith(estimate.reason)
    table = tuner.memory_table()
    assert list(table.status) == ["completed", "pruned"]
    assert table.filter(like="predicted").isna().all(axis=None)


def test_planning_is_refused_if_keras_keeps_a_calls_context_under_another_key(monkeypatch):
    monkeypatch.setattr(keras_steps, "_CALL", "an_earlier_key")
    with pytest.raises(MemtuneError, match=refusal(versions.PLANNING, "an_earlier_key")):
        memtune.fit(classifier(), *digits(), verbose=0)


def test_a_search_that_cannot_copy_a_layer_is_refused_before_any_trial(without_module):
    base = keras.layers.Dense(2)
    without_module("keras.src.utils.tracking")
    with pytest.raises(MemtuneError, match=refusal(versions.COPYING, "tracking")):
        memtune.RandomSearch(lambda hp: classifier(base), "loss", 1).search(*digits(), verbose=0)
    assert list(Path().rglob("trial_*")) == []


def test_a_search_is_refused_if_trials_would_lose_the_dtype_policy(monkeypatch):
    elsewhere = keras.DTypePolicy("mixed_float16")
    monkeypatch.setattr(keras.config, "dtype_policy", lambda: elsewhere)
    with pytest.raises(MemtuneError, match=refusal(versions.RUNNING, "dtype policy")):
        memtune.RandomSearch(lambda hp: classifier(), "loss", 1).search(*digits(), verbose=0)


def test_an_error_of_the_users_own_is_not_blamed_on_a_version():
    class Faulty(keras.Model):
        def call(self, x):
            return self.undefined

    with pytest.raises(AttributeError, match="undefined"), versions.needed_to(versions.PLANNING):
        keras_steps.call(Faulty(), keras.ops.zeros((1, 1)), training=False)


def test_the_doctor_is_ready_without_estimates_but_not_without_runs(monkeypatch, without_module):
    without_module("keras.src.backend.common.symbolic_scope")
    problems = version_checks.problems()
    monkeypatch.setattr(doctor, "_run_checks", lambda _: {"problems": problems, "error": None})
    findings = doctor.examine()
    shown = doctor.in_words(findings)
    assert re.search(rf"no  {versions.ESTIMATING}\n +memtune cannot .*symbolic_scope", shown)
    assert f"yes {versions.COPYING}" in shown
    assert doctor.judge(findings)["ready"]
    problems[versions.RUNNING] = "A name is gone."
    assert doctor.judge(findings)["problems"] == ["A name is gone."]


def test_the_memory_callback_moves_ahead_of_a_logger_and_patches_nothing():
    before, seen = dict(vars(keras.callbacks.CallbackList)), set()
    logger = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: seen.update(logs))
    classifier().fit(*digits(), callbacks=[logger, memtune.MemoryCallback()], verbose=0)
    assert "ram_mb" in seen
    assert vars(keras.callbacks.CallbackList) == before

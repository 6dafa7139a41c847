"""`memtune.fit` plans for a limit that is already in force."""

import keras
import pytest

import memtune
from memtune import backends
from memtune.budget.request import BudgetRequest
from tests.support import MIB, run_cases
from tests.training.models import sequences, wide


def limits(**asked):
    budget = BudgetRequest.parse(**asked).resolve(backends.current(), in_this_process=True)
    return budget.model_bytes // MIB, budget.describe_model_limit()


def test_a_fit_without_a_budget_keeps_to_that_of_its_process():
    def train():
        memtune.fit(wide(depth=2), *sequences(4096), batch_size=4096, verbose=0)

    assert memtune.estimate(lambda: wide(depth=2), batch_size=4096).lower_bound_mb > 400
    assert memtune.run_isolated(train, max_ram_mb=400).peak_ram_mb < 400


def test_the_lower_of_the_two_limits_applies_and_is_named():
    def both():
        return limits(max_ram_mb=900), limits(max_ram_mb=100)

    assert memtune.run_isolated(both, max_gpu_mb=300).value == (
        (300, "the 300 MiB that max_gpu_mb allows"),
        (100, "the 100 MiB that max_ram_mb allows"),
    )
    assert limits()[1].endswith("the machine has")


def test_a_model_that_no_plan_fits_into_a_trials_budget_is_pruned():
    def train(case):
        stack = [keras.Input((512, 4)), keras.layers.Dense(256), keras.layers.BatchNormalization()]
        model = keras.Sequential([*stack, keras.layers.Dense(4)])
        model.compile("adam", "mse")
        memtune.fit(model, sequences()[0], sequences()[0], batch_size=512, verbose=0)

    with pytest.raises(memtune.BudgetError, match=r"No candidate fitted.*does not fit the 150 MiB"):
        run_cases(train, max_ram_mb=150, predict=False)


def test_an_inline_trials_limit_ends_with_it():
    class Reading(memtune.Tuner):
        def run_trial(self, trial, verbose):
            return float(limits()[0])

    tuner = Reading(max_trials=1, max_ram_mb=300, isolation="inline")
    tuner.search(verbose=0)
    assert list(tuner.memory_table().score) == [300]
    assert limits()[0] > 300


@pytest.mark.parametrize(("allocator", "expected"), [(None, 8000), (6000 * MIB, 6000)])
def test_so_does_the_allocators_own_limit(driver, monkeypatch, allocator, expected):
    driver.add_gpu("GPU-a", 8000)
    kind = type(backends.current())
    monkeypatch.setattr(kind, "has_started", lambda self: True)
    monkeypatch.setattr(kind, "visible_gpus", lambda self: None)
    monkeypatch.setattr(kind, "gpu_limits", lambda self: [allocator])
    assert limits()[0] == expected
    for asked, is_enforced in (({}, bool(allocator)), ({"max_ram_mb": 500}, False)):
        budget = BudgetRequest.parse(**asked).resolve(backends.current(), in_this_process=True)
        assert budget.is_enforced == is_enforced
    assert limits(max_gpu_mb=1000) == (1000, "the 1000 MiB that max_gpu_mb allows")

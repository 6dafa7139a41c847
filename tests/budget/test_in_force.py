"""`memtune.fit` plans for a limit that is already in force."""

import keras
import numpy as np
import pytest

import memtune
from memtune import backends
from memtune.budget.request import BudgetRequest
from tests.support import MIB, ROOT, run_script
from tests.training.models import BATCH_SIZE, seeded, sequences, wide


def limits(**asked):
    budget = BudgetRequest.parse(**asked).resolve(backends.current(), in_this_process=True)
    return budget.model_bytes // MIB, budget.describe_model_limit()


def test_a_fit_without_a_budget_keeps_to_that_of_its_process():
    def train(fit):
        model = seeded(wide)
        fit(model, *sequences(BATCH_SIZE), batch_size=BATCH_SIZE, shuffle=False, verbose=0)
        return model.get_weights()

    plain = memtune.run_isolated(train, keras.Model.fit)
    lean = memtune.run_isolated(train, memtune.fit, max_ram_mb=0.6 * plain.peak_ram_mb)
    for mine, theirs in zip(lean.value, plain.value, strict=True):
        np.testing.assert_allclose(mine, theirs, atol=1e-5)


def test_the_lower_of_the_two_limits_applies_and_is_named():
    def both():
        return limits(max_ram_mb=900), limits(max_ram_mb=100)

    assert memtune.run_isolated(both, max_gpu_mb=300).value == (
        (300, "the 300 MiB that max_gpu_mb allows"),
        (100, "the 100 MiB that max_ram_mb allows"),
    )
    assert limits()[1].endswith("the machine has")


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
    monkeypatch.setattr(kind, "visible_gpus", lambda self: None)
    monkeypatch.setattr(kind, "gpu_limits", lambda self: [allocator])
    assert limits()[0] == expected
    assert limits(max_gpu_mb=1000) == (1000, "the 1000 MiB that max_gpu_mb allows")


def test_a_fit_after_configure_is_refused_by_that_limit(driver, stand_in_libraries):
    driver.add_gpu("GPU-a", 8000)
    output = run_script(
        """
        import memtune
        from tests.stand_ins import gpu

        gpu.show_gpus()
        memtune.configure(max_gpu_mb=200)
        from tests.training.models import sequences, wide

        try:
            memtune.fit(wide(statistics=True), *sequences(2048), batch_size=2048, verbose=0)
        except memtune.BudgetError as error:
            print(error)
        """,
        env={
            "PYTHONPATH": str(ROOT),
            "CUDA_VISIBLE_DEVICES": "GPU-a",
            "LD_LIBRARY_PATH": str(stand_in_libraries["nvml.c"].parent),
        },
    )
    assert "does not fit the 200 MiB that TensorFlow's allocator allows" in output

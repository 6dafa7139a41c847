"""What only a real card can show. Run with `pytest -m gpu`."""

import os

import keras
import numpy as np
import pytest

import memtune
from memtune.meters import cards, nvml
from tests.support import MIB, Scripted, observe, run_cases, tuner_for

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def card():
    visible = cards.visible_cards()
    if not visible:
        pytest.skip("no NVIDIA card is visible")
    return visible[0]


def allocate(mib):
    return float(len([keras.ops.full((MIB // 4,), 1.0) for _ in range(mib)]))


def test_400_mib_more_reads_as_400_mib_more(card):
    table = run_cases(allocate, [10, 410], gpus=[0])
    assert table.peak_gpu_mb[1] - table.peak_gpu_mb[0] == pytest.approx(400, rel=0.05)
    assert set(table.device) == {card.name}


@pytest.mark.parametrize("allocation", ["growth", "reserve"])
def test_the_limit_holds(allocation):
    table = run_cases(allocate, [1100, 400], max_gpu_mb=1024, allocation=allocation, gpus=[0])
    assert list(table.reason) == ["over_budget", None]


def test_growth_takes_little_and_reserve_takes_the_limit():
    growth, reserve = (
        run_cases(allocate, [1], max_gpu_mb=2048, allocation=mode, gpus=[0], project_name=mode)
        for mode in ("growth", "reserve")
    )
    if growth.gpu_process_mb.isna().any():
        pytest.skip("the driver does not tell what a process holds")
    assert reserve.gpu_process_mb[0] - growth.gpu_process_mb[0] == pytest.approx(2048, rel=0.1)


def test_the_card_is_as_free_after_a_search_as_before(card):
    before = nvml.free_bytes(card)
    tuner_for(allocate, [1000], gpus=[0]).search(verbose=0)
    assert nvml.free_bytes(card) == pytest.approx(before, abs=64 * MIB)


def test_a_trial_sees_only_the_card_that_it_was_given():
    last = cards.visible_cards()[-1]
    assert observe(lambda: os.environ["CUDA_VISIBLE_DEVICES"], gpus=[last.uuid]) == last.uuid


def test_data_larger_than_the_budget_trains_and_an_oversized_convolution_is_pruned():
    def build(hp):
        convolution = keras.layers.Conv2D(hp.values.get("case", 1), 3)
        layers = [convolution, keras.layers.GlobalMaxPool2D(), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((128, 128, 4)), *layers])
        model.compile("sgd", "mse")
        return model

    x, y = np.ones((4096, 128, 128, 4), np.float32), np.ones(4096, np.float32)
    oracle = Scripted([8, 2048], objective="loss")
    tuner = memtune.Tuner(oracle, build, max_gpu_mb=512, gpus=[0])
    tuner.search(x, y, verbose=0)
    assert list(tuner.memory_table().status) == ["completed", "pruned"]


@pytest.mark.parametrize("jit_compile", [False, True])
def test_trials_share_a_card_and_stay_above_their_lower_bounds(jit_compile):
    def build(hp):
        stack = [keras.layers.Dense(hp.values.get("case", 1), "relu") for _ in range(3)]
        model = keras.Sequential([keras.Input((8,)), *stack, keras.layers.Dense(1)])
        model.compile("adam", "mse", jit_compile=jit_compile)
        return model

    oracle = Scripted([1024, 2048, 16384], objective="loss")
    tuner = memtune.Tuner(oracle, build, max_gpu_mb=1024, gpus=[0], parallel=3)
    tuner.search(np.ones((8192, 8), np.float32), np.ones(8192), batch_size=4096, verbose=0)
    assert list(tuner.memory_table().reason) == [None, None, "predicted"]
    for record in tuner.oracle.memory_records.values():
        assert record.is_pruned or record.least_bytes < record.peak_gpu_bytes

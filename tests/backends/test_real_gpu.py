"""What only a real GPU can show. `make test-gpu` runs it on every backend that is installed."""

import json
import os
import subprocess
import sys
import textwrap

import keras
import numpy as np
import pytest

import memtune
from memtune import backends
from memtune.meters import devices, nvml
from tests.support import BACKEND, MIB, ROOT, Scripted, observe, run_cases, run_script, tuner_for

pytestmark = pytest.mark.gpu

CAN_RESERVE = BACKEND != "torch"


@pytest.fixture(autouse=True)
def gpu():
    visible = devices.visible_gpus()
    if not visible:
        pytest.skip("no NVIDIA GPU is visible")
    return visible[0]


def allocate(mib):
    tensors = [keras.ops.full((MIB // 2,), float(number)) for number in range(mib // 2)]
    return float(sum(keras.ops.convert_to_numpy(one[0]) for one in tensors))


def test_400_mib_more_reads_as_400_mib_more(gpu, start_method):
    table = run_cases(allocate, [10, 410], gpus=[0])
    assert table.peak_gpu_mb[1] - table.peak_gpu_mb[0] == pytest.approx(400, rel=0.03)
    assert set(table.device) == {gpu.name}


@pytest.mark.parametrize("allocation", ["growth", "reserve"][: 1 + CAN_RESERVE])
def test_the_limit_holds(allocation):
    table = run_cases(allocate, [1060, 980], max_gpu_mb=1024, allocation=allocation, gpus=[0])
    assert list(table.reason) == ["over_budget", None]


@pytest.mark.skipif(not CAN_RESERVE, reason="PyTorch reserves nothing")
def test_growth_takes_little_and_reserve_takes_the_limit():
    growth, reserve = (
        run_cases(allocate, [2], max_gpu_mb=2048, allocation=mode, gpus=[0], project_name=mode)
        for mode in ("growth", "reserve")
    )
    if growth.gpu_process_mb.isna().any():
        pytest.skip("the driver does not tell what a process holds")
    assert reserve.gpu_process_mb[0] - growth.gpu_process_mb[0] == pytest.approx(2048, rel=0.1)


@pytest.mark.skipif(not CAN_RESERVE, reason="PyTorch reserves nothing")
def test_large_tensors_that_fit_the_limit_are_not_pruned():
    def hold(count):
        tensors = [keras.ops.full((130, MIB // 4), float(number)) for number in range(count)]
        return float(sum(keras.ops.convert_to_numpy(one[0, 0]) for one in tensors))

    table = run_cases(hold, [1, 3, 4], max_gpu_mb=512, gpus=[0])
    assert list(table.reason) == [None, None, "over_budget"]
    if BACKEND == "tensorflow":
        assert list(table.peak_gpu_mb[:2]) == pytest.approx([130, 390], abs=3)


def test_more_than_the_gpu_has_is_out_of_memory(gpu):
    def ask_for(share):
        rows = int(share * gpu.total_bytes) // (4 * MIB)
        return float(keras.ops.convert_to_numpy(keras.ops.ones((rows, MIB))[0, 0]))

    assert list(run_cases(ask_for, [1.5, 0.01], gpus=[0]).reason) == ["out_of_memory", None]


def test_neither_the_caller_nor_an_ended_trial_holds_the_gpu(gpu):
    pid = observe(lambda: allocate(100) and os.getpid(), gpus=[0])
    assert not {pid, os.getpid()} & nvml.holders(gpu).keys()
    if observe(lambda: allocate(100) and nvml.held_bytes(gpu, [os.getpid()]), gpus=[0]) is None:
        pytest.skip("the driver does not tell what a process holds")


def test_a_trial_sees_only_the_gpu_that_it_was_given():
    last = devices.visible_gpus()[-1]
    assert observe(lambda: os.environ["CUDA_VISIBLE_DEVICES"], gpus=[last.uuid]) == last.uuid


def test_with_no_gpu_chosen_a_trial_runs_on_the_cpu():
    tuner = tuner_for(allocate, [200], gpus=[])
    tuner.search(verbose=0)
    [row] = tuner.memory_table().itertuples()
    assert (row.status, row.device) == ("completed", "cpu")
    assert row.peak_ram_mb > 190


def test_data_larger_than_the_budget_trains_and_an_oversized_convolution_is_pruned():
    def build(hp):
        convolution = keras.layers.Conv2D(hp.values.get("case", 1), 3)
        layers = [convolution, keras.layers.GlobalMaxPool2D(), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((128, 128, 4)), *layers])
        model.compile("sgd", "mse")
        return model

    x, y = np.ones((4096, 128, 128, 4), np.float32), np.ones(4096, np.float32)
    for predict in (True, False):
        oracle = Scripted([8, 2048], objective="loss")
        options = {"max_gpu_mb": 512, "gpus": [0], "predict": predict, "overwrite": True}
        tuner = memtune.Tuner(oracle, build, **options)
        tuner.search(x, y, verbose=0)
        table = tuner.memory_table()
        assert list(table.status) == ["completed", "pruned"], list(table.message)


@pytest.mark.parametrize("jit_compile", [False, True] if BACKEND == "tensorflow" else ["auto"])
def test_trials_share_a_gpu_and_stay_above_their_lower_bounds(jit_compile):
    def build(hp):
        stack = [keras.layers.Dense(hp.values.get("case", 1), "relu") for _ in range(3)]
        model = keras.Sequential([keras.Input((8,)), *stack, keras.layers.Dense(1)])
        model.compile("adam", "mse", jit_compile=jit_compile)
        return model

    oracle = Scripted([1024, 2048, 16384], objective="loss")
    tuner = memtune.Tuner(oracle, build, max_gpu_mb=1024, gpus=[0], parallel=3)
    tuner.search(np.ones((8192, 8), np.float32), np.ones(8192), batch_size=4096, verbose=0)
    table = tuner.memory_table()
    assert list(table.reason) == [None, None, "predicted"], list(table.message)
    for record in tuner.oracle.memory_records.values():
        assert record.is_pruned or record.least_bytes < record.peak_gpu_bytes


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_recurrent_model_stays_above_its_lower_bound(kind):
    def build(hp):
        recurrent = getattr(keras.layers, kind)(256)
        model = keras.Sequential([keras.Input((64, 32)), recurrent, keras.layers.Dense(1)])
        model.compile("adam", "mse")
        return model

    tuner = memtune.Tuner(build, "loss", 1, gpus=[0])
    tuner.search(np.ones((1024, 64, 32), np.float32), np.ones(1024), batch_size=512, verbose=0)
    [record] = tuner.oracle.memory_records.values()
    assert (record.least_bytes or 0) < record.peak_gpu_bytes


def test_inline_peaks_are_each_trials_own_or_unknown_and_the_best_model_loads():
    output = run_script(
        """
        import keras, numpy as np, memtune
        from tests.support import Scripted

        def build(hp):
            units = hp.values.get("case", 1)
            model = keras.Sequential([keras.Input((4096,)), keras.layers.Dense(units)])
            model.compile("sgd", "mse")
            return model

        x, y = np.ones((64, 4096), np.float32), np.ones((64, 1), np.float32)
        tuner = memtune.Tuner(Scripted([16384, 8], objective="loss"), build, isolation="inline")
        tuner.search(x, y, verbose=0)
        model = tuner.get_best_models()[0]
        # A model that is on the GPU here reaches a trial's GPU.
        inner = memtune.Tuner(lambda hp: model, "loss", 1, project_name="inner")
        inner.search(x, y, verbose=0)
        print(*tuner.memory_table().peak_gpu_mb, inner.memory_table().status[0])
        """,
        env={"PYTHONPATH": os.pathsep.join(map(str, [ROOT, *sys.path]))},
    )
    large, small, status = output.split()[-3:]
    assert float(large) > 256
    assert small == "nan" if BACKEND == "jax" else float(small) < 200
    assert status == "completed"


ON_THE_GPU = """
    import keras, memtune

    def allocate(mib):
        tensors = [keras.ops.full((2**19,), float(number)) for number in range(mib // 2)]
        return float(sum(keras.ops.convert_to_numpy(one[0]) for one in tensors))
"""


def test_configure_track_and_release_in_the_users_own_process():
    output = run_script(
        ON_THE_GPU
        + """
    memtune.configure(max_gpu_mb=1024, gpus=[0])
    with memtune.track() as outer:
        with memtune.track() as first:
            allocate(400)
        with memtune.track() as second:
            allocate(100)
    try:
        allocate(1100)
    except Exception as error:
        print("refused")
    released = memtune.release()
    print(outer.peak_gpu_mb, first.peak_gpu_mb, second.peak_gpu_mb or "nan", released.used_gpu_mb)
    """
    )
    refused, *figures = output.split()[-5:]
    outer, first, second, used = map(float, figures)
    assert refused == "refused"
    assert outer == first == pytest.approx(400, rel=0.03)
    assert np.isnan(second) if BACKEND == "jax" else second == pytest.approx(100, abs=6)
    assert used < 10


def test_two_unchanged_scripts_share_a_gpu_each_under_its_limit(tmp_path):
    processes = []
    for mib in (400, 1100):
        script = tmp_path / f"take_{mib}.py"
        script.write_text(textwrap.dedent(ON_THE_GPU).replace(", memtune", "") + f"allocate({mib})")
        command = [sys.executable, "-m", "memtune", "run", "--json", "--max-gpu-mb", "1GB", script]
        processes.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
    within, over = (json.loads(one.communicate()[1].splitlines()[-1]) for one in processes)
    assert (within["exit_code"], over["exit_code"], over["reason"]) == (0, 1, "over_budget")
    assert within["peak_gpu_mb"] == pytest.approx(400, rel=0.03)


def test_the_smallest_budget_is_just_above_what_is_held():
    assert 400 <= memtune.min_budget(allocate, 400) <= 450


def test_a_backend_that_has_lost_the_gpu_is_an_error_and_no_result(monkeypatch):
    class Blind(type(backends.current())):
        def take_gpus(self, gpus):
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
            super().take_gpus(gpus)

    monkeypatch.setattr(backends, "current", Blind)
    with pytest.raises(memtune.MemtuneError, match="can use 0 of the 1 visible GPUs"):
        run_cases(allocate, [2], gpus=[0])

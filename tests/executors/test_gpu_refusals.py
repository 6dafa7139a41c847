"""What comes of a refused allocation: large tensors on the real BFC allocator, and no GPU."""

import os
import random
import shutil
import subprocess
from pathlib import Path

import keras
import pytest
import tensorflow as tf

import memtune
from memtune.budget.limits import Budget
from memtune.cli import script_report
from memtune.cli.self_test import training
from memtune.core.result import Reason, TrialResult
from memtune.executors import diagnosis
from memtune.executors.admission import Admission
from memtune.executors.diagnosis import Evidence, Report
from memtune.meters.gpu import Gpu
from memtune.process.output import Relay
from memtune.process.plain import Failure
from memtune.process.task import Place
from memtune.process.watchdog import Usage
from tests.process.test_out_of_memory import (
    AT_THE_CAP,
    ON_MIG,
    REFUSED,
    RNN,
    TENSOR,
    OutOfMemoryError,
)
from tests.support import MIB, ROOT, Scripted, classifier, digits, run_cases, run_script


@pytest.fixture(scope="module")
def bfc_library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("the stand-in needs a C compiler")
    path = tmp_path_factory.mktemp("stand-in") / "bfc.so"
    source = ROOT / "tests" / "stand_ins" / "bfc.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", path, source, "-ldl"], check=True)
    return path


@pytest.fixture
def gpu(driver, bfc_library, stand_in_libraries, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(stand_in_libraries["nvml.c"].parent))
    monkeypatch.setenv("LD_PRELOAD", str(bfc_library))
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")  # Its CPU kernels crash on a refusal.
    driver.add_gpu("GPU-aaaa", 8192)
    return driver


def hold(count, mib=130):
    """Notes how it was run, and then holds that many large tensors."""
    with open("runs.txt", "a") as file:
        grows = os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
        print(count, "growth" if grows else "reserve", file=file)
    return float(len([tf.raw_ops.Empty(shape=[mib, MIB], dtype=tf.uint8) for _ in range(count)]))


def runs():
    return Path("runs.txt").read_text().splitlines()


@pytest.mark.parametrize("parallel", [1, 2])
def test_a_trial_that_growth_refuses_runs_once_more_with_the_cap_reserved(gpu, parallel, capsys):
    table = run_cases(hold, [1, 2, 3, 4], max_gpu_mb=512, parallel=parallel)
    assert list(table.reason) == [None, None, None, "over_budget"]
    assert list(table.peak_gpu_mb) == pytest.approx([130, 260, 390, 512], abs=0.1)
    expected = ["1 growth", "2 growth", "3 growth", "3 reserve", "4 growth", "4 reserve"]
    assert sorted(runs()) == expected
    assert table.message[3].startswith("Needed more GPU memory than the 512 MiB")
    printed = capsys.readouterr().err
    assert printed.count("runs once more") == 2
    assert "bfc_allocator" not in printed
    assert "MaxInUse" not in printed


def test_a_request_over_the_cap_or_a_reserved_cap_settles_it_in_one_run(gpu):
    def trial(case):
        return hold(*map(int, case.split()))

    grown = run_cases(trial, ["1 600", "1 1"], max_gpu_mb=512)
    reserved = run_cases(hold, [4, 3], max_gpu_mb=512, allocation="reserve", project_name="other")
    assert list(grown.reason) == list(reserved.reason) == ["over_budget", None]
    assert runs() == ["1 growth", "1 growth", "4 reserve", "3 reserve"]


def test_without_a_budget_the_second_run_reserves_the_gpu(gpu, monkeypatch):
    monkeypatch.setenv("STAND_IN_FREE_MIB", "512")
    table = run_cases(hold, [3, 4])
    assert list(table.reason) == [None, "out_of_memory"]
    assert runs() == ["3 growth", "3 reserve", "4 growth", "4 reserve"]


def test_run_isolated_runs_once_more_from_the_same_seeds(gpu, capsys):
    def draw(count):
        hold(count)
        return random.random()

    values = []
    for count in (1, 3):
        random.seed(0)
        result = memtune.run_isolated(draw, count, max_gpu_mb=512)
        values.append((result.value, random.random()))
    assert values[0] == values[1]
    assert result.peak_gpu_mb == pytest.approx(390, abs=0.1)
    assert capsys.readouterr().err.count("The function was refused GPU memory") == 1
    with pytest.raises(memtune.BudgetError, match="Needed more GPU memory than the 512 MiB"):
        memtune.run_isolated(hold, 4, max_gpu_mb=512)


def test_the_smallest_budget_is_what_the_tensors_need(gpu):
    assert 390 < memtune.min_budget(hold, 3) <= 390 * 1.04


def test_the_largest_batch_does_not_depend_on_fragments(gpu):
    def build():
        hold(3, 33)  # Under growth alone, this would be refused whatever the batch.
        return classifier(keras.layers.Dense(256))

    assert memtune.max_batch_size(build, max_gpu_mb=128, training=False) > 10_000


def test_a_second_run_waits_until_its_whole_cap_is_free(driver):
    driver.add_gpu("GPU-aaaa", 4000)
    budget = Budget((Gpu("GPU-aaaa", "StandIn", 4000 * MIB),), (0,), (3000 * MIB,))
    small = TrialResult(predicted_gpu_bytes=100 * MIB, predicted_ram_bytes=MIB)
    admission = Admission(budget, 3, spread=False)
    first = admission.enter(False, False, reserves=False)
    admission.admit({})
    admission.ask(first, small)
    second, reserving = (admission.enter(False, False, reserves) for reserves in (False, True))
    admission.ask(second, small)
    admission.admit({})
    assert [bool(one.promised) for one in (first, second, reserving)] == [True, True, False]
    for ticket in (first, second):
        admission.leave(ticket, TrialResult())
    admission.admit({})
    admission.ask(reserving, small)
    admission.admit({})
    assert reserving.promised[0] == 3600 * MIB


def test_a_recurrent_kernel_that_the_allocator_refused_is_over_budget(gpu):
    def trial(count):
        try:
            return hold(count)
        except tf.errors.ResourceExhaustedError:  # cuDNN's kernels keep that to themselves.
            pass
        raise tf.errors.InternalError(None, None, RNN.format("DoRnnForward"))

    table = run_cases(trial, [4, 5, 6, 3], max_gpu_mb=512)
    assert list(table.reason) == ["over_budget"] * 3 + [None]
    assert "trying to allocate 130.00MiB" in table.message[0]


def test_the_allocators_dump_does_not_hide_that_the_gpu_was_full(gpu, capsys):
    def trial(count):
        os.write(2, f"{REFUSED}\n".encode() * bool(count))
        kept = [tf.fill([size], 1.0) for size in range(1, 64 * count, 64)]
        return hold(1, 600 if kept else 1)

    table = run_cases(trial, [1500, 0], max_gpu_mb=512)
    assert list(table.reason) == ["out_of_memory", None]
    printed = capsys.readouterr().err
    assert "InUse" not in printed
    assert "Chunks of size" not in printed


def test_a_sign_in_the_log_outlasts_any_output_and_any_split_between_reads(capsys):
    relay = Relay()
    log = f"{REFUSED}\n{AT_THE_CAP}\n".encode()
    for start in range(0, len(log), 7):
        relay.write("stderr", log[start : start + 7])
    for _ in range(100):
        relay.write("stderr", b"a line of the user's own\n" * 100)
    assert REFUSED in relay.log
    assert AT_THE_CAP in relay.log
    assert len(relay.log) < 70_000


def judge(error, cap_mib, log="", held_mib=None, reserve=False):
    caps = (cap_mib * MIB,) if cap_mib else ()
    budget = Budget((Gpu("GPU-aaaa", "StandIn", 16384 * MIB),), (0,), caps, reserve)
    usage = Usage(peak_ram_bytes=MIB, gpu_process_bytes=held_mib and held_mib * MIB)
    report = Report(failure=Failure.of(error), gpu_peaks=(260 * MIB,))
    return diagnosis.judge(Place(budget), Evidence(report, usage, 0, log), error)


def test_a_script_that_growth_refused_is_not_said_to_need_more():
    outcome = judge(tf.errors.ResourceExhaustedError(None, None, TENSOR), 512)
    line = script_report.in_words(outcome.result)
    assert "Needed at least 260 MiB, and was refused under the 512 MiB" in line
    assert "can fragment" in line
    assert "reserve" in line
    assert "Needed more" not in line


def test_jax_is_run_again_too():
    error = ValueError(
        "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 136314880 bytes."
    )
    assert judge(error, 512).may_fit_reserved
    assert not judge(error, 128).may_fit_reserved
    assert not judge(error, 512, reserve=True).may_fit_reserved


def test_an_error_that_only_a_hidden_log_could_explain_says_so(monkeypatch):
    error = tf.errors.InternalError(None, None, RNN.format("DoRnnBackward"))
    monkeypatch.setenv("TF_CPP_MIN_LOG_LEVEL", "3")
    assert "TF_CPP_MIN_LOG_LEVEL hides it" in judge(error, 512).result.message
    assert "TF_CPP_MIN_LOG_LEVEL" not in judge(KeyError("units"), 512).result.message


def native(request, free, tensors, allowed="4.00 GiB", cached="20.00 MiB"):
    return OutOfMemoryError(
        f"CUDA out of memory. Tried to allocate {request}. GPU 0 has a total capacity of 16.00 GiB "
        f"of which {free} is free. {f'{allowed} allowed; ' if allowed else ''}Of the allocated "
        f"memory {tensors} is allocated by PyTorch, and {cached} is reserved by PyTorch but "
        "unallocated. If reserved but unallocated memory is large try setting"
    )


def asynchronous(free, tensors):
    return OutOfMemoryError(
        "Allocation on device 0 would exceed allowed memory. (out of memory)\n"
        f"Currently allocated     : {tensors}\nRequested               : 1.00 GiB\n"
        f"Device limit            : 16.00 GiB\nFree (according to CUDA): {free}\n"
        "PyTorch limit (set by user-supplied memory fraction)\n                        : 4.00 GiB"
    )


@pytest.mark.parametrize(
    ("error", "cap_mib", "reason", "crowded"),
    [
        (native("1.00 GiB", "12.00 GiB", "3.50 GiB"), 4096, Reason.OVER_BUDGET, False),
        (native("1.00 GiB", "0 bytes", "3.50 GiB"), 4096, Reason.OVER_BUDGET, False),
        (native("2.00 MiB", "11.50 GiB", "3.98 GiB"), 4096, Reason.OVER_BUDGET, False),
        (native("1.00 GiB", "300.00 MiB", "1.50 GiB"), 4096, Reason.OUT_OF_MEMORY, True),
        (native("1.00 GiB", "300.00 MiB", "1.50 GiB", None), None, Reason.OUT_OF_MEMORY, True),
        (native("1.00 GiB", "0.90 GiB", "14.50 GiB", None), None, Reason.OUT_OF_MEMORY, False),
        (native("20.00 GiB", "1.00 GiB", "1.00 GiB", None), None, Reason.OUT_OF_MEMORY, False),
        (asynchronous("12.00 GiB", "3.50 GiB"), 4096, Reason.OVER_BUDGET, False),
        (asynchronous("0 bytes", "1.50 GiB"), 4096, Reason.OUT_OF_MEMORY, True),
        (RuntimeError(ON_MIG), 4096, Reason.OVER_BUDGET, False),
    ],
)
def test_pytorchs_figures_tell_its_cap_from_a_neighbour_that_nvml_hides(
    error, cap_mib, reason, crowded
):
    outcome = judge(error, cap_mib)
    assert (outcome.result.reason, outcome.result.crowded_out) == (reason, crowded)
    assert not outcome.may_fit_reserved


def test_fragments_of_pytorchs_cache_are_named_with_their_remedy():
    error = native("1.00 GiB", "11.00 GiB", "2.00 GiB", cached="1.50 GiB")
    assert (
        "1536 MiB in unused fragments. It may fit with PYTORCH" in judge(error, 4096).result.message
    )


@pytest.mark.parametrize(("peak_mib", "said"), [(300.4, "300 MiB"), (100.2, "100 MiB")])
def test_a_run_over_its_host_budget_has_one_figure_for_its_peak(peak_mib, said):
    usage = Usage(peak_ram_bytes=int(peak_mib * MIB), breach=Reason.OVER_BUDGET)
    record = diagnosis.judge(Place(Budget(ram_bytes=100 * MIB)), Evidence(None, usage), None).result
    assert f"Ended on reaching {said} of host memory" in record.message
    assert ("just more than the 100 MiB" in record.message) == (peak_mib < 101)


def with_xla(hp):
    """256 rows of it take 128 MiB for each activation of 131,072 units."""
    wide = keras.layers.Dense(hp.values.get("case", 8), "relu")
    return classifier(wide, keras.layers.Dense(8), jit_compile=True)


def search_with_xla(build, cases, **options):
    tuner = memtune.Tuner(Scripted(cases, objective="loss"), build, overwrite=True, **options)
    tuner.search(*digits(512), batch_size=256, verbose=0)
    return tuner


@pytest.mark.parametrize("allocation", ["growth", "reserve"])
def test_a_trial_whose_autotuning_is_refused_trains_without_it(gpu, allocation, capsys):
    def build(hp):
        if hp.values.get("case") and "xla_gpu_autotune_level='0'" not in os.environ["XLA_FLAGS"]:
            text = "Out of memory while trying to allocate 900000000 bytes."
            raise tf.errors.ResourceExhaustedError(None, None, text)
        return with_xla(hp)

    table = search_with_xla(build, [8], max_gpu_mb=512, allocation=allocation).memory_table()
    assert list(table.status) == ["completed"]
    assert table.peak_gpu_mb[0] < 5
    assert capsys.readouterr().err.count("without autotuning") == 1


def test_the_smallest_budget_holds_with_autotuning(gpu):
    def train():
        hold(1 if "xla_gpu_autotune_level='0'" in os.environ["XLA_FLAGS"] else 3)

    assert memtune.min_budget(train) > 390


def search_with_scratch(**options):
    """Its first step borrows 300 MiB."""
    sizes = [75]

    class Tuning(keras.layers.Layer):
        def call(self, x):
            tf.py_function(lambda: tf.ones([sizes.pop() if sizes else 0, MIB]), [], tf.float32)
            return x

        def compute_output_shape(self, shape):
            return shape

    tuner = memtune.Tuner(
        Scripted([0], objective="loss"), lambda hp: classifier(Tuning()), **options
    )
    tuner.search(*digits(), verbose=0)
    [row] = tuner.memory_table().itertuples()
    return f"{row.status} {row.peak_gpu_mb:.0f}"


def test_scratch_memory_is_not_in_the_table_and_prunes_no_inline_trial(gpu):
    assert search_with_scratch(max_gpu_mb=512) == "completed 0"
    source = """
        from tests.executors.test_gpu_refusals import search_with_scratch
        from tests.stand_ins.gpu import show_gpus

        show_gpus()
        print(search_with_scratch(isolation="inline", max_gpu_mb=100, overwrite=True))
    """
    env = {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "GPU-aaaa"}
    assert run_script(source, env=env).endswith("completed 0\n")


def test_the_compiler_settles_a_doubtful_candidate_and_is_spared_a_clear_one(gpu):
    [record] = search_with_xla(with_xla, [131_072]).oracle.memory_records.values()
    need = record.peak_gpu_bytes / MIB
    assert record.least_bytes < 0.2 * record.peak_gpu_bytes
    for share, reason in ((1 / 1.1, "predicted"), (1.05, None)):
        tuner = search_with_xla(with_xla, [131_072, 8], max_gpu_mb=share * need)
        assert list(tuner.memory_table().reason) == [reason, None]


@pytest.mark.parametrize(
    "check",
    [
        training.search_keeps_to_its_budget,
        training.plan_matches_the_peak,
        training.too_large_a_model_trains,
        training.stages_are_recomputed,
        training.the_optimizer_is_offloaded,
        training.logits_run_in_chunks,
    ],
)
def test_the_self_tests_training_passes_on_the_stand_in(gpu, check, monkeypatch):
    def train_for_two_steps(*args):
        """It runs in another process, where `training` is as it was imported."""
        training._STEPS = 2
        return training._train(*args)

    monkeypatch.setattr(training, "_train", train_for_two_steps)
    monkeypatch.setattr(training, "_STEPS", 2)
    passed, seen = check()
    assert passed, seen

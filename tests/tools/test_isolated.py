"""`run_isolated`, `min_budget` and `configure`."""

import dataclasses
import os
import re
import time

import keras
import numpy as np
import pytest

import memtune
from memtune.budget.preflight import doubts_about_share
from memtune.budget.request import BudgetRequest
from memtune.core import clock
from tests.basics import jumping_clock
from tests.support import MIB, ROOT, classifier, digits, run_script, touch


@dataclasses.dataclass
class Scores:
    pid: int
    values: object


def test_a_value_comes_back_with_a_known_400_mib():
    def work(mib):
        touch(mib)
        return Scores(os.getpid(), keras.ops.arange(3))

    result = memtune.run_isolated(work, 400)
    assert result.peak_ram_mb == pytest.approx(400, rel=0.03)
    assert result.peak_gpu_mb is None
    assert result.value.pid != os.getpid()
    assert isinstance(result.value, Scores)
    assert type(result.value.values) is np.ndarray


def test_each_call_draws_its_own_random_numbers_from_the_callers_seed():
    def draws():
        keras.utils.set_random_seed(1)
        return [memtune.run_isolated(lambda: np.random.rand()).value for _ in range(2)]

    first = draws()
    assert first[0] != first[1]
    assert draws() == first


@pytest.mark.parametrize(
    ("function", "options", "kind", "message"),
    [
        (lambda: touch(900), {"max_ram_mb": 200}, memtune.BudgetError, "200 MiB that max_ram_mb"),
        (lambda: touch(900), {"max_gpu_mb": 200}, memtune.BudgetError, "200 MiB that max_gpu_mb"),
        (lambda: time.sleep(60), {"timeout": 0.3}, TimeoutError, "time limit of 0.3 s"),
        (lambda: os._exit(7), {}, memtune.MemtuneError, "exited with code 7"),
        (classifier, {}, memtune.MemtuneError, "Sequential.*save a model to a file"),
        (
            lambda: classifier().fit(*digits(), verbose=0),
            {},
            memtune.MemtuneError,
            r"its \.history",
        ),
        (3, {}, ValueError, "fn takes a function"),
        (print, {"timeout": -1}, ValueError, "timeout takes"),
    ],
)
def test_each_way_to_fail_has_its_error(function, options, kind, message):
    with pytest.raises(kind, match=message) as caught:
        memtune.run_isolated(function, **options)
    assert isinstance(caught.value, memtune.MemtuneError)


@pytest.mark.parametrize("call", [memtune.run_isolated, memtune.min_budget])
def test_the_functions_own_error_keeps_its_type_and_traceback(call):
    with pytest.raises(KeyError) as caught:
        call(lambda: {}["missing"])
    assert '{}["missing"]' in str(caught.value.__cause__)


def test_the_smallest_host_budget_takes_few_runs(tmp_path):
    def work(mib):
        with open(tmp_path / "runs", "a") as file:
            file.write(".")
        touch(mib)

    assert memtune.min_budget(work, 300, memory="ram") == pytest.approx(308, abs=10)
    assert len((tmp_path / "runs").read_text()) <= 5


def test_the_smallest_budgets_runs_are_shown_unless_silenced(capsys):
    least = memtune.min_budget(touch, 100)
    shown = capsys.readouterr().err
    assert re.search(r"Its peak was 10\d MiB", shown)
    assert f"{least} MiB is enough" in shown
    assert "MiB is too little" in shown
    memtune.min_budget(touch, 100, verbose=0)
    assert capsys.readouterr() == ("", "")


def test_out_of_time_the_smallest_budget_so_far_is_returned(tmp_path, monkeypatch):
    def work():
        if (tmp_path / "ran").exists():
            time.sleep(600)
        touch(100)
        (tmp_path / "ran").touch()

    monkeypatch.setattr(clock, "time", jumping_clock(599.5, when=(tmp_path / "ran").exists))
    with pytest.warns(UserWarning, match="search_timeout of 600 s.*less may do"):
        assert 100 <= memtune.min_budget(work, search_timeout="10m") <= 110


def test_out_of_time_with_no_budget_known_is_an_error():
    with pytest.raises(TimeoutError, match=r"search_timeout of 0\.5 s, before the function had"):
        memtune.min_budget(time.sleep, 600, search_timeout=0.5)
    with pytest.raises(TimeoutError, match=r"time limit of 0\.3 s"):
        memtune.min_budget(time.sleep, 600, timeout=0.3, search_timeout="1h")


def test_a_function_gets_the_gpus_that_are_named(driver, tmp_path):
    def note_gpus():
        touch(20)
        with open(tmp_path / "seen", "a") as file:
            print(repr(os.environ["CUDA_VISIBLE_DEVICES"]), file=file)
        return os.environ["CUDA_VISIBLE_DEVICES"]

    driver.add_gpu("GPU-a", 8192)
    driver.add_gpu("GPU-b", 8192)
    assert memtune.run_isolated(note_gpus, gpus=[1]).value == "GPU-b"
    (tmp_path / "seen").unlink()
    assert 20 <= memtune.min_budget(note_gpus, gpus=[]) <= 30
    assert set((tmp_path / "seen").read_text().split()) == {"''"}


def test_the_smallest_gpu_budget_can_be_far_below_the_peak(driver):
    def borrow():
        limit = int(os.environ.get("TF_CPU_BFC_MEM_LIMIT_IN_MB", 4096))
        if limit < 100:  # The allocator itself would take ten seconds to refuse.
            raise RuntimeError("Exception encountered: OOM when allocating tensor")
        keras.ops.zeros((min(limit // 4, 512) * MIB // 4,))

    driver.add_gpu("GPU-a", 8192)
    assert memtune.run_isolated(borrow).peak_gpu_mb >= 512
    assert 100 <= memtune.min_budget(borrow) <= 105


def test_configure_too_late_says_what_to_move():
    keras.ops.zeros(1)
    with pytest.raises(memtune.MemtuneError, match=r"too late.*Move the call above"):
        memtune.configure(1024)
    with pytest.raises(ValueError, match='"46%"'):
        memtune.configure(0.46)


def test_configure_limits_the_process_and_its_fits_and_may_be_repeated(driver, stand_in_libraries):
    driver.add_gpu("GPU-a", 1000)
    output = run_script(
        """
        import os, keras, memtune
        from tests.stand_ins import gpu

        gpu.show_gpus()
        for _ in range(2):
            memtune.configure("25%", "reserve")
        print(os.environ["TF_CPU_BFC_MEM_LIMIT_IN_MB"], os.environ["TF_FORCE_GPU_ALLOW_GROWTH"])
        try:
            memtune.configure("50%")
        except memtune.MemtuneError as error:
            print(error)

        from tests.training.models import sequences, wide

        try:
            memtune.fit(wide(True, depth=2), *sequences(2048), batch_size=2048, verbose=0)
        except memtune.BudgetError as error:
            print(error)
        """,
        env={
            "PYTHONPATH": str(ROOT),
            "CUDA_VISIBLE_DEVICES": "GPU-a",
            "LD_LIBRARY_PATH": str(stand_in_libraries["nvml.c"].parent),
        },
    )
    assert "250 false\nconfigure() has been called with other arguments" in output
    assert "no room for 4 processes" in output
    assert "does not fit the 250 MiB that max_gpu_mb allows" in output


@pytest.mark.parametrize(
    ("size", "taken", "doubt"),
    [
        ("46%", 0, None),
        ("2%", 0, None),
        ("100%", 0, 'no room for a process.*"93%"'),
        ("50%", 0, 'no room for 2 processes.*"43%"'),
        ("46%", 9000, "free for a limit.*Process 1 holds 9000 MiB"),
    ],
)
def test_a_share_that_leaves_no_room_for_a_context_is_doubted(driver, size, taken, doubt):
    driver.add_gpu("GPU-a", 16384)
    driver.hold(taken, pid=1)
    request = BudgetRequest.parse(max_gpu_mb=size)
    doubts = list(doubts_about_share(request.resolve(None), request.max_gpu))
    assert len(doubts) == bool(doubt)
    assert not doubt or re.search(doubt, doubts[0])

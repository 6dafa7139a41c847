"""Whatever happens to a process, the search goes on or can be resumed, and nothing stays behind."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from memtune.process import output
from tests.support import is_alive, run_cases, start_script, wait_until


def die(how):
    print("about to", how)
    if how == "segfault":
        ctypes.string_at(0)
    elif how == "abort":
        os.abort()
    elif how == "exit":
        os._exit(3)
    elif how == "be killed":
        os.kill(os.getpid(), signal.SIGKILL)
    elif how == "hang":
        ctypes.PyDLL(None).sleep(600)  # With the GIL held.
    return 0.0


@pytest.mark.parametrize(
    ("how", "reason", "message"),
    [
        ("segfault", "crashed", "ended by SIGSEGV"),
        ("abort", "crashed", "ended by SIGABRT"),
        ("exit", "crashed", "exited with code 3"),
        ("be killed", "crashed", "ended by SIGKILL"),
        ("hang", "timeout", "time limit of 1.5 s"),
    ],
)
def test_a_trial_that_dies_is_recorded_and_the_search_goes_on(how, reason, message):
    dead, alive = run_cases(die, [how, "finish"], trial_timeout=1.5, max_ram_mb=100).itertuples()
    assert (dead.status, dead.reason, alive.status) == ("failed", reason, "completed")
    assert message in dead.message
    assert f"about to {how}" in dead.message


def test_so_it_is_without_a_fork_server(monkeypatch):
    monkeypatch.setenv("MEMTUNE_START_METHOD", "spawn")
    table = run_cases(die, ["segfault"])
    assert "ended by SIGSEGV" in table.message[0]
    assert "in die" in table.message[0]


def test_an_abort_that_says_it_is_for_memory_is_pruned():
    def trial(case):
        if case:
            ctypes.CDLL("libstdc++.so.6")._Znwm(ctypes.c_size_t(2**60))  # operator new
        return 0.0

    row = run_cases(trial, [1, 0]).iloc[0]
    assert (row.status, row.reason) == ("pruned", "out_of_memory")
    assert "std::bad_alloc" in row.message


def test_the_search_goes_on_if_the_fork_server_dies():
    def trial(case):
        if case == 0:
            os.kill(os.getppid(), signal.SIGKILL)
        return float(case)

    assert list(run_cases(trial, [0, 1]).score) == [0, 1]


def test_a_library_that_starts_the_backend_on_import_does_not_spoil_the_fork_server(monkeypatch):
    Path("site-packages").mkdir()
    Path("site-packages/eager_library.py").write_text(
        "import tensorflow as tf\nONE = tf.ones(1)\ndef two(_): return float(sum(ONE + ONE))"
    )
    monkeypatch.syspath_prepend("site-packages")
    monkeypatch.setattr("memtune.process.launcher._launchers", {})
    assert list(run_cases(__import__("eager_library").two, [0, 1]).score) == [2, 2]


@pytest.mark.parametrize("ending", ["finish", "segfault", "hang"])
def test_what_a_trial_started_ends_with_it(ending):
    def trial(how):
        children = [subprocess.Popen(["sleep", "600"], start_new_session=new) for new in (0, 1)]
        Path("pids").write_text(" ".join(str(child.pid) for child in children))
        time.sleep(0.2)
        return die(how)

    run_cases(trial, [ending], trial_timeout=1)
    wait_until(lambda: not any(is_alive(int(pid)) for pid in Path("pids").read_text().split()), 5)


STUCK = """
    import ctypes, os, pathlib, subprocess, sys
    import keras, memtune, numpy as np

    class Stuck(memtune.Tuner):
        def run_trial(self, trial, x):
            if trial.trial_id == sys.argv[1] and not os.path.exists("stuck"):
                model = keras.Sequential([keras.layers.Dense(1)])
                model.compile("sgd", "mse")
                model.fit(x[:8], x[:8], verbose=0)
                subprocess.Popen(["sleep", "600"])
                pathlib.Path("stuck").touch()
                ctypes.PyDLL(None).sleep(600)
            return trial.hyperparameters.Float("x", 0, 1)

    tuner = Stuck(max_trials=3)
    try:
        tuner.search(np.ones((1_000_000, 1)))
    except KeyboardInterrupt:
        pathlib.Path("stopped").write_text(" ".join(tuner.memory_table().status))
        sys.stdin.readline()
        tuner.search(np.ones((1_000_000, 1)))
    print("ended:", *tuner.memory_table().status)
"""


@pytest.fixture
def stuck_search(request, tmp_path):
    """A search that is stuck in the given trial, its processes, and a check of its files."""
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    shared_memory = set(os.listdir("/dev/shm"))
    options = {"stdin": subprocess.PIPE, "start_new_session": True}
    with start_script(STUCK, request.param, env={"TMPDIR": str(temporary)}, **options) as caller:
        wait_until(Path("stuck").exists, 120)
        family = psutil.Process(caller.pid).children(recursive=True)
        assert len(family) >= 2
        yield caller, family
        caller.kill()
    assert os.listdir(temporary) == []
    assert set(os.listdir("/dev/shm")) <= shared_memory


@pytest.mark.parametrize("stuck_search", ["1"], indirect=True)
def test_ctrl_c_stops_within_two_seconds_and_the_same_tuner_resumes(stuck_search):
    caller, family = stuck_search
    os.killpg(caller.pid, signal.SIGINT)
    wait_until(lambda: Path("stopped").exists() and not any(is_alive(p.pid) for p in family), 2)
    output, _ = caller.communicate("\n")
    assert Path("stopped").read_text() == "completed interrupted"
    assert "ended: completed completed completed" in output


@pytest.mark.parametrize("stuck_search", ["0"], indirect=True)
def test_nothing_outlives_a_caller_that_is_killed(start_method, stuck_search):
    caller, family = stuck_search
    caller.kill()
    wait_until(lambda: not any(is_alive(process.pid) for process in family), 5)


def test_off_linux_a_thread_ends_a_trial_whose_caller_has_gone():
    far_end, near_end = os.pipe()
    source = (
        "import sys, time; from memtune.process import lifeline; sys.platform = 'darwin';"
        f"lifeline.end_with_caller({far_end}); print(flush=True); time.sleep(600)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", source], pass_fds=[far_end], stdout=subprocess.PIPE
    ) as trial:
        trial.stdout.readline()
        os.close(near_end)
        assert trial.wait(10) == -signal.SIGKILL
    os.close(far_end)


def test_a_search_leaks_no_descriptors():
    run_cases(die, ["finish"], project_name="warm")
    before = psutil.Process().num_fds()
    run_cases(die, ["finish", "segfault", "finish"])
    wait_until(lambda: psutil.Process().num_fds() <= before, 5)


def test_a_line_that_arrives_in_pieces_stays_whole_in_the_last_output():
    relay = output.Relay()
    relay.write("stderr", output._START.encode())
    for stream, text in [("stdout", "about to"), ("stderr", "Fatal\n"), ("stdout", " crash\nend")]:
        relay.write(stream, text.encode())
    assert relay.last_lines() == "Fatal\nabout to crash\nend"

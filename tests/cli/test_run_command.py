"""`memtune run`."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from memtune.cli import main
from tests.support import ROOT, is_alive, wait_until


def start(source, *options, arguments=(), **popen):
    Path("script.py").write_text(textwrap.dedent(source))
    command = [sys.executable, "-m", "memtune", "run", *options, "script.py", *arguments]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, text=True, **pipes, **popen)


def run(source, *options, text="", **more):
    process = start(source, "--json", *options, **more)
    output, errors = process.communicate(text)
    figures = json.loads(errors.splitlines()[-1])
    assert figures["exit_code"] == process.returncode
    return figures, output, errors


def test_a_script_cannot_tell_and_its_exit_code_is_passed_on():
    Path("sibling.py").write_text("NAME = 'sibling'")
    source = """
        import multiprocessing, sys, sibling

        def double(x):
            return 2 * x

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                doubled = pool.map(double, [2])
            print(sys.argv, sibling.NAME, input(), doubled, "keras" in sys.modules)
            sys.exit(3)
    """
    arguments = ["--", "--max-ram-mb", "$(x) y", "--help"]
    figures, output, _ = run(source, arguments=arguments, text="typed\n")
    assert output == f"{['script.py', *arguments]} sibling typed [4] False\n"
    assert (figures["exit_code"], figures["reason"]) == (3, None)


def test_the_peak_leaves_out_the_backend_but_not_what_came_before_it():
    source = """
        before = b"x" * 200 * 2**20
        import keras
        keras.ops.zeros(1)
        after = b"x" * 200 * 2**20
    """
    figures, _, _ = run(source, "--max-ram-mb", "450")
    assert figures["peak_ram_mb"] == pytest.approx(400, rel=0.05)
    assert figures["exit_code"] == 0


def test_a_script_over_the_budget_is_stopped_and_told_so():
    process = start("held = [b'x' * 2**20 for _ in range(2000)]; input()", "--max-gpu-mb", "0.2GB")
    assert process.wait() == 137
    errors = process.communicate()[1]
    assert "No GPU" in errors
    assert "max_gpu_mb" not in errors
    last = errors.splitlines()[-1]
    assert "more than the 205 MiB that --max-gpu-mb allows" in last
    assert len(re.findall(r"\d+ MiB", last)) == 2


def test_a_gpu_that_cannot_be_used_gets_a_remedy_that_the_command_has(driver, stand_in_libraries):
    driver.add_gpu("GPU-a", 8000)
    env = {**os.environ, "LD_LIBRARY_PATH": str(stand_in_libraries["nvml.c"].parent)}
    source = "import keras; keras.ops.zeros(1)"
    _, _, errors = run(source, "--max-gpu-mb", "100%", env={**env, "KERAS_BACKEND": "tensorflow"})
    assert "max_gpu_mb" not in errors
    assert "Try --max-gpu-mb=" in errors
    assert 'instead, set CUDA_VISIBLE_DEVICES=""' in errors


@pytest.mark.parametrize("name", ["project.train", "project"])
def test_a_module_runs_as_under_python(name):
    source = """
        import atexit, pickle, sys
        from . import NAME

        class Own: ...

        print(NAME, __name__, __spec__.name, __package__, __file__, sys.argv, sys.path[0])
        atexit.register(lambda: print(len(pickle.dumps(Own()))))
        sys.exit(3)
    """
    Path("project").mkdir()
    Path("project/__init__.py").write_text("import sys; NAME = sys.argv[0]")
    for file in ("train.py", "__main__.py"):
        Path("project", file).write_text(textwrap.dedent(source))
    plain, ours = (
        subprocess.run(
            [sys.executable, *command, "-m", name, "--json", "-m"], capture_output=True, text=True
        )
        for command in ([], ["-m", "memtune", "run", "--max-ram-mb", "500"])
    )
    assert (ours.returncode, ours.stdout) == (3, plain.stdout)
    assert "peak RAM" in ours.stderr


def test_a_traceback_is_the_scripts_own():
    figures, _, errors = run("def fail():\n    1 / 0\nfail()")
    assert (figures["exit_code"], figures["reason"]) == (1, "error")
    assert errors.count("File ") == errors.count("script.py") == 2


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 5), (signal.SIGTERM, 143), (signal.SIGUSR1, 138)]
)
def test_signals_reach_the_script(number, code):
    source = """
        import pathlib, signal, sys, time
        signal.signal(signal.SIGINT, lambda *_: sys.exit(5))
        pathlib.Path("ready").touch()
        time.sleep(60)
    """
    process = start(source, start_new_session=True)
    wait_until(Path("ready").exists)
    (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
    assert "peak RAM" in process.communicate()[1]
    assert process.returncode == code


def test_a_script_does_not_outlive_the_command():
    process = start("import os, time; print(os.getpid(), flush=True); time.sleep(60)")
    pid = int(process.stdout.readline())
    process.kill()
    wait_until(lambda: not is_alive(pid), 5)
    process.communicate()


@pytest.mark.parametrize(
    ("own", "limit", "allocation"), [(100, 100, "growth"), (900, 200, "reserve")]
)
def test_the_limit_is_set_on_the_gpu_that_the_script_chooses(
    driver, stand_in_libraries, own, limit, allocation
):
    driver.add_gpu("GPU-a", 1000)
    driver.add_gpu("GPU-b", 2000)
    source = """
        import os
        os.environ["CUDA_VISIBLE_DEVICES"] = "GPU-b"
        import keras
        from tests.stand_ins import gpu

        gpu.show_gpus()
        os.environ["TF_CPU_BFC_MEM_LIMIT_IN_MB"] = os.environ["OWN_LIMIT"]  # As tf.config would.
        keras.ops.zeros((2**24,))
        print(os.environ["TF_CPU_BFC_MEM_LIMIT_IN_MB"], os.environ["TF_FORCE_GPU_ALLOW_GROWTH"])
    """
    library = stand_in_libraries["nvml.c"].parent
    env = {
        **os.environ,
        "OWN_LIMIT": str(own),
        "PYTHONPATH": str(ROOT),
        "LD_LIBRARY_PATH": str(library),
    }
    figures, output, _ = run(source, "--max-gpu-mb", "10%", "--allocation", allocation, env=env)
    assert output.split() == [str(limit), "true" if allocation == "growth" else "false"]
    assert figures["peak_gpu_mb"] == pytest.approx(64, abs=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "none was given"),
        (["python", "train.py"], "there is no file python"),
        (["--max-ram-mb", "lots", __file__], "--max-ram-mb takes"),
        (["--allocation", "reserve", __file__], "Set --max-gpu-mb, or use --allocation growth."),
        (["-m"], "none was given"),
        (["-m", "absent.train"], "there is no absent.train."),
        (["-m", "json"], "there is no json.__main__."),
        (["-m", __file__], "To run a file, leave -m out."),
    ],
)
def test_a_mistake_gets_a_message(arguments, message, capsys):
    assert main(["run", *arguments]) == 2
    assert message in capsys.readouterr().err

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import keras
import pytest

import memtune
from memtune.cli import main
from tests.support import classifier


def test_the_demo_prunes_some_candidates_and_ends_in_a_good_model():
    done = subprocess.run([sys.executable, "-m", "memtune", "demo"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"8 completed, [1-9]\d* pruned", done.stdout)
    assert float(re.search(r"unseen digits: ([\d.]+)%", done.stdout)[1]) > 93
    assert "Warning" not in done.stderr
    assert os.listdir() == []


def test_a_users_mistake_gets_a_message_and_no_traceback(capsys):
    assert main(["demo", "--max-gpu-mb", "4 gigs"]) == 2
    assert capsys.readouterr().err.startswith("memtune: max_gpu_mb takes")


def test_the_version_is_shown():
    command = [sys.executable, "-m", "memtune", "--version"]
    assert subprocess.check_output(command, text=True) == f"memtune {memtune.__version__}\n"


@pytest.mark.parametrize("command", ["table", "report", "run", "estimate", "doctor", "demo"])
def test_each_command_has_help_and_a_version(command, capsys):
    for flag, text in (("--help", f"usage: memtune {command}"), ("--version", memtune.__version__)):
        with pytest.raises(SystemExit, match="0"):
            main([command, flag])
        assert text in capsys.readouterr().out


def test_a_saved_models_estimate_is_that_of_its_function(capsys):
    def build():
        return classifier(keras.layers.Dense(1024), keras.layers.Dense(1024), optimizer="adam")

    build().save("model.keras")
    assert main(["estimate", "model.keras", "--batch-size", "4096", "--json"]) == 0
    figures, direct = json.loads(capsys.readouterr().out), memtune.estimate(build, batch_size=4096)
    assert figures["peak_mb"] == pytest.approx(direct.peak_mb, rel=0.1)
    assert figures["breakdown"]["optimizer state"] == direct.breakdown["optimizer state"]
    assert main(["estimate", "model.keras", "--batch-size", "8", "--inference"]) == 0
    assert "Layers that cost most" in capsys.readouterr().out


def test_a_file_that_cannot_be_estimated_safely_gets_a_message(capsys):
    classifier(keras.layers.Lambda(lambda x: x)).save("code.keras")
    keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]).save("bare.keras")
    Path("junk.keras").write_text("junk")
    Path("old.h5").touch()
    for name, code, message in [
        ("code.keras", 1, "in safe mode"),
        ("junk.keras", 1, "cannot load junk.keras"),
        ("bare.keras", 2, "--inference"),
        ("old.h5", 2, "takes a .keras file"),
        ("absent.keras", 2, "does not exist"),
    ]:
        assert main(["estimate", name, "--batch-size", "8"]) == code
        assert message in capsys.readouterr().err


def test_the_doctor_names_each_card_and_who_holds_it(driver, capsys):
    driver.add_card("GPU-a", 8192)
    driver.hold(700, os.getpid())
    assert main(["doctor"]) == 0
    shown = capsys.readouterr().out
    assert "0: StandIn, 7492 MiB free of 8192 MiB" in shown
    assert f"process {os.getpid()} holds 700 MiB" in shown
    assert "yes free GPU memory" in shown
    main(["doctor", "--json"])
    assert json.loads(capsys.readouterr().out)["versions"]["keras"] == keras.__version__


def test_the_self_test_fails_where_a_card_is_visible_and_of_no_use(
    driver, stand_in_libraries, monkeypatch, capsys
):
    driver.add_card("GPU-a", 8192)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(stand_in_libraries["nvml.c"].parent))
    monkeypatch.setattr(memtune.backends, "installed", lambda: ["tensorflow"])
    assert main(["doctor", "--self-test"]) == 1
    assert "FAILED  tensorflow: the GPU limit holds (DeviceError" in capsys.readouterr().out

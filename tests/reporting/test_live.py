"""The live view, off a terminal, on one, and in a notebook."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, needs, touch, wait_until
from tests.tuning.curves import Curves, tuner_of

SEARCH = """
import sys, time
from pathlib import Path
from tests.tuning.curves import Curves, tuner_of

def seconds(level, epoch):
    while (level, epoch) == (0.9, 2) and not Path("go on").exists():
        time.sleep(0.1)
    return 0

tuner = tuner_of(
    [0.8, 0.2, 0.9], Curves(seconds=seconds), stop_early=True, max_ram_mb=900, search_timeout="2h",
    project_name="[red]<b>", live={live},
)
tuner.search(epochs=4)
"""
TERMINAL = {"TERM": "xterm", "COLUMNS": "120", "PYTHONPATH": str(ROOT)}
WAITING = (
    r"\[red\]<b>: 1 completed, 1 stopped, 1 running. Time left: 2.0h.*"
    r"The best is trial 0000: val_quality 0.75, with case=0.8.*0002 +2 +0.675 +\d+ of 900 +case=0.9"
)


def on_terminal(*command):
    """Runs a command until it shows the waiting trial, lets that go on, and returns all it drew."""
    near, far = pytest.importorskip("pty").openpty()
    drawn = b""
    with subprocess.Popen(command, stdout=far, env={**os.environ, **TERMINAL}) as process:
        os.close(far)
        with open(near, "rb", buffering=0) as terminal, pytest.raises(OSError):  # noqa: PT011, PT012
            while True:
                drawn += terminal.read(2**16)
                if re.search(WAITING, drawn.decode(errors="replace"), re.DOTALL):
                    Path("go on").touch()
    assert process.returncode == 0
    return drawn.decode()


def test_in_a_terminal_one_screen_updates_in_place():
    drawn = on_terminal(sys.executable, "-c", SEARCH.format(live=True))
    assert "\x1b[1A" in drawn  # The cursor goes back up.
    assert "Epoch 1/4" not in drawn
    assert "2 completed, 1 stopped. No search is running." in drawn


def test_watch_follows_a_search_from_another_process_until_it_ends():
    command = [sys.executable, "-c", SEARCH.format(live=False)]
    with subprocess.Popen(command, env={**os.environ, **TERMINAL}, stdout=subprocess.DEVNULL):
        try:
            wait_until(lambda: list(Path().glob("*/trial_0000")))
            drawn = on_terminal(sys.executable, "-m", "memtune", "watch", ".")
        finally:
            Path("go on").touch()
    assert "The best is trial 0002" in drawn


def test_off_a_terminal_there_is_a_line_for_each_new_trial(capsys):
    tuner_of([0.8]).search(epochs=4, verbose=0)
    tuner_of([0.8, 0.2, 0.9], stop_early=True, live=True).search(epochs=4)
    first, second, last = capsys.readouterr().out.splitlines()[-3:]
    assert first.startswith("Trial id 0001 stopped (unpromising): score 0.175, 3 epochs, peak RAM")
    assert second.startswith("Trial id 0002 completed")
    assert last.startswith("2 completed, 1 stopped. The best is trial 0002")

    done = subprocess.run([sys.executable, "-m", "memtune", "watch", "."], capture_output=True)
    assert done.stdout.decode().splitlines()[1:] == [first, second, last]


@needs("nbclient")
def test_in_a_notebook_one_output_is_replaced(monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    Path("go on").touch()
    cell = nbformat.v4.new_code_cell(SEARCH.format(live=True))
    nbclient.execute(nbformat.v4.new_notebook(cells=[cell]))
    [shown] = [one for one in cell.outputs if one.get("name") != "stderr"]
    assert "[red]&lt;b&gt;: 2 completed, 1 stopped." in shown.data["text/html"]


def test_memory_that_climbs_gets_one_warning_with_the_epoch_at_which_it_passes_the_budget():
    kept = []

    def leak(level, epoch):
        kept.append(touch(int(level)))
        return 0

    tuner = tuner_of([0, 50], Curves(seconds=leak), max_ram_mb=600)
    with pytest.warns(UserWarning, match="grown steadily") as caught:
        tuner.search(epochs=20, verbose=0)
    [text] = [str(one.message) for one in caught if "steadily" in str(one.message)]
    assert text.startswith("The RAM of trial 0001 has grown steadily over the last 4 epochs, by 5")
    predicted = int(re.search(r"its budget of 600 MiB in epoch (\d+)", text)[1])
    assert predicted == pytest.approx(tuner.memory_table().epochs_trained[1] + 1, abs=1)

"""The live view, off a terminal, on one, and in a notebook."""

import contextlib
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import ROOT, needs, touch, wait_until
from tests.tuning.curves import Curves, tuner_of

NOTEBOOK = """
from tests.tuning.curves import tuner_of

options = {"project_name": "[red]<b>", "isolation": "inline", "live": True}
tuner_of([0.8, 0.2, 0.9], stop_early=True, **options).search(epochs=4)
"""
WAITING = (
    r"\[red\]<b>: 1 completed, 1 stopped, 1 running. Time left: 2.0h.*"
    r"The best is trial 0000: val_quality 0.75, with case=0.8.*0002 +2 +0.675 +\d+ of 900 +case=0.9"
)


class Terminal(contextlib.AbstractContextManager):
    """Makes the file `name` once it has shown the trial that waits."""

    def __init__(self, name):
        near, far = pytest.importorskip("pty").openpty()
        self.screen, self.drawn = open(far, "w"), ""  # noqa: SIM115
        self._reader = threading.Thread(target=self._read, args=(near, name))
        self._reader.start()

    def _read(self, near, name):
        with open(near, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while True:
                self.drawn += terminal.read(2**16).decode(errors="replace")
                if re.search(WAITING, self.drawn, re.DOTALL):
                    Path(name).touch()

    def __exit__(self, *error):
        self.screen.close()
        self._reader.join()


def test_one_screen_updates_in_place_in_the_search_and_in_a_watching_process(monkeypatch):
    def seconds(level, epoch):
        if (level, epoch) == (0.9, 2):
            wait_until(lambda: Path("own").exists() and Path("other").exists(), 60)
        return 0

    def watch():
        wait_until(lambda: list(Path().glob("*/trial_0000")), 60)
        subprocess.run([sys.executable, "-m", "memtune", "watch", "."], stdout=other.screen)

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    options = {"max_ram_mb": 900, "search_timeout": "2h", "project_name": "[red]<b>", "live": True}
    tuner = tuner_of([0.8, 0.2, 0.9], Curves(seconds=seconds), stop_early=True, **options)
    with Terminal("own") as own, Terminal("other") as other, ThreadPoolExecutor() as threads:
        threads.submit(watch)
        with contextlib.redirect_stdout(own.screen):
            tuner.search(epochs=4)
    assert "\x1b[1A" in own.drawn  # The cursor goes back up.
    assert "Epoch 1/4" not in own.drawn
    assert "2 completed, 1 stopped. No search is running." in own.drawn
    assert "The best is trial 0002" in other.drawn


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
    cell = nbformat.v4.new_code_cell(NOTEBOOK)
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

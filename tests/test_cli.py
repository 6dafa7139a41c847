import os
import re
import subprocess
import sys

import memtune
from memtune.cli import main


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

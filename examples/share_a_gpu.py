"""Runs two ordinary Keras scripts on one GPU at the same time. Neither script imports memtune.

In a shell, you would run this line twice:

    memtune run --max-gpu-mb 46% plain_training.py 256 &

Each share is under a half because a process also needs room for its CUDA context.
"""

import subprocess
import sys
from pathlib import Path

script = Path(__file__).with_name("plain_training.py")
command = [sys.executable, "-m", "memtune", "run", "--max-gpu-mb", "46%", script]
processes = [subprocess.Popen([*command, units]) for units in ("256", "1024")]
sys.exit(max([process.wait() for process in processes]))

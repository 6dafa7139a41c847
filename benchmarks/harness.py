"""Runs each side of a comparison in an interpreter of its own, and times it from outside."""

import ctypes
import importlib.metadata
import json
import os
import platform
import resource
import subprocess
import sys
import tempfile
import time

_PR_SET_CHILD_SUBREAPER = 36
_MARK = "RESULT "


def describe_machine():
    packages = (os.environ.get("KERAS_BACKEND", "tensorflow"), "keras", "keras-tuner")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, {versions}")


def run_side(script, *arguments, reaps=True):
    """Runs `script --side ARGUMENTS` in an empty folder, and returns what it reported.

    It adds "wall", the seconds from start to exit, and "cpu", the CPU seconds of all its processes.
    Sides that run at once must pass `reaps=False`, and their "cpu" then means nothing.
    """
    # This process adopts orphaned descendants, so that their CPU time is counted too.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    command = [sys.executable, os.path.abspath(script), "--side", *map(str, arguments)]
    paths = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths))}
    with tempfile.TemporaryDirectory() as folder:
        cpu, wall = _cpu_seconds(), time.perf_counter()
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        wall = time.perf_counter() - wall
    if reaps:
        _reap_orphans()
    if done.returncode:
        sys.exit(done.stderr)
    [line] = [line for line in done.stdout.splitlines() if line.startswith(_MARK)]
    return {**json.loads(line.removeprefix(_MARK)), "wall": wall, "cpu": _cpu_seconds() - cpu}


def report(**figures):
    """Sends a side's figures to `run_side`."""
    print(f"\n{_MARK}{json.dumps(figures)}")


def main(compare, side):
    """Runs one side if this is `run_side`'s child, and otherwise the comparison."""
    if sys.argv[1:2] == ["--side"]:
        side(*sys.argv[2:])
    else:
        describe_machine()
        compare(*map(int, sys.argv[1:]))


def _cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _reap_orphans():
    try:
        while True:
            os.wait()
    except ChildProcessError:
        pass

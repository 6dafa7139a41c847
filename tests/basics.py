"""Helpers that need no Keras."""

import contextlib
import time
import types
from pathlib import Path

import psutil

MIB = 2**20
ROOT = Path(__file__).parent.parent


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def jumping_clock(seconds, when):
    """Returns a `time` that stands at zero, and jumps to `seconds` and runs on once `when()`."""
    jumps = []

    def monotonic():
        if not jumps and when():
            jumps.append(time.monotonic())
        return seconds + time.monotonic() - jumps[0] if jumps else 0.0

    return types.SimpleNamespace(monotonic=monotonic)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def trial_processes(caller):
    """Returns a caller's living trials: forks of its fork server, and spawned workers."""
    found = []
    for process in caller.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            command = " ".join(process.cmdline())
            is_fork = "executors.fork_server" in command and process.ppid() != caller.pid
            if is_fork or "executors.worker" in command:
                found.append(process)
    return found

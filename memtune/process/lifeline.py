"""Ending a process, and all that it started, when the caller ends.

The caller holds the writing end of a pipe and never writes. On Linux the kernel itself sends
SIGKILL to the reader's process group when that end closes. `PR_SET_PDEATHSIG` would miss
grandchildren and fire when the spawning *thread* ends, and a watching thread cannot run while
native code holds the GIL; so a thread is used only where there is nothing better.
"""

import contextlib
import ctypes
import os
import select
import signal
import sys
import threading
from collections.abc import Iterable

import psutil

_PR_SET_PDEATHSIG = 1

_held: set[int] = set()


class Lifeline:
    """The caller's end.

    Attributes:
        far_end: The descriptor for the other process. The caller closes its copy once it is sent.
    """

    def __init__(self) -> None:
        self.far_end, self._near_end = os.pipe()
        self._pid = os.getpid()
        _held.add(self._near_end)

    def cut(self) -> None:
        """Closes this end, which ends the other process."""
        if self._pid == os.getpid() and self._near_end in _held:
            _held.remove(self._near_end)
            os.close(self._near_end)
            self._near_end = -1


def _drop_inherited() -> None:
    """Keeps a fork of the caller from holding the caller's processes alive."""
    while _held:
        os.close(_held.pop())


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_drop_inherited)


def end_with_caller(descriptor: int) -> None:
    """Ties this process, which leads its own process group, to the far end of a lifeline."""
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(descriptor, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)
        poller = select.poll()
        poller.register(descriptor)
        if poller.poll(0):  # The caller ended before there was anyone to signal.
            kill(os.getpid())
    else:
        threading.Thread(target=_watch, args=(descriptor,), daemon=True).start()


def follow_parent() -> None:
    """For a process that shares its parent's group: has Linux kill it when the parent ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _watch(descriptor: int) -> None:
    os.read(descriptor, 1)
    for child in psutil.Process().children(recursive=True):
        kill(child.pid)
    kill(os.getpid())


def kill(leader: int, strays: Iterable[int] = ()) -> None:
    """Kills a process, its process group, and descendants that may have left the group."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(leader, signal.SIGKILL)
    for pid in (leader, *strays):
        with contextlib.suppress(psutil.Error):
            psutil.Process(pid).kill()

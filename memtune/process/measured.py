"""What a measured process tells the caller that watches it: which of its memory counts."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from memtune.core import importing
from memtune.meters import heap, host
from memtune.process import channel
from memtune.process.channel import Proxy


class _Watcher:
    """Has the caller's watchdog take a sample whenever this process's own meters do."""

    def sample(self) -> None:
        Proxy(channel.RUN).call("sample")


_watcher = _Watcher()
_depth = 0


def begin() -> None:
    """Tells the caller that this process is idle: from here on, its memory counts."""
    os.environ[host.MARK] = str(os.getpid())
    heap.trim()  # Or the task would be given freed memory that still counts as held.
    host.reset_high_water()
    Proxy(channel.RUN).call("start")
    host.open_meters.add(_watcher)


def tell(method: str, *args: Any) -> None:
    """Calls a method of the run that watches this process, if one does."""
    if channel.is_connected():  # Not so in a process that this one has forked.
        with contextlib.suppress(EOFError, OSError):  # Off Linux, it may outlive its watcher.
            Proxy(channel.RUN).call(method, *args)


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """Leaves what a block takes out of every figure, as is due to a backend's load and start."""
    global _depth
    _depth += 1
    tell("discount", True)
    try:
        yield
    finally:
        _depth -= 1
        if not _depth:
            host.reset_high_water()
            tell("discount", False)


def leave_import_uncounted(name: str) -> None:
    """Should a module get imported, leaves it uncounted and has later processes start with it."""

    @contextlib.contextmanager
    def around() -> Iterator[None]:
        with uncounted():
            yield
        tell("expect_import", name)

    if name not in sys.modules:
        importing.around_import(name, around)

"""Inputs that cannot leave the caller, and are fed to a trial from there, over its own pipes."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

from memtune.backends.base import Handle

# A crossing costs about as much as this, so an input that may be read ahead is sent in runs.
_RUN_SECONDS = 0.002


class Feed:
    """The caller's side. It lasts for one trial.

    Args:
        start: Begins a pass over the input.
        read_ahead: Whether items may be taken before the trial needs them.
    """

    def __init__(self, start: Callable[[], Iterable[Any]], read_ahead: bool) -> None:
        self._start = start
        self._read_ahead = read_ahead
        self._passes: dict[int, Iterator[Any]] = {}
        self._numbers = itertools.count()

    def begin(self) -> int:
        """Begins a pass, and returns its number."""
        number = next(self._numbers)
        self._passes[number] = iter(self._start())
        return number

    def take(self, number: int) -> list[Any]:
        """Returns the next items of a pass; none at its end."""
        if not self._read_ahead:
            return self._take(number)
        # A pipeline waits in native code, where Ctrl-C cannot reach this thread.
        result: Future[list[Any]] = Future()

        def work() -> None:
            try:
                result.set_result(self._take(number))
            except BaseException as error:
                result.set_exception(error)

        threading.Thread(target=work, name="memtune", daemon=True).start()
        return result.result()

    def _take(self, number: int) -> list[Any]:
        items = []
        deadline = time.monotonic() + _RUN_SECONDS
        for item in self._passes[number]:
            items.append(item)
            if not self._read_ahead or time.monotonic() > deadline:
                return items
        self._passes[number] = iter(())  # Lets go of the pipeline and its buffers.
        return items


def items_of(feed: Handle) -> Iterator[Any]:
    """The trial's side: one pass over a `Feed`."""
    number = feed.call("begin")
    while items := feed.call("take", number):
        yield from items

"""Inputs that cannot be pickled. They stay in the caller, which sends their batches to a trial."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from typing import Any

from memtune.core.units import MIB
from memtune.process.channel import Handle

# A message costs about as much as this, so an input that may be read ahead is sent in chunks.
_CHUNK_SECONDS = 0.002
# A chunk counts towards the trial's peak, which must not depend on how fast the input is.
_CHUNK_BYTES = MIB
_WAKE_SECONDS = 0.2


class Feed:
    """Reads an input in the caller, for one trial.

    Args:
        start: Begins a pass over the input.
        bytes_of: Gives an item's size. Without it, none is taken before the trial needs it.
    """

    def __init__(
        self, start: Callable[[], Iterable[Any]], bytes_of: Callable[[Any], int] | None = None
    ) -> None:
        self._start = start
        self._bytes_of = bytes_of
        self._passes: dict[int, Iterator[Any]] = {}
        self._numbers = itertools.count()

    def begin(self) -> int:
        """Begins a pass, and returns its number."""
        number = next(self._numbers)
        self._passes[number] = iter(self._start())
        return number

    def take(self, number: int) -> list[Any]:
        """Returns the next items of a pass; none at its end."""
        bytes_of = self._bytes_of
        if bytes_of is None:
            return list(itertools.islice(self._passes[number], 1))
        # A pipeline waits in native code, where Ctrl-C cannot reach this thread.
        result: Future[list[Any]] = Future()

        def work() -> None:
            try:
                result.set_result(self._take_chunk(number, bytes_of))
            except BaseException as error:
                result.set_exception(error)

        threading.Thread(target=work, name="memtune", daemon=True).start()
        while not wait([result], _WAKE_SECONDS).done:
            pass  # The signal may have gone to another thread, and would not end a long wait.
        return result.result()

    def _take_chunk(self, number: int, bytes_of: Callable[[Any], int]) -> list[Any]:
        items = []
        room = _CHUNK_BYTES
        deadline = time.monotonic() + _CHUNK_SECONDS
        for item in self._passes[number]:
            items.append(item)
            room -= bytes_of(item)
            if room <= 0 or time.monotonic() > deadline:
                return items
        self._passes[number] = iter(())  # Lets go of the pipeline and its buffers.
        return items


def items_of(feed: Handle) -> Iterator[Any]:
    """Yields, in the trial, the items of one pass over a `Feed`."""
    number = feed.call("begin")
    while items := feed.call("take", number):
        yield from items

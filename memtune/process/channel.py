"""Messages over a pair of pipes, and calls from a trial to objects that stay in the caller.

On Windows, `multiprocessing.connection` takes only sockets, and would need a second code path.
"""

import os
import pickle
import struct
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import cloudpickle

from memtune.errors import TransferError
from memtune.process import plain
from memtune.process.plain import Failure

RUN, INBOX, ORIGINALS, FIRST_OF_TASK = range(4)
"""Whom a call is for: the run, the caller's `Inbox` or `Originals`, or an object of the task."""

_LENGTH = struct.Struct("!Q")
_CHUNK_BYTES = 2**20


def send(descriptor: int, message: bytes) -> None:
    """Writes one message."""
    rest = memoryview(_LENGTH.pack(len(message)) + message)
    while rest:
        rest = rest[os.write(descriptor, rest[:_CHUNK_BYTES]) :]


def receive(descriptor: int) -> bytes:
    """Reads one message.

    Raises:
        EOFError: If the other end has gone.
    """
    (length,) = _LENGTH.unpack(_read(descriptor, _LENGTH.size))
    return _read(descriptor, length)


def _read(descriptor: int, count: int) -> bytes:
    chunks = []
    while count:
        chunk = os.read(descriptor, min(count, _CHUNK_BYTES))
        if not chunk:
            raise EOFError
        chunks.append(chunk)
        count -= len(chunk)
    return b"".join(chunks)


class Handle(Protocol):
    """An object that stays in the caller, as a trial sees it."""

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Calls one of the object's methods in the caller's process."""


@dataclass(frozen=True)
class Remote:
    """An object that stays in the caller. A trial that is handed it can call its methods."""

    server: Any

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a method. From another process, the arguments must be plain data."""
        return getattr(self.server, method)(*args, **kwargs)


def addressee(request: bytes) -> int:
    """Returns the index of the object that a call is for."""
    index: int = pickle.loads(request)[0]
    return index


def answer(request: bytes, servers: Sequence[object]) -> bytes:
    """Carries out, in the caller, a call that a `Proxy` sent."""
    index, method, args, kwargs = pickle.loads(request)
    try:
        reply: bytes = cloudpickle.dumps(Remote(servers[index]).call(method, *args, **kwargs))
    except Exception as error:
        reply = pickle.dumps(Failure.of(error))
    return reply


class _Pipes:
    """A trial's end of the pipes to its caller."""

    def __init__(self, requests: int, replies: int) -> None:
        self._requests = requests
        self._replies = replies
        self._lock = threading.Lock()

    def exchange(self, request: bytes) -> bytes:
        with self._lock:
            send(self._requests, request)
            return receive(self._replies)

    def close(self) -> None:
        os.close(self._requests)
        os.close(self._replies)


_pipes: _Pipes | None = None


def connect(requests: int, replies: int) -> None:
    """Makes this process a trial whose proxies call through these pipes."""
    global _pipes
    _pipes = _Pipes(requests, replies)
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=_disconnect)


def _disconnect() -> None:
    global _pipes
    if _pipes is not None:
        _pipes.close()
    _pipes = None


def is_connected() -> bool:
    """Tells whether this is a trial's own process, and not one that the trial forked."""
    return _pipes is not None


@dataclass(frozen=True)
class Proxy:
    """What a `Remote` becomes in a trial."""

    index: int

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """See `Remote.call`."""
        if _pipes is None:
            raise TransferError(
                "Only a trial's own process can reach the objects that stay in its caller, such "
                "as a live generator or the oracle. Use threads for this work, not processes."
            )
        reply = pickle.loads(_pipes.exchange(plain.dumps((self.index, method, args, kwargs))))
        if isinstance(reply, Failure):
            raise reply.rebuild()
        return reply

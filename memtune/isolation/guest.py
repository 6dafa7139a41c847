"""An unchanged script under a budget: the side that runs in its process.

A script may choose its back end and its cards in its first lines. So nothing is imported for it,
and the limits are set at the last moment, as a back end starts.
"""

import atexit
import contextlib
import functools
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from types import TracebackType
from typing import Any

from memtune import backends, importing
from memtune.backends.base import Backend, hide_cards_from_tensorflow
from memtune.isolation import channel, lifeline, worker
from memtune.isolation.channel import Proxy
from memtune.isolation.limits import Request
from memtune.isolation.plain import Failure
from memtune.isolation.verdict import Report
from memtune.meters import heap, host
from memtune.meters.nesting import GpuPeaks


def main(requests: int, replies: int) -> None:
    """Runs the script that `script.run` names, as `python` would."""
    for descriptor in (requests, replies):
        os.set_inheritable(descriptor, False)
    channel.connect(requests, replies)
    lifeline.follow_parent()
    argv, sys.path[:], request, has_host_budget = pickle.loads(channel.receive(replies))
    guest = _Guest(request)
    for name in (*backends.NAMES, "keras"):
        importing.around_import(name, functools.partial(guest.importing, name))
    if has_host_budget:  # It steadies the peak, at some cost in time.
        heap.return_large_blocks()
    worker.begin_measuring()
    atexit.register(guest.finish)
    try:
        _execute(argv)
    except (Exception, KeyboardInterrupt) as error:
        guest.failure = Failure.of(error)
        sys.excepthook = functools.partial(_show_without_own_frames, sys.excepthook)
        raise


def _show_without_own_frames(
    show: Callable[..., Any], kind: type, error: BaseException, frames: TracebackType | None
) -> None:
    while frames and frames.tb_frame.f_code.co_filename in ("<string>", __file__):
        frames = frames.tb_next
    show(kind, error.with_traceback(frames), frames)


def _execute(argv: list[str]) -> None:
    path = os.path.abspath(argv[0])
    sys.argv[:] = argv
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    names = vars(sys.modules["__main__"])
    for name in [name for name in names if not name.startswith("__")]:
        del names[name]
    names.update(__file__=path, __loader__=SourceFileLoader("__main__", path), __cached__=None)
    with open(path, "rb") as source:
        code = compile(source.read(), path, "exec")
    exec(code, names)


def _tell(method: str, *args: Any) -> None:
    if channel.is_connected():  # Not so in a process that the script has forked.
        with contextlib.suppress(EOFError, OSError):  # Off Linux, it may outlive its watcher.
            Proxy(channel.RUN).call(method, *args)


class _Guest:
    def __init__(self, request: Request) -> None:
        self.failure: Failure | None = None
        self._request = request
        self._peaks: GpuPeaks | None = None
        self._depth = 0

    @contextlib.contextmanager
    def _uncounted(self) -> Iterator[None]:
        """As in a trial, what a back end takes to load and to start is not the script's."""
        self._depth += 1
        _tell("discount", True)
        try:
            yield
        finally:
            self._depth -= 1
            if not self._depth:
                host.reset_high_water()
                _tell("discount", False)

    @contextlib.contextmanager
    def importing(self, name: str) -> Iterator[None]:
        with self._uncounted():
            yield
            if name in backends.NAMES:
                backend = backends.named(name)
                backend.around_start(functools.partial(self._starting, backend))

    @contextlib.contextmanager
    def _starting(self, backend: Backend) -> Iterator[None]:
        with self._uncounted():
            if backend.name == "tensorflow" and backend.name != (backends.loaded() or backend).name:
                hide_cards_from_tensorflow()
                yield
                return
            limits = self._request.resolve(backend)
            _tell("set_limits", pickle.dumps(limits))
            backend.limit(limits.gpus)
            self._peaks = self._peaks or GpuPeaks(backend)
            yield

    def finish(self) -> None:
        _tell("finish", Report(None, self.failure, self._peaks.at_least() if self._peaks else ()))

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
from memtune.isolation import channel, lifeline, measured
from memtune.isolation.limits import Request
from memtune.isolation.plain import Failure
from memtune.isolation.verdict import Report
from memtune.meters import heap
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
    measured.begin()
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


class _Guest:
    def __init__(self, request: Request) -> None:
        self.failure: Failure | None = None
        self._request = request
        self._peaks: GpuPeaks | None = None

    @contextlib.contextmanager
    def importing(self, name: str) -> Iterator[None]:
        with measured.uncounted():
            yield
            if name in backends.NAMES:
                backend = backends.named(name)
                backend.around_start(functools.partial(self._starting, backend))

    @contextlib.contextmanager
    def _starting(self, backend: Backend) -> Iterator[None]:
        with measured.uncounted():
            if backend.name == "tensorflow" and backend.name != (backends.loaded() or backend).name:
                hide_cards_from_tensorflow()
                yield
                return
            limits = self._request.resolve(backend)
            measured.tell("set_limits", pickle.dumps(limits))
            backend.limit(limits.gpus)
            self._peaks = self._peaks or GpuPeaks(backend)
            yield

    def finish(self) -> None:
        measured.tell(
            "finish", Report(None, self.failure, self._peaks.at_least() if self._peaks else ())
        )

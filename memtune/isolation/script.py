"""An unchanged script under a budget: the side that starts and watches it.

Unlike a trial, the script keeps the terminal, its input and Ctrl-C, and imports what it likes.
`guest` is the side that runs in its process.
"""

import contextlib
import os
import pickle
import signal
import subprocess
from collections.abc import Iterator, Sequence

from memtune.isolation import channel, interpreter, lifeline, verdict
from memtune.isolation.limits import Limits, Request
from memtune.isolation.verdict import Evidence, Report
from memtune.isolation.watchdog import Usage, Watchdog
from memtune.records import Record


def run(argv: Sequence[str], request: Request, limits: Limits) -> tuple[int, Record]:
    """Runs a script to its end. Returns its exit code, negative for a signal, and its record."""
    (requests, their_requests), (their_replies, replies) = os.pipe(), os.pipe()
    process = interpreter.start_attached("memtune.isolation.guest", [their_requests, their_replies])
    os.close(their_requests)
    os.close(their_replies)
    host = _Host(process, limits)
    with _passing_signals_to(process), contextlib.ExitStack() as cleanup:
        cleanup.callback(os.close, requests)
        cleanup.callback(os.close, replies)
        with contextlib.suppress(EOFError, OSError):
            channel.send(replies, pickle.dumps((list(argv), request)))
            while host.report is None:
                channel.send(replies, channel.answer(channel.receive(requests), [host]))
        code = process.wait()
    usage = host.watchdog.finish() if host.watchdog else Usage()
    # A script may end by `os._exit`, and whatever its code, that is no crash.
    report = host.report or (Report() if code >= 0 else None)
    return code, verdict.judge(host.limits, Evidence(report, usage, code), None).record


class _Host:
    """What the guest calls."""

    def __init__(self, process: "subprocess.Popen[bytes]", limits: Limits) -> None:
        self.limits = limits
        self.watchdog: Watchdog | None = None
        self.report: Report | None = None
        self._process = process

    def start(self) -> None:
        self.watchdog = Watchdog(self._process.pid, self.limits, on_end=self._stop_if_over)

    def _stop_if_over(self) -> None:
        if self.watchdog and self.watchdog.breach:
            lifeline.kill(self._process.pid, self.watchdog.children)

    def set_limits(self, packed: bytes) -> None:
        self.limits = pickle.loads(packed)
        assert self.watchdog is not None
        self.watchdog.limits = self.limits

    def discount(self, holds: bool) -> None:
        assert self.watchdog is not None
        self.watchdog.discount(holds)

    def sample(self) -> None:
        assert self.watchdog is not None
        self.watchdog.sample()

    def finish(self, report: Report) -> None:
        self.sample()
        self.report = report


@contextlib.contextmanager
def _passing_signals_to(process: "subprocess.Popen[bytes]") -> Iterator[None]:
    """The terminal sends Ctrl-C to both processes, and the script decides what comes of it."""
    handlers = {
        signal.SIGINT: lambda number, frame: None,
        signal.SIGTERM: lambda number, frame: process.terminate(),
    }
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

"""An unchanged script under a budget: the side that starts and watches it.

Unlike a trial, the script keeps the terminal, its input and Ctrl-C, and imports what it likes.
`script_process` is the side that runs in its process.
"""

import contextlib
import dataclasses
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence

from memtune.budget.limits import Budget
from memtune.budget.request import BudgetRequest
from memtune.core import spelling
from memtune.core.result import Reason, TrialResult
from memtune.errors import ArgumentError
from memtune.executors import diagnosis
from memtune.executors.diagnosis import Evidence, Report
from memtune.meters.host import HostMeter
from memtune.process import channel, interpreter, lifeline
from memtune.process.task import Place
from memtune.process.watchdog import Usage, Watchdog

_PASSED_ON = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


def run(
    argv: Sequence[str], request: BudgetRequest, budget: Budget, is_module: bool = False
) -> tuple[int, TrialResult]:
    """Runs a script to its end. Returns its exit code, negative for a signal, and its record.

    Args:
        is_module: Whether `argv` begins with a module's name, and not a file's.

    Raises:
        ArgumentError: If there is no such module.
    """
    (requests, their_requests), (their_replies, replies) = os.pipe(), os.pipe()
    process = interpreter.start_attached(
        "memtune.tools.script_process", [their_requests, their_replies]
    )
    os.close(their_requests)
    os.close(their_replies)
    monitor = _Monitor(process, budget)
    with _passing_signals_to(process), contextlib.ExitStack() as cleanup:
        cleanup.callback(os.close, requests)
        cleanup.callback(os.close, replies)
        with contextlib.suppress(EOFError, OSError):
            job = list(argv), is_module, _path(), request, budget, spelling.in_use
            channel.send(replies, pickle.dumps(job))
            while monitor.report is None:
                channel.send(replies, channel.answer(channel.receive(requests), [monitor]))
        code = process.wait()
    usage = monitor.watchdog.finish() if monitor.watchdog else Usage()
    if monitor.refusal:
        raise ArgumentError(monitor.refusal)
    if usage.breach is Reason.OUT_OF_MEMORY:
        usage = dataclasses.replace(usage, breach=None)
    # A script may end by `os._exit`, and whatever its code, that is no crash.
    report = monitor.report or (Report() if code >= 0 else None)
    return code, diagnosis.judge(Place(monitor.budget), Evidence(report, usage, code), None).result


def _path() -> list[str]:
    """Returns `sys.path` without the folder that Python put first for this command."""
    return sys.path[not sys.flags.safe_path :]


class _Monitor:
    """What the script's process calls."""

    def __init__(self, process: "subprocess.Popen[bytes]", budget: Budget) -> None:
        self.budget = budget
        self.watchdog: Watchdog | None = None
        self.report: Report | None = None
        self.refusal: str | None = None
        self._process = process

    def refuse(self, message: str) -> None:
        self.refusal = message

    def start(self) -> None:
        self.watchdog = Watchdog(
            HostMeter(self._process.pid), self.budget, on_end=self._stop_if_over
        )

    def _stop_if_over(self) -> None:
        # If the machine runs low, that may be a neighbour's doing, and a script gets no second try.
        if self.watchdog and self.watchdog.is_over_budget():
            lifeline.kill(self._process.pid, self.watchdog.children)

    def set_budget(self, packed: bytes) -> None:
        self.budget = pickle.loads(packed)
        assert self.watchdog is not None
        self.watchdog.budget = self.budget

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
    passed_on = (getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name))
    handlers = dict.fromkeys(passed_on, lambda number, frame: process.send_signal(number))
    handlers[signal.SIGINT] = lambda number, frame: None
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

"""Running each task in a fresh process: the caller's side."""

import collections
import contextlib
import functools
import math
import os
import pickle
import random
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator

import cloudpickle
import numpy as np

from memtune.backends.base import Backend
from memtune.isolation import channel, lifeline, verdict
from memtune.isolation.launcher import Child, Launcher, shared_launcher
from memtune.isolation.lifeline import Lifeline
from memtune.isolation.limits import Limits
from memtune.isolation.output import Relay
from memtune.isolation.payload import Packer, Payload, Task
from memtune.isolation.run import Run
from memtune.isolation.surroundings import Inbox, Surroundings
from memtune.isolation.verdict import Evidence, Outcome, Report
from memtune.isolation.watchdog import Usage, Watchdog
from memtune.isolation.worker import Setup

# How long a trial that has reported may take over its exit handlers.
_EXIT_SECONDS = 10.0
# How long to wait for output, from a descendant that outlived the trial and still holds its pipes.
_DRAIN_SECONDS = 1.0
# On Windows, Ctrl-C does not interrupt a wait.
_WAKE_SECONDS = 0.2


class ProcessRunner:
    """Runs tasks, each in a process of its own. Close it when done."""

    in_caller = False

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._packer = Packer()
        self._inbox = Inbox()
        self._runs: list[_ProcessRun] = []
        self._news = threading.Event()
        self._launcher = shared_launcher()
        self._launcher.hold()
        self._release = weakref.finalize(self, _release, self._packer, self._launcher)

    def close(self) -> None:
        """Frees the shared arrays, and the template unless another runner holds it."""
        self._release()

    def check(self, task: Task) -> None:
        """Raises `TransferError` if a task cannot be sent.

        Data and models are read anew, in full. From here on, only arrays are watched for changes.
        """
        self._packer.close()
        self._packer.pack(task)

    def run(self, task: Task, limits: Limits) -> Outcome:
        """Runs a task. However the task or its process ends, that is an outcome and not an error.

        Raises:
            MemtuneError: If the task could not be started, for a reason other than memory.
        """
        with contextlib.closing(self.start(task, limits)) as run:
            while run.outcome is None:
                self.serve()
            return run.outcome

    def start(self, task: Task, limits: Limits, label: str | None = None) -> Run:
        """Launches a task, which `serve` then takes to its outcome.

        Args:
            label: For a run in company: its output is passed on in whole lines that begin so.
        """
        self._runs = [run for run in self._runs if run.is_active]
        payload = self._packer.pack(task, may_overwrite=not self._runs)
        arrays = self._packer.arrays
        # Drawn from the caller's generators, so that seeding the caller seeds every trial.
        seeds = random.getrandbits(31), int(np.random.randint(2**31 - 1))
        settings = self._backend.settings(limits.threads)
        setup = Setup(self._backend, limits, settings, *seeds, payload.imports, arrays.size_bytes)

        def launch(descriptors: list[int]) -> Child:
            descriptors = [*descriptors, arrays.fileno()]
            return self._launcher.launch(self._backend.name, descriptors, payload.imports)

        borrowed_bytes = arrays.size_bytes + arrays.mapped_bytes
        run = _ProcessRun(payload, limits, borrowed_bytes, self._inbox, Relay(label), self._news)
        run.begin(launch, setup)
        self._runs.append(run)
        return run

    def serve(self) -> None:
        """Waits a moment for news of any run, and acts on all that there is.

        Raises:
            MemtuneError: As `run` does.
        """
        self._news.wait(_WAKE_SECONDS)
        self._news.clear()
        for run in self._runs:
            run.advance()


def _release(packer: Packer, launcher: Launcher) -> None:
    packer.close()
    if launcher is shared_launcher():  # Not so in a fork of the caller.
        launcher.release()


class _ProcessRun(Run):
    """One trial's process, from its launch to its exit code.

    Threads only read pipes and watch memory. Whatever they find becomes an event, and events are
    carried out in the caller's own thread: the one that a notebook prints from and Ctrl-C reaches.
    """

    def __init__(
        self,
        payload: Payload,
        limits: Limits,
        borrowed_bytes: int,
        inbox: Inbox,
        relay: Relay,
        news: threading.Event,
    ) -> None:
        self.is_active = False
        self._payload = payload
        self._limits = limits
        self._borrowed_bytes = borrowed_bytes
        self._servers = [self, *payload.servers[1:]]
        self._events: collections.deque[Callable[[], None]] = collections.deque()
        self._news = news
        self._relay = relay
        self._open_pipes: set[str] = set()
        self._watchdog: Watchdog | None = None
        self._usage: Usage | None = None
        self._report: Report | None = None
        self._is_over = False
        self._pid = self._replies = -1
        self.warn, self.log = inbox.warn, inbox.log

    def begin(self, launch: Callable[[list[int]], Child], setup: Setup) -> None:
        """Launches the process."""
        self._life = self._live(launch, setup)
        self.is_active = True
        self.advance()

    def advance(self) -> None:
        """Carries out the events that have come."""
        if self.is_active:
            self.is_active = False
            self.is_active = next(self._life, False)

    def close(self) -> None:
        self.is_active = False
        self._life.close()

    @property
    def pids(self) -> list[int]:
        return [self._pid, *(self._watchdog.children if self._watchdog else ())]

    @property
    def held_bytes(self) -> int | None:
        return self._watchdog.held_bytes if self._watchdog else None

    def pause_clock(self, reason: str, holds: bool) -> None:
        if self._watchdog:
            self._watchdog.clock.pause(reason, holds)

    def _live(
        self, launch: Callable[[list[int]], Child], setup: Setup
    ) -> Generator[bool, None, None]:
        """Serves the process, yielding whenever it has to wait, and leaves nothing of it behind."""
        with contextlib.ExitStack() as cleanup:
            # A feed that is kept would keep its pipeline open, and a cache file locked.
            cleanup.callback(self._servers.clear)
            cleanup.callback(self._payload.servers.clear)
            child = self._launch(launch, cleanup)
            try:
                self._send(pickle.dumps(Surroundings.capture()))
                self._send(cloudpickle.dumps(setup))
                self._send(self._payload.data)
                yield from self._serve(until=lambda: self._is_over or self._report is not None)
                if self._report is not None:
                    yield from self._serve(
                        lambda: "requests" not in self._open_pipes, _EXIT_SECONDS
                    )
            finally:
                usage = self._stop_watching()
                self._kill()
                exit_code = child.reap()
            yield from self._serve(lambda: not self._open_pipes, _DRAIN_SECONDS)
        self._relay.close()
        report = self._report
        evidence = Evidence(report, usage, exit_code, self._relay.log, self._relay.last_lines())
        error = report.failure.rebuild() if report and report.failure else None
        outcome = verdict.judge(self._limits, evidence, error)
        if error and report and not report.started and not outcome.record.is_pruned:
            raise error
        self.outcome = outcome

    def _launch(self, launch: Callable[[list[int]], Child], cleanup: contextlib.ExitStack) -> Child:
        line = Lifeline()
        cleanup.callback(line.cut)
        replies_end, self._replies = os.pipe()
        cleanup.callback(os.close, self._replies)
        far_ends = [*map(self._listen, ("stdout", "stderr", "requests")), replies_end, line.far_end]
        try:
            child = launch(far_ends)
        finally:
            for descriptor in far_ends:
                os.close(descriptor)
        self._pid = child.pid
        return child

    def _listen(self, name: str) -> int:
        """Starts reading a new pipe, and returns the end for the trial."""
        near_end, far_end = os.pipe()
        self._open_pipes.add(name)
        threading.Thread(
            target=self._read, args=(name, near_end), name="memtune", daemon=True
        ).start()
        return far_end

    def _read(self, name: str, descriptor: int) -> None:
        with contextlib.suppress(EOFError, OSError):
            while name == "requests":
                request = channel.receive(descriptor)
                self.pause_clock("the caller is busy", True)
                self._post(functools.partial(self._answer, request))
            while data := os.read(descriptor, 2**16):
                self._post(functools.partial(self._relay.write, name, data))
        os.close(descriptor)
        self._post(functools.partial(self._note_closed, name))

    def _post(self, event: Callable[[], None]) -> None:
        self._events.append(event)
        self._news.set()

    def _serve(self, until: Callable[[], bool], patience: float = math.inf) -> Iterator[bool]:
        deadline = time.monotonic() + patience
        while True:
            # Only those that are there now, or a run that never stops printing would have no end.
            for _ in range(len(self._events)):
                if not until():
                    self._events.popleft()()
            if until() or time.monotonic() > deadline:
                return
            yield True

    def _answer(self, request: bytes) -> None:
        self.pause_clock("the caller is busy", False)
        self._send(channel.answer(request, self._servers))

    def _send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):  # If the trial has gone, an event is about to say so.
            channel.send(self._replies, message)

    def _note_closed(self, name: str) -> None:
        self._open_pipes.remove(name)
        self._is_over |= name == "requests"

    def _note_over(self) -> None:
        self._is_over = True

    def _end_now(self) -> None:
        self._kill()
        self._post(self._note_over)

    def _kill(self) -> None:
        lifeline.kill(self._pid, self._watchdog.children if self._watchdog else ())

    def _stop_watching(self) -> Usage:
        if self._usage is None:
            self._usage = self._watchdog.finish() if self._watchdog else Usage()
        return self._usage

    # What the trial calls, besides `warn` and `log`.

    def start(self) -> None:
        """The trial is idle, with its device started: from here on, memory is its own."""
        if self._usage is None:
            self._watchdog = Watchdog(self._pid, self._limits, self._borrowed_bytes, self._end_now)

    def stop(self) -> None:
        """The task is done, and waits to be measured one last time."""
        self._stop_watching()

    def finish(self, report: Report) -> None:
        """The trial has nothing more to say."""
        self._report = report

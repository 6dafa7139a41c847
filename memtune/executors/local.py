"""Running each task in a fresh process: the caller's side."""

import contextlib
import random
import threading
import weakref
from collections.abc import Callable

import cloudpickle
import numpy as np

from memtune.backends.base import Backend
from memtune.core.budget import Budget
from memtune.executors.base import Run
from memtune.executors.child import WAKE_SECONDS, ChildRun, PackedTask
from memtune.executors.diagnosis import Outcome
from memtune.executors.worker import Setup
from memtune.process import channel
from memtune.process.environment import Environment, Inbox
from memtune.process.launcher import Launcher, shared_launcher
from memtune.process.task import Place, Task
from memtune.serialize.originals import Originals, SearchHistory
from memtune.serialize.payload import Packer


class Dispatcher:
    """Makes parcels of the tasks of one search, for this machine or for others."""

    def __init__(self, backend: Backend, is_local: bool) -> None:
        self.packer = Packer(is_local)
        self._backend = backend
        self._inbox = Inbox()
        self._history = SearchHistory()

    def close(self) -> None:
        """Ends the search."""
        self.packer.close()
        self._history.close()

    def check(self, task: Task) -> None:
        """Raises `TransferError` if a task cannot be sent.

        Datasets are read anew, since files that they refer to may have changed.
        """
        self.packer.close()
        self.packer.pack(task)

    def wrap(
        self, task: Task, threads: int | None, may_overwrite: bool
    ) -> tuple[PackedTask, Callable[[bytes], bytes]]:
        """Returns a task's parcel, and what answers its calls to the objects that stay here."""
        payload = self.packer.pack(task, may_overwrite)
        arrays = self.packer.arrays
        # Drawn from the caller's generators, so that seeding the caller seeds every trial.
        states = random.getstate(), np.random.get_state()
        seeds = random.getrandbits(31), int(np.random.randint(2**31 - 1))
        if task.is_probe:
            random.setstate(states[0])
            np.random.set_state(states[1])
        settings, imports = self._backend.settings(threads), list(payload.pickler.imports)
        setup = Setup(self._backend, settings, *seeds, imports, arrays.size_bytes)
        packed = PackedTask(
            self._backend.name,
            imports,
            Environment.capture(),
            cloudpickle.dumps(setup),
            payload.data,
            arrays.size_bytes + arrays.mapped_bytes,
        )
        own = [None, self._inbox, Originals(task, payload, self.packer, self._history)]
        return packed, lambda call: channel.answer(call, [*own, *payload.pickler.servers])


class ProcessRunner:
    """Runs tasks, each in a process of its own. Close it when done."""

    in_caller = False

    def __init__(self, backend: Backend) -> None:
        self._dispatcher = Dispatcher(backend, is_local=True)
        self._runs: list[ChildRun] = []
        self._news = threading.Event()
        launcher = shared_launcher()
        launcher.hold()
        self._release = weakref.finalize(self, _release, self._dispatcher, launcher)

    def close(self) -> None:
        """Frees the shared arrays, and the fork server unless another runner holds it."""
        self._release()

    def check(self, task: Task) -> None:
        """See `Dispatcher.check`."""
        self._dispatcher.check(task)

    def run(self, task: Task, budget: Budget) -> Outcome:
        """Runs a task. However the task or its process ends, that is an outcome and not an error.

        Raises:
            MemtuneError: If the task could not be started, for a reason other than memory.
        """
        with contextlib.closing(self.start(task, budget)) as run:
            while run.outcome is None:
                self.serve()
            return run.outcome

    def start(self, task: Task, budget: Budget, label: str | None = None) -> Run:
        """Launches a task, which `serve` then takes to its outcome.

        Args:
            label: For a run in parallel: its output is passed on in whole lines that begin so.
        """
        self._runs = [run for run in self._runs if run.is_active]
        packed, answer = self._dispatcher.wrap(task, budget.threads, may_overwrite=not self._runs)
        run = ChildRun(packed, Place(budget), answer, label, self._news)
        run.begin(self._dispatcher.packer.arrays.fileno())
        self._runs.append(run)
        return run

    def serve(self) -> None:
        """Waits a moment for news of any run, and acts on all that there is.

        Raises:
            MemtuneError: As `run` does.
        """
        self._news.wait(WAKE_SECONDS)
        self._news.clear()
        for run in self._runs:
            run.advance()


def _release(dispatcher: Dispatcher, launcher: Launcher) -> None:
    dispatcher.close()
    if launcher is shared_launcher():  # Not so in a fork of the caller.
        launcher.release()

"""Packing a task with all that its process must take over from the caller."""

import random
from collections.abc import Callable

import cloudpickle
import numpy as np

from memtune.backends.base import Backend
from memtune.compat.mlflow_state import MlflowState
from memtune.executors.child import PackedTask
from memtune.executors.worker import Setup
from memtune.process import channel
from memtune.process.environment import Environment, Inbox
from memtune.process.task import Task
from memtune.serialize.originals import Originals, SearchHistory
from memtune.serialize.payload import Packer


class TaskPacker:
    """Packs the tasks of one search, for this machine or for others."""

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
        self.packer.check(task)

    def pack(
        self, task: Task, threads: int | None, may_overwrite: bool
    ) -> tuple[PackedTask, Callable[[bytes], bytes]]:
        """Returns a packed task, and what answers its calls to the objects that stay here."""
        payload = self.packer.pack(task, may_overwrite)
        arrays = self.packer.arrays
        # Drawn from the caller's generators, so that seeding the caller seeds every trial.
        states = random.getstate(), np.random.get_state()
        seeds = random.getrandbits(31), int(np.random.randint(2**31 - 1))
        if task.is_probe:
            random.setstate(states[0])
            np.random.set_state(states[1])
        settings, imports = self._backend.settings(threads), list(payload.pickler.imports)
        if mlflow := MlflowState.capture(with_autologging=not task.is_probe):
            imports += mlflow.imports
        survey = self.packer.survey
        setup = Setup(self._backend, settings, *seeds, imports, survey, mlflow, arrays.size_bytes)
        packed = PackedTask(
            self._backend.name,
            f"[{task.name}] " if task.is_parallel else None,
            imports,
            Environment.capture(),
            cloudpickle.dumps(setup),
            payload.data,
            task.returns_changes,
        )
        own = [None, self._inbox, Originals(task, payload, self.packer, self._history)]
        return packed, lambda call: channel.answer(call, [*own, *payload.pickler.servers])

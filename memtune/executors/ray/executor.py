"""Running each task on a Ray cluster: the caller's side."""

import dataclasses
import itertools
import pickle
import time
from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import memtune
from memtune.backends.base import Backend
from memtune.budget.limits import Budget
from memtune.budget.request import BudgetRequest
from memtune.core.result import Reason
from memtune.errors import MemtuneError
from memtune.executors.base import Executor, OnStart, Run
from memtune.executors.child import WAKE_SECONDS
from memtune.executors.diagnosis import Outcome
from memtune.executors.packing import TaskPacker
from memtune.executors.ray import node, resources
from memtune.executors.ray.resources import Resources
from memtune.executors.retry import Attempt
from memtune.process import channel
from memtune.process.folder import Folder
from memtune.process.task import Place, Task


class RayExecutor(Executor):
    """Runs tasks wherever Ray puts them. See `Executor`.

    Args:
        request: Each node works out its own budget from it.
        most_at_once: How many runs there will be at once, if the cluster has room.

    Raises:
        MemtuneError: If Ray is not connected, or the cluster cannot take such a run.
    """

    is_parallel = True

    def __init__(
        self,
        backend: Backend,
        request: BudgetRequest,
        seconds: float | None,
        most_at_once: int | None,
    ) -> None:
        if not ray.is_initialized():
            raise MemtuneError(
                'cluster="ray" runs trials on the connected Ray cluster, and there is none. Call '
                'ray.init(address="auto") before the search.'
            )
        self._resources = Resources.of(request, resources.survey(), most_at_once)
        self.budget = dataclasses.replace(request, gpus=()).resolve(backend)
        self.seconds, self.slots = seconds, self._resources.at_once
        self._request = dataclasses.replace(request, gpus=None if self._resources.gpu_share else ())
        self._packer = TaskPacker(backend, is_local=False)
        # By default Ray ends a worker after each task that had a GPU, and its fork server with it.
        # With any retries at all, it would retry without end a task that its memory monitor kills.
        self._task = ray.remote(max_calls=0, max_retries=0)(node.run)
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._relay = ray.remote(num_cpus=0, scheduling_strategy=here)(node.CallRelay).remote()
        self._calls = self._relay.exchange.remote({})
        self._arrays: tuple[int, Any] | None = None
        self._runs: dict[int, _RemoteRun] = {}
        self._keys = itertools.count()

    @property
    def has_gpus(self) -> bool:
        return bool(self._resources.gpu_share)

    def close(self) -> None:
        self._packer.close()
        self._arrays = None
        if ray.is_initialized():
            ray.kill(self._relay)

    def check(self, task: Task) -> None:
        self._packer.check(task)

    def submit(self, task: Task, attempt: Attempt, on_start: OnStart) -> Run:
        claim = self._resources.for_timing() if task.is_timed else self._resources
        threads = claim.cpus
        packed, answer = self._packer.pack(task, threads, may_overwrite=True)
        arrays = self._packer.packer.arrays
        if self._arrays is None or self._arrays[0] != arrays.version:
            self._arrays = arrays.version, ray.put(arrays.contents())
        job = node.Job(
            version=memtune.__version__,
            key=next(self._keys),
            packed=packed,
            request=self._request,
            attempt=attempt,
            seconds=self.seconds,
            threads=threads,
            arrays=[self._arrays[1]],
            files=task.folder.read() if task.folder else {},
        )
        result = self._task.options(**claim.as_options()).remote(job, self._relay)
        place = attempt.place(self.budget, self.seconds)
        self._runs[job.key] = _RemoteRun(result, answer, task.folder, place, on_start)
        return self._runs[job.key]

    def wait(self) -> None:
        self._runs = {key: run for key, run in self._runs.items() if run.result is not None}
        awaited = [self._calls, *(run.result for run in self._runs.values())]
        ray.wait(awaited, timeout=WAKE_SECONDS)
        ready = set(ray.wait(awaited, num_returns=len(awaited), timeout=0)[0])
        if self._calls in ready:
            try:
                calls = ray.get(self._calls)
            except ray.exceptions.RayError as error:
                raise MemtuneError(
                    "The Ray actor through which trials reach this process is gone. Run the search "
                    "again: it resumes with every finished trial."
                ) from error
            replies = {number: self._answer(key, call) for number, key, call in calls}
            self._calls = self._relay.exchange.remote(replies)
        for run in self._runs.values():
            if run.result in ready:
                run.end()

    def _answer(self, key: int, request: bytes) -> bytes:
        if key not in self._runs:  # It has been cancelled, and has yet to notice.
            return pickle.dumps(None)
        run = self._runs[key]
        is_own = channel.addressee(request) == channel.RUN
        return channel.answer(request, [run]) if is_own else run.answer(request)


class _RemoteRun(Run):
    def __init__(
        self,
        result: Any,
        answer: Callable[[bytes], bytes],
        folder: Folder | None,
        place: Place,
        on_start: OnStart,
    ) -> None:
        self.result, self.answer = result, answer
        self._folder, self._budget, self._on_start = folder, place.budget, on_start
        self._deadline: float = place.time.deadline

    def arrive(self, budget: Budget) -> float:
        """The node calls this, before it starts the task. Returns the seconds to the deadline."""
        self._budget = budget
        self._on_start(budget)
        return self._deadline - time.monotonic()

    def end(self) -> None:
        reference, self.result = self.result, None
        try:
            result: node.Result = ray.get(reference)
        except ray.exceptions.RayError as error:
            # Ray's own monitor may kill a worker before the machine is as full as memtune allows.
            is_killed = isinstance(error, ray.exceptions.OutOfMemoryError)
            reason = Reason.OUT_OF_MEMORY if is_killed else Reason.CRASHED
            message = f"Ray gave up on this trial: {error}"
            lost = self._budget.blank_result().ended_by(reason, message)
            self.outcome = Outcome(lost, is_lost=True)
            return
        if result.outcome is None:
            assert result.refusal is not None
            raise result.refusal.rebuild()
        if self._folder:
            self._folder.take_back(result.files)
        failure = result.outcome.failure  # Only this process has the exception's class loaded.
        raised = failure.rebuild() if failure else None
        self.outcome = dataclasses.replace(result.outcome, error=raised)

    def close(self) -> None:
        reference, self.result = self.result, None
        if reference is not None and ray.is_initialized():
            ray.cancel(reference)

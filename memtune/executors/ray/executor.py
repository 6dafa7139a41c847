"""Running each task on a Ray cluster: the caller's side."""

import dataclasses
import functools
import itertools
import pickle
from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import memtune
from memtune.backends.base import Backend
from memtune.core.budget import Budget
from memtune.core.result import Reason
from memtune.errors import MemtuneError
from memtune.executors.base import Run
from memtune.executors.budget_request import BudgetRequest
from memtune.executors.child import WAKE_SECONDS
from memtune.executors.diagnosis import Outcome
from memtune.executors.local import Dispatcher
from memtune.executors.ray import node, resources
from memtune.executors.ray.resources import Resources
from memtune.process import channel
from memtune.process.folder import Folder
from memtune.process.task import Task

_MOST_RETRIES = 3


class ClusterRunner:
    """Runs tasks wherever Ray puts them. It has the interface of `ProcessRunner`, but for `run`.

    Args:
        request: Each node holds it against itself, so of the limits that `start` takes only
            whether they reserve is used.
        most_at_once: How many runs there will be at once, if the cluster has room.

    Raises:
        MemtuneError: If Ray is not connected, or the cluster cannot take such a run.
    """

    in_caller = False

    def __init__(self, backend: Backend, request: BudgetRequest, most_at_once: int | None) -> None:
        if not ray.is_initialized():
            raise MemtuneError(
                'cluster="ray" runs trials on the connected Ray cluster, and there is none. Call '
                'ray.init(address="auto") before the search.'
            )
        self.claim = Resources.of(request, resources.survey(), most_at_once)
        self._request = dataclasses.replace(request, gpus=None if self.claim.gpu_share else ())
        self._dispatcher = Dispatcher(backend, is_local=False)
        # By default Ray ends a worker after each task that had a GPU, and its fork server with it.
        # With any retries at all, it would retry without end a task that its memory monitor kills.
        options = {"max_calls": 0, "max_retries": 0, **self.claim.as_options()}
        self._task = ray.remote(**options)(node.run)
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._relay = ray.remote(num_cpus=0, scheduling_strategy=here)(node.CallRelay).remote()
        self._calls = self._relay.exchange.remote({})
        self._arrays: tuple[int, Any] | None = None
        self._runs: dict[int, _RemoteRun] = {}
        self._keys = itertools.count()

    def close(self) -> None:
        """Frees the arrays, here and in the object store."""
        self._dispatcher.close()
        self._arrays = None
        if ray.is_initialized():
            ray.kill(self._relay)

    def check(self, task: Task) -> None:
        """See `Dispatcher.check`."""
        self._dispatcher.check(task)

    def start(self, task: Task, budget: Budget, label: str | None = None) -> Run:
        """Hands a task to Ray. `serve` then takes it to its outcome."""
        packed, answer = self._dispatcher.wrap(task, self.claim.cpus, may_overwrite=True)
        arrays = self._dispatcher.packer.arrays
        if self._arrays is None or self._arrays[0] != arrays.version:
            self._arrays = arrays.version, ray.put(arrays.contents())
        sent = task.folder.read() if task.folder else {}
        key = next(self._keys)
        job = node.Job(
            memtune.__version__,
            key,
            packed,
            dataclasses.replace(self._request, reserve=True) if budget.reserve else self._request,
            self.claim.cpus,
            label,
            [self._arrays[1]],
            sent,
        )
        submit = functools.partial(self._task.remote, job, self._relay)
        self._runs[key] = _RemoteRun(submit, answer, task.folder, budget)
        return self._runs[key]

    def serve(self) -> None:
        """Waits a moment for news of any run, and acts on all that there is.

        Raises:
            MemtuneError: If a task could not be started, for a reason other than memory.
        """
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
        submit: Callable[[], Any],
        answer: Callable[[bytes], bytes],
        folder: Folder | None,
        budget: Budget,
    ) -> None:
        self.result, self.answer = submit(), answer
        self._submit, self._retries_left = submit, _MOST_RETRIES
        self._folder, self._budget = folder, budget

    def arrive(self, budget: Budget) -> None:
        """The node calls this, and so does the next if that one is lost."""
        self._budget = budget
        self.on_arrival(budget)

    def end(self) -> None:
        reference, self.result = self.result, None
        try:
            result: node.Result = ray.get(reference)
        except ray.exceptions.RayError as error:
            if self._retries_left:
                self._retries_left -= 1
                self.result = self._submit()
                return
            # Ray's own monitor may kill a worker before the machine is as full as memtune allows.
            is_killed = isinstance(error, ray.exceptions.OutOfMemoryError)
            reason = Reason.OUT_OF_MEMORY if is_killed else Reason.CRASHED
            record = self._budget.blank_result().ended_by(
                reason, f"Ray gave up on this trial: {error}"
            )
            self.outcome = Outcome(record)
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

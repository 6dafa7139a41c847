"""What runs in a Ray worker. It imports no Keras: the trial's process does that."""

import asyncio
import contextlib
import dataclasses
import itertools
import pickle
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import ray

import memtune
from memtune.budget.limits import Budget
from memtune.budget.request import BudgetRequest
from memtune.errors import DeviceError, TransferError
from memtune.executors.child import WAKE_SECONDS, ChildProcess, PackedTask
from memtune.executors.diagnosis import Outcome
from memtune.executors.ray.resources import other_version
from memtune.executors.retry import Attempt
from memtune.process import channel
from memtune.process.launcher import ForkServerLease, shared_launcher
from memtune.process.plain import Failure
from memtune.process.task import Place
from memtune.serialize import shared_arrays
from memtune.storage import files

# Ray gives a worker one task after another, and it keeps its fork server and data between them.
_WARM_SECONDS = 60.0


@dataclass(frozen=True)
class Job:
    """One run.

    Attributes:
        arrays: A reference to the large arrays, in a list so that Ray does not fetch them unasked.
        files: What the run's folder starts with, by relative path.
    """

    version: str
    key: int
    packed: PackedTask
    request: BudgetRequest
    attempt: Attempt
    seconds: float | None
    threads: int
    arrays: list[Any]
    files: Mapping[str, bytes]


@dataclass(frozen=True)
class Result:
    """How a run ended, and the files that it wrote; or why it could not start."""

    outcome: Outcome | None = None
    files: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    refusal: Failure | None = None


class CallRelay:
    """An actor beside the caller, since a Ray task cannot call its driver."""

    def __init__(self) -> None:
        self._calls: asyncio.Queue[tuple[int, int, bytes]] = asyncio.Queue()
        self._replies: dict[int, asyncio.Future[bytes]] = {}
        self._numbers = itertools.count()

    async def call(self, key: int, request: bytes) -> bytes:
        """For a run: returns the caller's reply."""
        number = next(self._numbers)
        reply = self._replies[number] = asyncio.Future[bytes]()
        self._calls.put_nowait((number, key, request))
        return await reply

    async def exchange(self, replies: Mapping[int, bytes]) -> list[tuple[int, int, bytes]]:
        """For the caller: hands over its replies, and waits for more calls."""
        for number, reply in replies.items():
            if not (waiting := self._replies.pop(number)).cancelled():
                waiting.set_result(reply)
        first = await self._calls.get()
        return [first, *(self._calls.get_nowait() for _ in range(self._calls.qsize()))]


def run(job: Job, relay: Any) -> Result:
    """The Ray task."""
    # Ray cancels a task through this handler, which a node started as a background job lacks.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def ask_caller(request: bytes) -> bytes:
        reply: bytes = ray.get(relay.call.remote(job.key, request))
        return reply

    with tempfile.TemporaryDirectory(prefix="memtune-") as folder:
        try:
            budget = _budget_here(job)
            # The deadline is by the caller's clock. A run that is cancelled gets no time at all.
            reply = ask_caller(pickle.dumps((channel.RUN, "arrive", (budget,), {})))
            seconds_left = pickle.loads(reply) or 0.0
            if isinstance(seconds_left, Failure):
                return Result(refusal=seconds_left)
            attempt = dataclasses.replace(job.attempt, deadline=time.monotonic() + seconds_left)
            place = attempt.place(budget, job.seconds, job.threads)
            files.write_tree(folder, job.files)
            outcome = _run_here(job, dataclasses.replace(place, folder=folder), ask_caller)
        except (DeviceError, TransferError) as error:  # Trying again would not help.
            return Result(refusal=Failure.of(error))
        written = files.read_tree(Path(folder), Path(folder))
    new = {name: data for name, data in written.items() if job.files.get(name) != data}
    return Result(dataclasses.replace(outcome, error=None), new)


def _budget_here(job: Job) -> Budget:
    if job.version != memtune.__version__:  # It has joined since the search began.
        raise TransferError(
            other_version(ray.util.get_node_ip_address(), memtune.__version__, job.version)
        )
    budget = job.request.resolve(None)  # Ray has left visible only the GPU that it chose.
    if job.request.gpus is None and not budget.gpus:
        raise DeviceError(
            f"Ray gave a trial a GPU on node {ray.util.get_node_ip_address()}, where no NVIDIA "
            "GPU is visible. Repair that node, or pass gpus=[] to search on the cluster's CPUs."
        )
    return budget


def _run_here(job: Job, place: Place, ask_caller: Callable[[bytes], bytes]) -> Outcome:
    environment = job.packed.environment.moved_here(job.packed.backend_name)
    packed = dataclasses.replace(job.packed, environment=environment)
    news = threading.Event()
    child = ChildProcess(packed, place, ask_caller, news)
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(contextlib.closing(ForkServerLease()))
        cleanup.callback(shared_launcher().linger, _WARM_SECONDS)
        child.begin(cleanup.enter_context(_arrays.holding(job.arrays[0])))
        cleanup.callback(child.close)
        while child.outcome is None:
            news.wait(WAKE_SECONDS)
            news.clear()
            child.advance()
        return child.outcome


class _Arrays:
    """This worker's copy of the large arrays, in a file that a trial's process can map."""

    def __init__(self) -> None:
        self._held: tuple[str, IO[bytes]] | None = None
        self._timer = threading.Timer(0, lambda: None)

    @contextlib.contextmanager
    def holding(self, reference: Any) -> Iterator[int]:
        self._timer.cancel()
        held = self._held
        if held is None or held[0] != reference.hex():
            self._drop()
            held = reference.hex(), shared_arrays.nameless_file()
            held[1].write(ray.get(reference).data)
            held[1].flush()
        try:
            yield held[1].fileno()
        finally:
            self._held, self._timer = held, threading.Timer(_WARM_SECONDS, self._drop)
            self._timer.daemon = True
            self._timer.start()

    def _drop(self) -> None:
        self._held = None  # The file closes with its last reference.


_arrays = _Arrays()

"""What trials that run side by side need of this machine, and what it has for them."""

import math
import statistics
import time
from collections.abc import Mapping

from memtune.budget.limits import Budget
from memtune.core import notes, overheads
from memtune.core.result import TrialResult
from memtune.executors.child import ChildProcess
from memtune.executors.scheduler import Scheduler, Sizes, Ticket
from memtune.meters import nvml
from memtune.meters.gpu import Gpu
from memtune.meters.machine import Machine

_HOST_MARGIN = 1.2
_LOOKING_SECONDS = 0.2
# Without a budget or an estimate, runs share out this much of a pool.
_SHARED_OUT = 0.8


class Admission:
    """Keeps a scheduler told of the machine, and of what each trial needs."""

    def __init__(self, budget: Budget, slots: int, spread: bool) -> None:
        gpus = budget.gpus
        self._scheduler = Scheduler(len(gpus), spread)
        self._budget = budget
        self._machine = Machine()
        self._overheads: list[int] = []
        self._idle_bytes = overheads.IDLE_PROCESS_WITH_CUDA if gpus else overheads.IDLE_PROCESS
        self._estimates_come = False
        self._wishes: list[tuple[Ticket, Sizes | None]] = []
        self._look_at = 0.0
        self._unknown: set[Ticket] = set()
        self._reserving: set[Ticket] = set()
        self._is_unified = any(gpu.is_integrated for gpu in gpus)
        self._when_idle = self._free()
        sharers = [slots if spread else math.ceil(slots / len(gpus)) for _ in gpus] + [slots]
        pairs = zip(self._when_idle, sharers, strict=True)
        shared_out = _SHARED_OUT / 2 if self._is_unified else _SHARED_OUT
        self._shares = [int(shared_out * free / count) for free, count in pairs]
        for gpu in gpus:
            if not (gpu.is_integrated or gpu.total_bytes or nvml.free_bytes(gpu) is not None):
                notes.say_once(
                    f"The driver does not tell how much memory {gpu.name} has, so trials run on "
                    "it one at a time."
                )

    def leave(self, ticket: Ticket, record: TrialResult) -> None:
        """Takes back what a trial had, and learns from how it ended."""
        self._scheduler.leave(ticket)
        reserved = ticket in self._reserving
        self._reserving.discard(ticket)
        self._unknown.discard(ticket)
        if record.gpu_process_bytes and record.peak_gpu_bytes and not record.peak_is_lower_bound:
            tensors = record.gpu_budget_bytes if reserved else record.peak_gpu_bytes
            if tensors:  # How much a trial without a limit has reserved is not known.
                self._overheads.append(record.gpu_process_bytes - tensors)

    def enter(self, own_gpu: bool, own_host: bool, reserves: bool) -> Ticket:
        """Queues a trial of which nothing is known yet, if asked with a pool to itself.

        Args:
            reserves: Whether it takes its whole limit, or with none its GPU, whatever its need.
        """
        gpus = len(self._budget.gpus)
        reserves |= self._budget.reserve
        own_gpu |= reserves and not self._budget.gpu_limits
        alone = {*range(gpus if own_gpu else 0), *[gpus] * own_host}
        ticket = self._scheduler.enter(self._to_start(reserves), alone)
        self._unknown.add(ticket)
        if reserves:
            self._reserving.add(ticket)
        return ticket

    def _to_start(self, reserves: bool) -> Sizes:
        """Once this search's trials are seen to ask before they allocate, a process is enough."""
        need = 0 if self._estimates_come else None
        return self._need(need, need, reserves)

    def ask(self, ticket: Ticket, predicted: TrialResult) -> None:
        """Has a started trial wait for its predicted peaks, or failing those for its budgets."""
        host = predicted.predicted_ram_bytes
        on_host = host and int(_HOST_MARGIN * host)
        need = self._need(predicted.predicted_gpu_bytes, on_host, ticket in self._reserving)
        self._scheduler.ask(ticket, need)
        self._unknown.discard(ticket)
        self._estimates_come |= host is not None
        for other in self._unknown:
            if not other.promised:
                self._scheduler.ask(other, self._to_start(other in self._reserving))

    def _need(self, on_gpu: int | None, on_host: int | None, reserves: bool) -> Sizes:
        overhead = max(0, int(statistics.median(self._overheads or [overheads.USUAL_GPU_CONTEXT])))
        most = [
            *(self._budget.gpu_limits or [None] * len(self._budget.gpus)),
            self._budget.ram_bytes,
        ]
        needs = [None if reserves else on_gpu] * len(self._budget.gpus) + [on_host]
        extras = [overhead] * len(self._budget.gpus) + [self._idle_bytes]
        sizes = []
        for need, limit, extra, share in zip(needs, most, extras, self._shares, strict=True):
            known = [size for size in (need, limit) if size is not None]
            sizes.append(min(known) + extra if known else max(share, extra))
        if self._is_unified:
            sizes[-1] += sizes[0]
        return sizes

    def admit(self, runs: Mapping[Ticket, ChildProcess]) -> list[Ticket]:
        """See `Scheduler.admit`. The machine is read now and then, while a trial waits."""
        wishes = [(ticket, ticket.wanted) for ticket in self._scheduler.tickets]
        is_due = wishes != self._wishes or time.monotonic() > self._look_at
        if not is_due or all(wanted is None for _, wanted in wishes):
            return []
        self._wishes, self._look_at = wishes, time.monotonic() + _LOOKING_SECONDS
        return self._scheduler.admit(self._capacity(runs))

    def _free(self) -> list[int]:
        host = self._machine.free_bytes() - self._machine.spare_bytes
        gpus = [_free_on(gpu, host) for gpu in self._budget.gpus]
        return [*(free - overheads.LEAST_GPU_CONTEXT for free in gpus), host]

    def _capacity(self, runs: Mapping[Ticket, ChildProcess]) -> Sizes:
        """What is free, and what the trials already hold of what they were promised."""
        capacity, gpus = self._free(), self._budget.gpus
        for pool, free in enumerate(capacity):
            here = {ticket: run for ticket, run in runs.items() if pool in ticket.promised}
            if not here:
                self._when_idle[pool] = free
            most = math.inf
            for ticket, run in here.items():
                is_gpu = pool < len(gpus)
                held = nvml.held_bytes(gpus[pool], run.pids) if is_gpu else run.held_bytes
                # It has yet to start, or no figure says what it holds of this pool.
                if held is None or self._is_unified:
                    held, most = ticket.promised[pool], self._when_idle[pool]
                capacity[pool] += min(held, ticket.promised[pool])
            if pool < len(gpus) and (size := gpus[pool].total_bytes):
                most = min(most, size - overheads.LEAST_GPU_CONTEXT)
            capacity[pool] = int(min(capacity[pool], most))
        return capacity


def _free_on(gpu: Gpu, free_on_host: int) -> int:
    """Returns what trials can have of a GPU. One whose use the driver hides is taken as empty."""
    if gpu.is_integrated:
        return free_on_host
    free = nvml.free_bytes(gpu)
    return gpu.total_bytes or 0 if free is None else free

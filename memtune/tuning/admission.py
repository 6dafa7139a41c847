"""What trials that run side by side need of this machine, and what it has for them."""

import math
import statistics
import time
from collections.abc import Mapping

from memtune.backends import notes
from memtune.budget import MIB
from memtune.isolation.limits import Limits
from memtune.isolation.run import Run
from memtune.meters import nvml
from memtune.meters.machine import Machine
from memtune.meters.nvml import Card
from memtune.records import Record
from memtune.tuning.scheduler import Scheduler, Sizes, Ticket

_SPARE_CARD_BYTES = 300 * MIB
# What a process holds on a card besides its tensors, until a trial has shown.
_UNMEASURED_OVERHEAD_BYTES = 600 * MIB
# What an idle trial holds of host memory, below the zero of `peak_ram_mb`.
_IDLE_BYTES, _IDLE_WITH_CUDA_BYTES = 128 * MIB, 768 * MIB
_HOST_MARGIN = 1.2
_LOOKING_SECONDS = 0.2
# Without a budget or an estimate, runs share out this much of a pool.
_SHARED_OUT = 0.8


class Admission:
    """Keeps a scheduler told of the machine, and of what each trial needs."""

    def __init__(self, limits: Limits, slots: int, spread: bool) -> None:
        cards = limits.gpus.cards
        self._scheduler = Scheduler(len(cards), spread)
        self._limits = limits
        self._machine = Machine()
        self._overheads: list[int] = []
        self._idle_bytes = _IDLE_WITH_CUDA_BYTES if cards else _IDLE_BYTES
        self._estimates_come = False
        self._wishes: list[tuple[Ticket, Sizes | None]] = []
        self._look_at = 0.0
        self._unknown: set[Ticket] = set()
        self._reserving: set[Ticket] = set()
        self._is_unified = any(card.is_integrated for card in cards)
        self._when_idle = self._free()
        sharers = [slots if spread else math.ceil(slots / len(cards)) for _ in cards] + [slots]
        pairs = zip(self._when_idle, sharers, strict=True)
        shared_out = _SHARED_OUT / 2 if self._is_unified else _SHARED_OUT
        self._shares = [int(shared_out * free / count) for free, count in pairs]
        for card in cards:
            if not (card.is_integrated or card.total_bytes or nvml.free_bytes(card) is not None):
                notes.say_once(
                    f"The driver does not tell how much memory {card.name} has, so trials run on "
                    "it one at a time."
                )

    def limits_for(self, ticket: Ticket) -> Limits:
        """Returns the limits of a run that may start, on the cards that it was given."""
        return self._limits.on_cards(list(ticket.promised)[:-1])

    def leave(self, ticket: Ticket, record: Record) -> None:
        """Takes back what a trial had, and learns from how it ended."""
        self._scheduler.leave(ticket)
        reserved = ticket in self._reserving
        self._reserving.discard(ticket)
        self._unknown.discard(ticket)
        if record.gpu_process_bytes and record.peak_gpu_bytes and not record.peak_is_lower_bound:
            tensors = record.gpu_budget_bytes if reserved else record.peak_gpu_bytes
            if tensors:  # How much a trial without a cap has reserved is not known.
                self._overheads.append(record.gpu_process_bytes - tensors)

    def enter(self, own_card: bool, own_host: bool, reserves: bool) -> Ticket:
        """Queues a trial of which nothing is known yet, if asked with a pool to itself.

        Args:
            reserves: Whether it takes its whole cap, or with none its GPU, whatever its need.
        """
        cards = len(self._limits.gpus.cards)
        reserves |= self._limits.gpus.reserve
        own_card |= reserves and not self._limits.gpus.limit_bytes
        alone = {*range(cards if own_card else 0), *[cards] * own_host}
        ticket = self._scheduler.enter(self._to_start(reserves), alone)
        self._unknown.add(ticket)
        if reserves:
            self._reserving.add(ticket)
        return ticket

    def _to_start(self, reserves: bool) -> Sizes:
        """Once this search's trials are seen to ask before they allocate, a process is enough."""
        need = 0 if self._estimates_come else None
        return self._need(need, need, reserves)

    def ask(self, ticket: Ticket, predicted: Record) -> None:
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

    def _need(self, on_card: int | None, on_host: int | None, reserves: bool) -> Sizes:
        gpus = self._limits.gpus
        overhead = max(0, int(statistics.median(self._overheads or [_UNMEASURED_OVERHEAD_BYTES])))
        budgets = [*(gpus.limit_bytes or [None] * len(gpus.cards)), self._limits.ram_bytes]
        needs = [None if reserves else on_card] * len(gpus.cards) + [on_host]
        extras = [overhead] * len(gpus.cards) + [self._idle_bytes]
        sizes = []
        for need, budget, extra, share in zip(needs, budgets, extras, self._shares, strict=True):
            known = [size for size in (need, budget) if size is not None]
            sizes.append(min(known) + extra if known else max(share, extra))
        if self._is_unified:
            sizes[-1] += sizes[0]
        return sizes

    def admit(self, runs: Mapping[Ticket, Run]) -> list[Ticket]:
        """See `Scheduler.admit`. The machine is read now and then, while a trial waits."""
        wishes = [(ticket, ticket.wanted) for ticket in self._scheduler.tickets]
        is_due = wishes != self._wishes or time.monotonic() > self._look_at
        if not is_due or all(wanted is None for _, wanted in wishes):
            return []
        self._wishes, self._look_at = wishes, time.monotonic() + _LOOKING_SECONDS
        return self._scheduler.admit(self._capacity(runs))

    def _free(self) -> list[int]:
        host = self._machine.free_bytes() - self._machine.spare_bytes
        cards = [_free_on(card, host) for card in self._limits.gpus.cards]
        return [*(free - _SPARE_CARD_BYTES for free in cards), host]

    def _capacity(self, runs: Mapping[Ticket, Run]) -> Sizes:
        """What is free, and what the trials already hold of what they were promised."""
        capacity, cards = self._free(), self._limits.gpus.cards
        for pool, free in enumerate(capacity):
            here = {ticket: run for ticket, run in runs.items() if pool in ticket.promised}
            if not here:
                self._when_idle[pool] = free
            most = math.inf
            for ticket, run in here.items():
                is_card = pool < len(cards)
                held = nvml.held_bytes(cards[pool], run.pids) if is_card else run.held_bytes
                # It has yet to start, or no figure says what it holds of this pool.
                if held is None or self._is_unified:
                    held, most = ticket.promised[pool], self._when_idle[pool]
                capacity[pool] += min(held, ticket.promised[pool])
            if pool < len(cards) and (size := cards[pool].total_bytes):
                most = min(most, size - _SPARE_CARD_BYTES)
            capacity[pool] = int(min(capacity[pool], most))
        return capacity


def _free_on(card: Card, free_on_host: int) -> int:
    """Returns what trials can have of a GPU. One whose use the driver hides is taken as empty."""
    if card.is_integrated:
        return free_on_host
    free = nvml.free_bytes(card)
    return card.total_bytes or 0 if free is None else free

"""Deciding which runs may have how much memory, and where. It looks at no machine itself.

Memory comes in *pools*: one for each GPU, and the host's last. A run needs the host's and one
GPU's, or every GPU's. It asks before it starts, and again once it knows its need.
No run starts where an earlier one waits, so small runs cannot hold up a large one for ever.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

Sizes = Sequence[int]
"""Bytes, for each pool."""


@dataclass(eq=False)
class Ticket:
    """One run's place in the queue.

    Attributes:
        wanted: What it is waiting for, on whichever pools it gets; `None` once it has that.
        alone: The pools that it wants to itself, should it get them.
        promised: What it has, by pool. Empty until it may start.
        ran_beside_others: Whether another run has shared a pool with it.
        whole: The pools that it has to itself.
    """

    wanted: Sizes | None
    alone: Collection[int] = ()
    promised: dict[int, int] = field(default_factory=dict)
    ran_beside_others: bool = False
    whole: frozenset[int] = frozenset()

    @property
    def gpus(self) -> list[int]:
        """The places of the GPUs that it has been given."""
        return list(self.promised)[:-1]


class Scheduler:
    """Promises memory in order of arrival, and never more than there is.

    While a run waits for a pool, no later one starts there, so a large run cannot starve. One that
    wants more than a pool has gets all of it, and finds out for itself whether that will do.

    Args:
        gpus: How many there are.
        spread: Whether each run needs every GPU.
    """

    def __init__(self, gpus: int, spread: bool = False) -> None:
        self.tickets: list[Ticket] = []
        one_each = [(gpu, gpus) for gpu in range(gpus)]
        self._placements = [tuple(range(gpus + 1))] if spread or not gpus else one_each

    def enter(self, wanted: Sizes, alone: Collection[int] = ()) -> Ticket:
        """Queues a run that has yet to start."""
        self.tickets.append(Ticket(wanted, alone))
        return self.tickets[-1]

    def ask(self, ticket: Ticket, wanted: Sizes) -> None:
        """Changes what a run wants. It must wait until `ticket.wanted` is `None` again."""
        ticket.wanted = wanted

    def leave(self, ticket: Ticket) -> None:
        """Takes back all that a run has."""
        self.tickets.remove(ticket)

    def admit(self, capacity: Sizes) -> list[Ticket]:
        """Grants what it can of `capacity`, which is all that the runs may have together.

        Returns:
            Started runs that must end and start again later. Each waits for memory that the
            others hold, while they wait for what it holds.
        """
        closed: set[int] = set()
        for ticket in self._waiting():
            if ticket.promised:  # It may overtake, since ending is how it makes room.
                options = [tuple(ticket.promised)]
            else:
                options = [pools for pools in self._placements if closed.isdisjoint(pools)]
            options.sort(key=lambda pools: self._load(ticket, pools, capacity))
            if options and (short := self._short_of(ticket, options[0], capacity)):
                closed |= short
            elif options:
                self._grant(ticket, options[0], capacity)
        return self._break_deadlock(capacity)

    def _waiting(self) -> list[Ticket]:
        return [ticket for ticket in self.tickets if ticket.wanted is not None]

    def _others(self, ticket: Ticket, pool: int) -> list[Ticket]:
        return [one for one in self.tickets if one is not ticket and pool in one.promised]

    def _load(self, ticket: Ticket, pools: Sequence[int], capacity: Sizes) -> tuple[int, ...]:
        """Sorts first the GPU that has room, then that with the fewest runs, then the roomiest."""
        others = self._others(ticket, pools[0])
        left = capacity[pools[0]] - sum(one.promised[pools[0]] for one in others)
        is_short = pools[0] in self._short_of(ticket, pools, capacity)
        is_too_small = (ticket.wanted or capacity)[pools[0]] > capacity[pools[0]]
        return is_too_small, is_short, len(others) * (not is_short), -left

    def _short_of(self, ticket: Ticket, pools: Sequence[int], capacity: Sizes) -> set[int]:
        assert ticket.wanted is not None
        short = set()
        for pool in pools:
            others, wanted = self._others(ticket, pool), ticket.wanted[pool]
            if others and (pool in ticket.alone or wanted > ticket.promised.get(pool, -1)):
                is_taken = pool in ticket.alone or any(pool in one.whole for one in others)
                if is_taken or wanted + sum(one.promised[pool] for one in others) > capacity[pool]:
                    short.add(pool)
        return short

    def _grant(self, ticket: Ticket, pools: Sequence[int], capacity: Sizes) -> None:
        wanted, ticket.wanted = ticket.wanted, None
        assert wanted is not None
        ticket.promised = {pool: max(0, min(wanted[pool], capacity[pool])) for pool in pools}
        alone = {pool for pool in pools if not self._others(ticket, pool)}
        ticket.whole = frozenset(p for p in alone if p in ticket.alone or wanted[p] > capacity[p])
        for other in (one for pool in pools for one in self._others(ticket, pool)):
            ticket.ran_beside_others = other.ran_beside_others = True

    def _break_deadlock(self, capacity: Sizes) -> list[Ticket]:
        for ticket in self._waiting():
            for pool in self._short_of(ticket, tuple(ticket.promised), capacity):
                others = self._others(ticket, pool)
                is_later = self.tickets.index(others[-1]) > self.tickets.index(ticket)
                if is_later and all(one.wanted is not None for one in others):
                    others[-1].promised, others[-1].whole = {}, frozenset()
                    return [others[-1], *self.admit(capacity)]
        return []

"""How long each tensor of a step lives: in the likely order of operations, and in every order."""

import collections
import heapq
from collections.abc import Iterator, Sequence

from memtune.backends.dataflow import Buffer, Operation

Event = tuple[Buffer, bool]
"""A buffer, and whether it is being allocated rather than freed."""

# The moments at which `certain_bytes` looks. Its work grows with their number.
_MOST_MOMENTS = 1024


def likely_events(operations: Sequence[Operation]) -> Iterator[Event]:
    """Simulates a step in the order that a dataflow executor is likely to choose."""
    readers = collections.Counter(one for operation in operations for one in operation.reads)
    for operation in _depth_first(operations):
        readers.subtract(operation.reads)
        spent = [one for one in (*operation.reads, *operation.writes) if not readers[one]]
        if operation.in_place and operation.writes:
            size = max(one.size for one in operation.writes)
            reusable = [one for one in spent if one.size == size and one in operation.reads]
            for one in reusable[:1]:
                spent.remove(one)
                yield one, False
        scratch = [Buffer(operation.scratch, "", is_gradient=True)] * bool(operation.scratch)
        yield from ((one, True) for one in (*operation.writes, *scratch))
        if operation.body:  # Its last turn, when its lists are full.
            own = {one for each in operation.body for one in each.writes}
            yield from (one for one in likely_events(operation.body) if one[0] in own)
        yield from ((one, False) for one in (*scratch, *spent))


def _depth_first(operations: Sequence[Operation]) -> Iterator[Operation]:
    """An executor's thread goes on with what it has just made ready, and with cheap work first."""
    followers: dict[Operation, list[Operation]] = collections.defaultdict(list)
    awaited = {operation: len(set(operation.after)) for operation in operations}
    for operation in operations:
        for earlier in dict.fromkeys(operation.after):
            followers[earlier].append(operation)
    cheap: list[Operation] = []
    costly: list[Operation] = []
    ready = [operation for operation in operations if not operation.after]
    while ready or cheap or costly:
        for operation in ready:
            (costly if operation.writes else cheap).append(operation)
        yield (done := (cheap or costly).pop())
        for follower in followers[done]:
            awaited[follower] -= 1
        ready = [follower for follower in followers[done] if not awaited[follower]]


def fullest(events: Sequence[Event]) -> list[Buffer]:
    """Returns the buffers that are in use when their sum is largest."""
    held = most = count = 0
    for index, (buffer, is_taken) in enumerate(events):
        held += buffer.size if is_taken else -buffer.size
        if held > most:
            most, count = held, index + 1
    return [buffer for buffer, is_held in dict(events[:count]).items() if is_held]


def certain_bytes(operations: Sequence[Operation], may_swap: bool = False) -> int:
    """Returns what a step holds at some moment, in whatever order its operations run.

    When an operation ends, a buffer is in use for certain if that operation or one that it waits
    for has written it, and one that waits for that operation has yet to read it.

    Args:
        may_swap: Whether a tensor may wait in other memory between its uses. Then an operation is
            certain only of its own tensors, and of lists, which are not moved.
    """
    moments = heapq.nlargest(_MOST_MOMENTS, operations, key=_written_bytes)
    bit = {operation: 1 << index for index, operation in enumerate(moments)}
    # Sets of moments, as bits: those that an operation must wait for, and those that wait for it.
    before: dict[Operation, int] = {}
    needed_at: dict[Buffer, int] = collections.defaultdict(int)
    used_at: dict[Buffer, int] = collections.defaultdict(int)
    for operation in operations:
        before[operation] = 0
        for earlier in operation.after:
            before[operation] |= before[earlier] | bit.get(earlier, 0)
        for buffer in operation.reads:
            needed_at[buffer] |= before[operation]
            if operation.keeps_inputs:
                needed_at[buffer] |= bit.get(operation, 0)
                used_at[buffer] |= bit.get(operation, 0)
    held = [0] * len(moments)
    since: dict[Operation, int] = collections.defaultdict(int, bit)
    for operation in reversed(operations):
        for earlier in operation.after:
            since[earlier] |= since[operation]
        for buffer in operation.writes:
            in_use = since[operation] & needed_at[buffer] if buffer.is_certain else 0
            if may_swap and buffer.pieces == 1:
                in_use &= used_at[buffer] | bit.get(operation, 0)
            while in_use:
                index = in_use.bit_length() - 1
                held[index] += buffer.size
                in_use ^= 1 << index
    return max(held, default=0)


def _written_bytes(operation: Operation) -> int:
    return sum(buffer.size for buffer in operation.writes)

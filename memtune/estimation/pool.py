"""The host memory that allocators hold, which is more than the tensors in it ever add up to.

With oneDNN, large tensors come from TensorFlow's best-fit allocator with coalescing. A freed block
stays in memory and is of use only to a later request that fits it. Otherwise they come straight
from the system, and go back at once. Small ones always come from the C library's heap.
"""

import bisect
from collections.abc import Iterable

from memtune.backends.dataflow import Buffer
from memtune.core.units import MIB
from memtune.estimation.liveness import Event, fullest

# Smaller requests go to the C library, which has its own heap.
_POOLED_FROM_BYTES = 256 * 1024
_MOST_WASTED_BYTES = 128 * MIB
_MAPPED_FROM_BYTES = 1 * MIB  # As `meters.heap` sets it for a trial.
# The heap that PyTorch leaves in gaps for each byte that it keeps. Simple cells show 2.2 to 3.4.
_MOST_GAPS_PER_BYTE = 2.8


def unpooled_bytes(events: Iterable[Event]) -> int:
    """Returns the peak without a pool. What the heap has had is of no use to a large tensor."""
    small = large = most_small = peak = 0
    for buffer, is_taken in events:
        change = buffer.size if is_taken else -buffer.size
        if is_in_heap(buffer):
            small += change
            most_small = max(most_small, small)
        else:
            large += change
        peak = max(peak, most_small + large)
    return peak


def is_in_heap(buffer: Buffer) -> bool:
    """Tells whether a buffer's blocks are too small to come straight from the system."""
    return buffer.size // buffer.pieces < _MAPPED_FROM_BYTES


def gap_bytes(events: Iterable[Event]) -> int:
    """Returns the heap that an eager forward pass frees and cannot use again.

    An aligned request asks the heap for a little more than its size, so it does not fit in the gap
    that a tensor of the same size has left between two that are kept for the backward pass. An
    unrolled recurrent layer leaves such gaps in every time step.

    On PyTorch 2.13, a `SimpleRNN(256)` over 80 steps is estimated 12% too low with these gaps, and
    62% too low without. The formula is rough: another `SimpleRNN` goes from 8% low to 38% high.
    """
    small = [one for one in events if is_in_heap(one[0]) and not one[0].is_gradient]
    kept = sum(buffer.size for buffer in fullest(small))
    taken = sum(buffer.size for buffer, is_taken in small if is_taken)
    return min(taken - kept, int(_MOST_GAPS_PER_BYTE * kept))


def touched_bytes(events: Iterable[Event]) -> int:
    """Returns the memory that the process holds after these events.

    On 14 models of `benchmarks/architectures.py`, estimates had a median error of 9% with this,
    and of 18% with the largest sum of live tensors in its place.
    """
    pool, blocks = _Pool(), {}
    small = most_small = 0
    for buffer, is_taken in events:
        piece = buffer.size // buffer.pieces
        if piece < _POOLED_FROM_BYTES:
            small += buffer.size if is_taken else -buffer.size
            most_small = max(most_small, small)
        elif is_taken:
            blocks[buffer] = [pool.take(piece) for _ in range(buffer.pieces)]
        else:
            for block in blocks.pop(buffer):
                pool.give_back(*block)
    return most_small + pool.touched_bytes()


class _Pool:
    def __init__(self) -> None:
        self._free: list[tuple[int, int]] = []  # Sizes and addresses, sorted.
        self._size_from: dict[int, int] = {}
        self._size_until: dict[int, int] = {}
        self._touched: set[tuple[int, int]] = set()
        self._region_bytes = 2 * MIB
        self._end = 0

    def take(self, size: int) -> tuple[int, int]:
        if not self._free or self._free[-1][0] < size:
            self._add_region(size)
        found, address = self._free[bisect.bisect_left(self._free, (size, 0))]
        self._unlist(address, found)
        self._touched.add((address, address + size))
        if found < 2 * size and found - size < _MOST_WASTED_BYTES:
            return address, found
        self._list(address + size, found - size)
        return address, size

    def give_back(self, address: int, size: int) -> None:
        if after := self._size_from.get(address + size):
            self._unlist(address + size, after)
            size += after
        if before := self._size_until.get(address):
            self._unlist(address - before, before)
            address, size = address - before, size + before
        self._list(address, size)

    def touched_bytes(self) -> int:
        total = reach = 0
        for start, end in sorted(self._touched):
            total += max(0, end - max(start, reach))
            reach = max(reach, end)
        return total

    def _add_region(self, least: int) -> None:
        had_to_grow = self._region_bytes < least
        while self._region_bytes < least:
            self._region_bytes *= 2
        self._list(self._end, self._region_bytes)
        self._end += self._region_bytes + 1  # The gap keeps two regions from merging.
        if not had_to_grow:
            self._region_bytes *= 2

    def _list(self, address: int, size: int) -> None:
        bisect.insort(self._free, (size, address))
        self._size_from[address] = self._size_until[address + size] = size

    def _unlist(self, address: int, size: int) -> None:
        del self._free[bisect.bisect_left(self._free, (size, address))]
        del self._size_from[address], self._size_until[address + size]

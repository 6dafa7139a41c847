"""The kernels that XLA's GPU compiler is likely to make of a step's operations.

XLA computes an elementwise result inside each kernel that reads it, and so never stores it, if that
moves fewer bytes. It starts with the result that saves most. This does the same, with a few of the
compiler's habits that matter to memory. `benchmarks/gpu_compiler.py` compares the two.
"""

import collections
import dataclasses
import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from memtune.backends.dataflow import Buffer, Operation, Role, needed_by_last

_ELEMENTWISE = {Role.ELEMENTWISE, Role.COSTLY, Role.RELU, Role.RELU_GRADIENT}


@dataclass(eq=False)
class _Kernel:
    """An operation, with those that have been fused into it.

    Attributes:
        is_costly: Whether it is too slow to be computed once for each reader.
    """

    operation: Operation
    place: int
    reads: dict[Buffer, None]
    is_costly: bool


def fuse(operations: Sequence[Operation], is_training: bool) -> list[Operation]:
    """Returns the kernels, each after the one before it."""
    kernels = _Graph(needed_by_last(operations)).fused()
    # A scatter adds to zeros, which wait for nothing and so are there from the start.
    scatters = [one.operation for one in kernels if one.operation.role is Role.SCATTER]
    ordered = [Operation("Zeros", writes=[one for each in scatters for one in each.writes])]
    for kernel in kernels:
        operation, reads = kernel.operation, list(kernel.reads)
        if operation.role is Role.SCATTER:
            operation, reads = Operation(operation.kind), [*reads, *operation.writes]
        # With as few tensors as inference has, XLA's heap seldom gains from sharing one.
        in_place = is_training and operation.role in (*_ELEMENTWISE, Role.SOFTMAX)
        changes = {"after": ordered[-1:], "in_place": in_place, "scratch": 0}
        ordered.append(dataclasses.replace(operation, reads=reads, **changes))  # type: ignore[arg-type]
    return ordered


class _Graph:
    def __init__(self, operations: Sequence[Operation]) -> None:
        self._kernels: dict[int, _Kernel] = {}
        self._writer: dict[Buffer, _Kernel] = {}
        self._readers: dict[Buffer, dict[_Kernel, None]] = collections.defaultdict(dict)
        for place, operation in enumerate(operations):
            if operation.role is not Role.VIEW and (operation.reads or operation.writes):
                self._add(place, operation)

    def _add(self, place: int, operation: Operation) -> None:
        reads = operation.reads
        if operation.role is Role.RELU_GRADIENT:  # XLA tests the ReLU's input, and not its output.
            reads = [one for buffer in reads for one in self._before_relu(buffer)]
        kernel = _Kernel(operation, place, dict.fromkeys(reads), operation.role is Role.COSTLY)
        self._kernels[place] = kernel
        self._writer.update(dict.fromkeys(operation.writes, kernel))
        for buffer in reads:
            self._readers[buffer][kernel] = None

    def _before_relu(self, buffer: Buffer) -> Iterable[Buffer]:
        writer = self._writer.get(buffer)
        return writer.reads if writer and writer.operation.role is Role.RELU else [buffer]

    def fused(self) -> list[_Kernel]:
        savings = {one: self._saving(one) for one in self._kernels.values()}
        queue = [(-saving, -one.place) for one, saving in savings.items() if saving > 0]
        heapq.heapify(queue)
        while queue:
            saving, place = heapq.heappop(queue)
            kernel = self._kernels.get(-place)
            if kernel is None or savings[kernel] != -saving:
                continue
            for other in self._fuse_into_readers(kernel):
                if savings[other] != (saving := self._saving(other)) and saving > 0:
                    heapq.heappush(queue, (-saving, -other.place))
                savings[other] = saving
        return list(self._kernels.values())

    def _readers_of(self, kernel: _Kernel) -> set[_Kernel]:
        return {one for buffer in kernel.operation.writes for one in self._readers[buffer]}

    def _saving(self, kernel: _Kernel) -> int:
        """Returns how many fewer bytes are read and written if each reader computes it itself."""
        writes, readers = kernel.operation.writes, self._readers_of(kernel)
        if (
            kernel.operation.role not in _ELEMENTWISE
            or not (readers and _size(writes))
            or (kernel.is_costly and len(readers) > 1)
            or any(one.operation.role is Role.LIBRARY for one in readers)
        ):
            return 0
        spared = sum(one.size for reader in readers for one in writes if one in reader.reads)
        added = sum(_size(kernel.reads.keys() - reader.reads.keys()) for reader in readers)
        return _size(kernel.reads) + _size(writes) + spared - added

    def _fuse_into_readers(self, kernel: _Kernel) -> set[_Kernel]:
        """Returns the kernels whose saving may have changed."""
        del self._kernels[kernel.place]
        readers = self._readers_of(kernel)
        for buffer in kernel.reads:
            del self._readers[buffer][kernel]
            self._readers[buffer].update(dict.fromkeys(readers))
        for reader in readers:
            for buffer in kernel.operation.writes:
                reader.reads.pop(buffer, None)
            reader.reads.update(kernel.reads)
            reader.is_costly |= kernel.is_costly
        sources = (buffer for reader in readers for buffer in reader.reads)
        return readers | {self._writer[one] for one in sources if one in self._writer}


def _size(buffers: Iterable[Buffer]) -> int:
    return sum(one.size for one in buffers)

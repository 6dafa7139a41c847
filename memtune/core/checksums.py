"""Telling whether an array has changed, from all of its elements."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from memtune.core.units import MIB

_BLOCK_BYTES = 64 * MIB  # Small enough for Ctrl-C to get a turn.


def blocks_of(array: NDArray[Any]) -> Iterator[memoryview]:
    """Yields the bytes of an array of numbers or text in order, without copying all at once."""
    array = array.reshape(-1) if array.flags.c_contiguous else array
    rows = max(1, _BLOCK_BYTES * len(array) // max(1, array.nbytes))
    for start in range(0, len(array), rows):
        yield np.ascontiguousarray(array[start : start + rows]).reshape(-1).view(np.uint8).data


def checksum(value: Any) -> bytes:
    """Returns a checksum of an array's shape and elements."""
    array = np.asarray(value)
    total = xxhash.xxh3_128(repr(array.shape).encode())
    for block in [repr(array.tolist()).encode()] if array.dtype.hasobject else blocks_of(array):
        total.update(block)
    return total.digest()

"""Noticing memory that climbs steadily from epoch to epoch."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from memtune.core.units import MIB

# Growth is steady after this many rises in a row, from one epoch to the next or to a later one.
_RISES, _RISE_BYTES = 4, 2 * MIB
_STRIDES = (1, 2, 3, 5, 10)

ADVICE = (
    "Look for a callback, a generator or a cache that keeps arrays, tensors or models as epochs "
    "go by."
)


class Growth(NamedTuple):
    """By how many bytes an epoch memory has grown, and over how many epochs."""

    bytes_per_epoch: float
    epochs: int

    def __str__(self) -> str:
        rate = self.bytes_per_epoch / MIB
        amount = f"{rate:.0f}" if rate >= 1 else f"{rate:.1f}"
        return f"has grown steadily over the last {self.epochs} epochs, by {amount} MiB an epoch"


def find(levels: Sequence[float]) -> Growth | None:
    """Returns how the bytes held at the end of each epoch have lately grown, if steadily."""
    for stride in _STRIDES:
        recent = levels[: -stride * _RISES - 2 : -stride]
        gains = [after - before for after, before in itertools.pairwise(recent)]
        if len(gains) == _RISES and min(gains) >= _RISE_BYTES:
            return Growth(sum(gains) / _RISES / stride, _RISES * stride)
    return None

"""Random numbers that are the same for a row in the whole batch as in its micro-batch.

A layer may mix rows for only some draws, as MixUp does. So where it draws a few numbers for each
row, the check is repeated with middle, low and high ones.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras

from memtune.compat import keras_steps

_SAMPLES = 101
_RANKS = (49, 0, 98)
_FEW = 16
# Three rows run as two and one, so a draw's length tells which rows it is for. Their numbers
# fall, so that a permutation which comes from sorting them moves the rows.
_OFFSETS = {3: [2, 1, 0], 2: [2, 1], 1: [0]}


class FixedNoise:
    """Takes the place of `keras.random` during a check on so many rows.

    Attributes:
        ranks: Those for which to repeat the check. There is one until a layer has drawn numbers.
    """

    def __init__(self, rows: int) -> None:
        self.ranks: tuple[int, ...] = _RANKS[:1]
        self._offsets = _OFFSETS if rows == max(_OFFSETS) else {}

    def applied(self, rank: int) -> AbstractContextManager[None]:
        """Covers a step. Dropout drops nothing, and shuffling reverses."""

        def draw(shape: tuple[int, ...], sample: Callable[[tuple[int, ...]], Any]) -> Any:
            rows, *rest = shape or (1,)
            if math.prod(rest) > _FEW:
                return keras.ops.broadcast_to(sample((1, *rest)), shape)
            self.ranks = _RANKS
            places = [rank + one for one in self._offsets.get(rows, [0] * rows)]
            ordered = keras.ops.sort(sample((_SAMPLES, *rest)), axis=0)
            taken = keras.ops.take(ordered, keras.ops.convert_to_tensor(places, "int32"), axis=0)
            return keras.ops.reshape(taken, shape)

        def shuffle(x: Any, axis: int = 0, seed: Any = None) -> Any:
            return keras.ops.flip(x, axis)

        return keras_steps.replacing_noise(draw, shuffle)

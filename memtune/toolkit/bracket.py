"""Finding where something stops working, when each try costs a process."""

import math
from collections.abc import Callable

PRECISION = 0.04


def find_largest(
    share_taken: Callable[[int], float | None], guess: int, slope: float, stride: float = PRECISION
) -> int:
    """Returns the largest size that takes a share of at most one, in few tries; 0 if none does.

    Args:
        share_taken: Tries a size. It returns `None` for one that is too large to finish.
        slope: About how much each further unit of size adds to the share; 0 if unknown.
        stride: How far off `guess` is likely to be, as a share of it.
    """
    fits, too_large = 0, math.inf
    size = guess
    while too_large - fits > max(1, PRECISION * fits):
        share = share_taken(size)
        if share is not None and share <= 1:
            fits, direction = size, 1
        else:
            too_large, direction = size, -1
        # The slope says how far to go. In case it keeps falling short, the least stride doubles.
        way = abs(1 - share) / slope if share is not None and slope else 0
        least = size * stride if direction > 0 else size * stride / (1 + stride)
        size += direction * max(1, int(max(way, least)))
        if way <= least:
            stride *= 2
        if not fits < size < too_large:
            size = (fits + int(too_large) + 1) // 2
    return fits

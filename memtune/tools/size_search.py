"""Finding where something stops working, when each try costs a process."""

import math
from collections.abc import Callable

PRECISION = 0.04


def find_largest(
    share_taken: Callable[[int], float | None],
    guess: int,
    slope: float,
    stride: float = PRECISION,
    *,
    fits: int = 0,
    too_large: float = math.inf,
    trusts_slope: bool = False,
) -> int:
    """Returns the largest size that takes a share of at most one, in few tries; 0 if none does.

    Args:
        share_taken: Tries a size. It returns `None` for one that is too large to finish.
        slope: About how much each further unit of size adds to the share; 0 if unknown.
        stride: How far off `guess` is likely to be, as a share of it.
        fits, too_large: What earlier tries have shown.
        trusts_slope: Whether a size is the answer as soon as the slope says that little more would
            fit. That spares the try of a larger size, which is the slowest.
    """
    size = guess
    while too_large - fits > (close := max(1, PRECISION * fits)):
        if not fits < size < too_large:
            size = fits + int(close) if math.isinf(too_large) else (fits + int(too_large) + 1) // 2
        share = share_taken(size)
        if share is not None and share <= 1:
            fits, direction = size, 1
        else:
            too_large, direction = size, -1
        # The slope says how far to go. In case it keeps falling short, the least stride doubles.
        way = abs(1 - share) / slope if share is not None and slope else 0
        if trusts_slope and slope and share is not None:
            if size == fits and way <= PRECISION * size:
                break
            way -= direction * size * PRECISION / 2  # To the middle of the sizes that would do.
        least = size * stride if direction > 0 else size * stride / (1 + stride)
        size += direction * max(1, int(max(way, least)))
        if way <= least:
            stride *= 2
    return fits

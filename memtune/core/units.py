"""Memory sizes as users write them, and sizes and times as memtune prints them."""

import contextlib
import math
import re
import warnings
from dataclasses import dataclass
from typing import overload

from memtune.core.arguments import is_number
from memtune.core.spelling import spelled
from memtune.errors import ArgumentError

MIB = 2**20

_TEXT = re.compile(r"(?P<number>\d+\.?\d*|\.\d+)\s*(?:(?P<percent>%)|(?P<unit>[kmgt])(?:i?b?))?")
_MIB_PER_UNIT = {None: 1, "k": 1 / 1024, "m": 1, "g": 1024, "t": 1024**2}
_LARGEST_MACHINE_MIB = 32 * 1024**2
# In bytes it still fits the 64-bit integers that drivers and tables use.
_MOST_MIB = 2**40


@dataclass(frozen=True)
class Size:
    """An amount of memory: a number of MiB, or a percentage of whatever holds it."""

    amount: float
    is_percent: bool = False

    def bytes_of(self, total_bytes: int) -> int:
        """Returns the size in bytes, on a GPU or machine that has `total_bytes`."""
        if self.is_percent:
            return int(total_bytes * self.amount / 100)
        return int(self.amount * MIB)


def parse_size(name: str, value: object) -> Size | None:
    """Reads the budget argument `name`; `None` means no budget.

    Raises:
        ArgumentError: If `value` is not a positive number of MiB, or text such as "4GB" or "46%".
    """
    if value is None:
        return None
    name, size = spelled(name), _read(value, takes_kib=False)
    if size is not None and size.is_percent and 0 < size.amount <= 100:
        return size
    if size is not None and not size.is_percent:
        if _LARGEST_MACHINE_MIB < size.amount < math.inf:
            _warn_of_huge_size(name, value, size.amount)
        if 1 <= size.amount < math.inf:
            return Size(min(size.amount, _MOST_MIB))
        if 0 < size.amount < 1:
            raise ArgumentError(
                f"{name}={value!r} is less than one MiB. For a share of the memory, "
                f'write {name}="{size.amount * 100:.4g}%".'
            )
    raise ArgumentError(
        f'{name} takes a positive number of MiB, text such as "4GB" or "1.5 GiB", '
        f'or a share up to "100%"; got {value!r}.'
    )


def parse_mib(name: str, value: object) -> float | None:
    """Reads a size that may be small, and is no share of anything, as MiB; `None` stays `None`.

    Raises:
        ArgumentError: If `value` is not a positive number of MiB, or text such as "500KB".
    """
    if value is None:
        return None
    size = _read(value, takes_kib=True)
    if size is None or size.is_percent or not 0 < size.amount < math.inf:
        cause = ", and no percentage" if size and size.is_percent else ""
        raise ArgumentError(
            f'{name} takes a positive number of MiB or text such as "500KB" or "1.5 GiB"{cause}; '
            f"got {value!r}."
        )
    if size.amount > _LARGEST_MACHINE_MIB:
        _warn_of_huge_size(name, value, size.amount)
    return min(size.amount, float(_MOST_MIB))


def _warn_of_huge_size(name: str, value: object, mib: float) -> None:
    if mib / MIB <= _LARGEST_MACHINE_MIB:
        remedy = f"If you meant bytes, write {name}={mib / MIB:.0f}."
    else:
        remedy = 'Give it in MiB, or as text such as "4GB".'
    warnings.warn(
        f"{name}={value!r} is more memory than any machine has: a plain number counts MiB. "
        f"{remedy} For no limit, leave {name} out.",
        stacklevel=3,
    )


def _read(value: object, takes_kib: bool) -> Size | None:
    if is_number(value):
        with contextlib.suppress(OverflowError):
            return Size(float(value))
    if isinstance(value, str) and (match := _TEXT.fullmatch(value.strip().lower())):
        if match["unit"] == "k" and not takes_kib:
            return None
        amount = float(match["number"]) * _MIB_PER_UNIT[match["unit"]]
        return Size(amount, is_percent=bool(match["percent"]))
    return None


@overload
def to_mib(size_bytes: int) -> float: ...
@overload
def to_mib(size_bytes: int | None) -> float | None: ...
def to_mib(size_bytes: int | None) -> float | None:
    """Converts bytes to MiB, keeping unknown unknown."""
    return None if size_bytes is None else size_bytes / MIB


def format_size(size_bytes: int) -> str:
    """Writes a size for a message, such as "4096 MiB"."""
    mib = size_bytes / MIB
    return f"{mib:.1f} MiB" if 0 < mib < 10 and not mib.is_integer() else f"{mib:.0f} MiB"


def format_number(value: float) -> str:
    """Writes a figure with four digits, or as many as its whole part has."""
    return f"{value:.4g}" if value < 1000 else f"{value:.0f}"


def format_mib(mib: float) -> str:
    """Writes a size that may be small, such as "512 KiB" or "13.42 MiB"."""
    return f"{format_number(mib)} MiB" if mib >= 1 else f"{format_number(mib * 1024)} KiB"


def format_duration(seconds: float) -> str:
    """Writes a time for a message or a table, such as "4.5s", "12m" or "2.5h"."""
    if seconds < 100:
        return f"{seconds:.1f}s"
    return f"{seconds / 60:.0f}m" if seconds < 6000 else f"{seconds / 3600:.1f}h"

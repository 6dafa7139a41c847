"""Checking arguments. Each error names the argument and what it takes."""

import contextlib
import datetime
import math
import numbers
import re
import warnings
from fractions import Fraction
from typing import Any, TypeGuard

import numpy as np

from memtune.errors import ArgumentError

_SECONDS_PER_UNIT: dict[str, int | Fraction] = {
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), Fraction(1, 1000)),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_TIME_PART = re.compile(r"(\d+\.?\d*|\.\d+)\s*([a-z]+)[\s,]*(?:and\s+)?")
# As a `timedelta` is printed, or with days in front as Slurm has them.
_CLOCK = re.compile(r"(?<![\d.])(?:(\d+)-)?(\d+):([0-5]?\d):([0-5]?\d(?:\.\d+)?)$")
_TWO_PARTS = re.compile(r"\s*(\d{1,4}):([0-5]\d)\s*")
_LONGEST_TIME_TEXT = 100
_TEN_YEARS = 10 * 365 * 86400


def is_number(value: object) -> TypeGuard[numbers.Real]:
    """Tells whether a value is a plain number. A truth value or NumPy's time only poses as one."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool | np.timedelta64)


def is_whole(value: object) -> bool:
    """Tells whether a value is such a number, and an integer, Python's or NumPy's."""
    return is_number(value) and isinstance(value, numbers.Integral)


def parse_choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    """Checks that the argument `name` is one of a few words."""
    if isinstance(value, str) and (word := value.strip().lower()) in choices:
        return word
    listed = " or ".join(f'"{choice}"' for choice in choices)
    raise ArgumentError(f"{name} takes {listed}; got {value!r}.")


def parse_seconds(name: str, value: object) -> float | None:
    """Reads the time limit `name`: seconds, a `timedelta`, or text such as "90m" or "1:30:00".

    Returns:
        The seconds, or `None` for no limit. One that can never be reached is none, with a warning.
    """
    if value is None:
        return None
    if isinstance(value, str) and (match := _TWO_PARTS.fullmatch(value)):
        first, second = map(int, match.groups())
        raise ArgumentError(
            f"{name}={value!r} could mean hours and minutes, or minutes and seconds. Write "
            f'"{first}h {second}m" or "{first}m {second}s".'
        )
    seconds = read_time(value)
    if not 0 < seconds < math.inf:
        raise ArgumentError(
            f'{name} takes a positive number of seconds, a timedelta, text such as "90m", "8h" or '
            f'"1:30:00", or None; got {value!r}.'
        )
    if seconds > _TEN_YEARS:
        warnings.warn(
            f"{name}={value!r} is more than ten years, so it limits nothing. Give a number of "
            f'seconds or text such as "90m", or leave {name} out for no limit.',
            stacklevel=2,
        )
        return None
    return seconds


def read_time(value: object, per_second: int = 1) -> float:
    """Returns a length of time, or NaN if the value is none.

    Args:
        per_second: How many of the result's units make a second. A plain number is in those units.
    """
    with contextlib.suppress(OverflowError, ValueError, KeyError, TypeError):
        if isinstance(value, np.ndarray) and not value.ndim:
            value = value[()]
        if isinstance(value, datetime.timedelta):
            return value.total_seconds() * per_second
        # NumPy refuses to divide months and years, and would take a time without a unit as seconds.
        if isinstance(value, np.timedelta64) and np.datetime_data(value.dtype)[0] != "generic":
            return float(value / np.timedelta64(1, "s")) * per_second
        if is_number(value):
            return float(value)
        if isinstance(value, str) and len(text := value.strip().lower()) <= _LONGEST_TIME_TEXT:
            text = _CLOCK.sub(lambda clock: "{}d {}h {}m {}s".format(*clock.groups("0")), text)
            if _TIME_PART.sub("", text):
                return float(text)
            parts = _TIME_PART.findall(text)
            seconds = sum(Fraction(count) * _SECONDS_PER_UNIT[unit] for count, unit in parts)
            return float(seconds * per_second) if parts else math.nan
    return math.nan


def parse_milliseconds(name: str, value: object) -> float | None:
    """Reads the argument `name`: milliseconds, a `timedelta`, text such as "20ms", or `None`."""
    if value is None:
        return None
    # For a latency, "20m" is likelier to be a slip than a third of an hour.
    is_slip = isinstance(value, str) and value.strip().lower().endswith("m")
    amount = math.nan if is_slip else read_time(value, per_second=1000)
    if not 0 < amount < _TEN_YEARS * 1000:
        raise ArgumentError(
            f'{name} takes a positive number of milliseconds, text such as "20ms", or None; '
            f"got {value!r}."
        )
    return amount


def parse_count(name: str, value: Any, alternative: str = "") -> int:
    """Checks that the argument `name` is a whole number of at least one."""
    if is_whole(value) and value >= 1:
        return int(value)
    raise ArgumentError(f"{name} takes a whole number of at least 1{alternative}; got {value!r}.")


def parse_optional_count(name: str, value: Any) -> int | None:
    """Checks that the argument `name` is such a number, or `None`."""
    return None if value is None else parse_count(name, value, ", or None")


def parse_flag(name: str, value: object) -> bool:
    """Checks that the argument `name` is true or false, and not a word for either."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    raise ArgumentError(f"{name} takes True or False; got {value!r}.")

"""Checking arguments. Each error names the argument and what it takes."""

import contextlib
import datetime
import math
import numbers
import re
import warnings
from typing import Any

import numpy as np

from memtune.errors import ArgumentError

_SECONDS_PER_UNIT = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_TIME_PART = re.compile(r"(\d+\.?\d*|\.\d+)\s*([a-z]+)\s*")
_MILLISECONDS = re.compile(r"(\d+\.?\d*|\.\d+)\s*(ms|s)?")
_TEN_YEARS = 10 * 365 * 86400


def is_whole(value: object) -> bool:
    """Tells whether a value is an integer, Python's or NumPy's, and not a truth value."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def parse_choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    """Checks that the argument `name` is one of a few words."""
    if isinstance(value, str) and (word := value.strip().lower()) in choices:
        return word
    listed = " or ".join(f'"{choice}"' for choice in choices)
    raise ArgumentError(f"{name} takes {listed}; got {value!r}.")


def parse_seconds(name: str, value: object) -> float | None:
    """Reads the time limit `name`: seconds, a `timedelta`, or text such as "90m" or "1h 30m".

    Returns:
        The seconds, or `None` for no limit. One that can never be reached is none, with a warning.
    """
    if value is None:
        return None
    seconds = math.nan
    with contextlib.suppress(OverflowError, ValueError, KeyError):
        seconds = _read_seconds(value)
    if not 0 < seconds < math.inf:
        raise ArgumentError(
            f'{name} takes a positive number of seconds, text such as "90m" or "8h", or None; '
            f"got {value!r}."
        )
    if seconds > _TEN_YEARS:
        warnings.warn(
            f"{name}={value!r} is more than ten years, so it limits nothing. Give a number of "
            f'seconds or text such as "90m", or leave {name} out for no limit.',
            stacklevel=2,
        )
        return None
    return seconds


def _read_seconds(value: object) -> float:
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return float(value)
    if not isinstance(value, str):
        return math.nan
    text = value.strip().lower()
    if _TIME_PART.sub("", text):
        return float(text)
    return sum(float(count) * _SECONDS_PER_UNIT[unit] for count, unit in _TIME_PART.findall(text))


def parse_milliseconds(name: str, value: object) -> float | None:
    """Reads the argument `name`: milliseconds, or text such as "20ms" or "0.5s", or `None`."""
    if value is None:
        return None
    amount = math.nan
    if isinstance(value, datetime.timedelta):
        amount = value.total_seconds() * 1000
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):
            amount = float(value)
    elif isinstance(value, str) and (match := _MILLISECONDS.fullmatch(value.strip().lower())):
        amount = float(match[1]) * (1000 if match[2] == "s" else 1)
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

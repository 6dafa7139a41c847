"""Checking arguments. Each error names the argument and what it takes."""

import math
import numbers
from typing import Any

import numpy as np

from memtune.errors import ArgumentError


def is_whole(value: object) -> bool:
    """Tells whether a value is an integer, Python's or NumPy's, and not a truth value."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def parse_choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    """Checks that the argument `name` is one of a few words."""
    if isinstance(value, str) and value in choices:
        return value
    listed = " or ".join(f'"{choice}"' for choice in choices)
    raise ArgumentError(f"{name} takes {listed}; got {value!r}.")


def parse_seconds(name: str, value: object) -> float | None:
    """Checks that the argument `name` is a time limit, or `None`."""
    if value is None:
        return None
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_number and 0 < (seconds := float(value)) < math.inf:  # type: ignore[arg-type]
        return seconds
    raise ArgumentError(f"{name} takes a positive number of seconds, or None; got {value!r}.")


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

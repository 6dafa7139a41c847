"""Filtering, sorting and exporting the memory table, as the command line asks."""

import contextlib
import difflib
import operator
import re
from collections.abc import Iterable
from typing import Any

import pandas as pd

from memtune.errors import ArgumentError
from memtune.records import Reason, Status

_COMPARISONS = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "==": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
}
_WORDS: dict[str, Iterable[str]] = {"status": Status, "reason": Reason}
_PEAKS = ("peak_gpu_mb", "peak_ram_mb", "gpu_process_mb")
_CONDITION = re.compile(rf"(.+?)({'|'.join(_COMPARISONS)})(.*)", re.DOTALL)
# A spreadsheet runs a cell that begins with one of these.
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def select(
    table: pd.DataFrame, conditions: Iterable[str], sort: str | None, descending: bool
) -> pd.DataFrame:
    """Returns the rows that meet every condition, such as "peak_ram_mb<500", in order.

    Raises:
        ArgumentError: If a condition cannot be read, or a column does not exist.
    """
    for condition in conditions:
        table = table[_meets(table, condition)]
    if sort is None:
        return table[::-1] if descending else table
    column = _column(table, sort)
    keys = column if _is_numeric(column) else column.map(str, na_action="ignore")
    return table.loc[keys.sort_values(ascending=not descending, kind="stable").index]


def _meets(table: pd.DataFrame, condition: str) -> "pd.Series[bool]":
    if not (match := _CONDITION.fullmatch(condition)):
        raise ArgumentError(
            '--where takes a column, a comparison and a value, such as "peak_ram_mb<500" or '
            f"status=completed, in quotes if it has < or >; got {condition!r}."
        )
    name, compare, text = match[1].strip(), _COMPARISONS[match[2]], match[3].strip()
    column = _column(table, name)
    if name in _WORDS and text not in (words := ["", *_WORDS[name]]):
        raise ArgumentError(f"{name} is one of {', '.join(words[1:])}; got {text!r}.")
    number = _as_number(text)
    if number is None and _is_numeric(column):
        raise ArgumentError(f"{name} holds numbers, and {text!r} is not one.")

    def holds(value: Any) -> bool:
        if number is not None and (own := _as_number(value)) is not None:
            return bool(compare(own, number))
        if isinstance(value, bool):
            return bool(compare(str(value), text.capitalize()))
        return bool(compare("" if pd.isna(value) else str(value), text))

    meets = pd.Series(list(map(holds, column.tolist())), column.index, bool)
    if column.name in _PEAKS and compare not in (operator.gt, operator.ge):
        return meets & ~table.peak_is_lower_bound  # Such a trial may need any amount more.
    return meets


def _as_number(value: Any) -> float | None:
    with contextlib.suppress(TypeError, ValueError):
        return None if isinstance(value, bool) else float(value)
    return None


def _is_numeric(column: "pd.Series[Any]") -> bool:
    return column.dtype.kind in "fiu"


def _column(table: pd.DataFrame, name: str) -> "pd.Series[Any]":
    for candidate in (name, f"hp_{name}"):
        if candidate in table:
            return table[candidate]
    nearest = difflib.get_close_matches(name, list(table.columns), n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"It has {list(table)}."
    raise ArgumentError(f"The table has no column {name!r}. {hint}")


def to_csv(table: pd.DataFrame) -> str:
    """Writes the table so that a spreadsheet shows users' text, and does not run it."""

    def as_cell(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

    cells = table.map(as_cell)
    for name, column in table.items():  # Gaps turn a column of whole numbers into floats.
        if column.dtype.kind == "f" and column.hasnans and (column.dropna() % 1 == 0).all():
            cells[name] = column.map("{:.0f}".format, na_action="ignore")
    return cells.to_csv(index=False, lineterminator="\r\n")

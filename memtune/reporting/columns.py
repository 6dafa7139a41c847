"""Prints tables in which each row takes one line, however many columns there are."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rich import box
from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from memtune.core.arguments import is_number
from memtune.core.text import as_text

# Longer text is cut. No number is as long.
_WIDEST = 32
_GAP = 2


class Column(NamedTuple):
    """A heading and its cells, as plain text."""

    heading: str
    cells: Sequence[str]
    is_numeric: bool = True

    @property
    def width(self) -> int:
        """The characters that it takes."""
        return min(_WIDEST, max(map(cell_len, [self.heading, *self.cells])))


def of_hyperparameters(rows: Sequence[Mapping[str, Any]], beside: Sequence[Column]) -> list[Column]:
    """Returns a column for each hyperparameter, with ``hp_`` in front of a name that is taken."""
    taken = {one.heading for one in beside}
    return [
        Column(
            "hp_" * (name in taken) + as_text(name),
            [as_text(row[name]) if name in row else "" for row in rows],
            all(is_number(row[name]) for row in rows if name in row),
        )
        for name in dict.fromkeys(name for row in rows for name in row)
    ]


def show(
    title: str, columns: Sequence[Column], styles: Sequence[str | None], notes: Sequence[str]
) -> None:
    """Prints the columns that fit side by side, and the rest below, again after the first."""
    console = Console(highlight=False)
    parts: list[RenderableType] = [Text(title, style="bold")]
    for group in _groups(columns, console.width):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for one in group:
            table.add_column(
                Text(one.heading),
                justify="right" if one.is_numeric else "left",
                no_wrap=True,
                max_width=_WIDEST,
            )
        for row, style in enumerate(styles):
            table.add_row(*(Text(one.cells[row]) for one in group), style=style)
        parts += [table, Text()]
    console.print(Group(*parts, Text("\n".join(notes))))


def _groups(columns: Sequence[Column], width: int) -> Iterator[list[Column]]:
    group = [columns[0]]
    for column in columns[1:]:
        if len(group) > 1 and sum(one.width + _GAP for one in group) + column.width > width:
            yield group
            group = [columns[0]]
        group.append(column)
    yield group

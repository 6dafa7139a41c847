"""Corrections to how cloudpickle takes a function apart, which is the same in all of version 3."""

import types
from typing import Any


def sharing_cells(
    reduction: tuple[Any, ...], function: types.FunctionType, cells: dict[int, types.CellType]
) -> tuple[Any, ...]:
    """Lets functions that share a variable of their closures share it once they are loaded.

    Args:
        cells: The empty cells that this pickler has used so far, by the `id` of the real ones.
    """
    if not function.__closure__:
        return reduction
    make, arguments, *rest = reduction
    closure = tuple(cells.setdefault(id(one), types.CellType()) for one in function.__closure__)
    return make, (*arguments[:-1], closure), *rest


def without_globals(reduction: tuple[Any, ...]) -> tuple[Any, ...]:
    """Leaves a function's globals out, for one that is loaded into its own module's namespace."""
    make, arguments, (attributes, slots), *rest = reduction
    return make, arguments, (attributes, slots | {"__globals__": {}}), *rest

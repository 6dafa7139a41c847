"""Comparing two descriptions.

A description is JSON. An object is a dict with a "class", and only the keys that both sides have
are compared, since another version of a library may give its objects other attributes.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

UNKNOWN = "#unknown"
"""Stands for what could not be read, and equals anything."""

_TOLERANCE = 1e-5  # A number that the user's code has computed may differ a little by machine.


class Difference(NamedTuple):
    """One place at which two descriptions differ."""

    path: tuple[str | int, ...]
    old: Any
    new: Any

    def __str__(self) -> str:
        steps = (f"[{one}]" if isinstance(one, int) else f".{one}" for one in self.path)
        place = "".join(one for one in steps if not one.startswith((".#", ".code"))).lstrip(".")
        if str(self.path[-1]).startswith("code"):
            return f"{place} has other code"
        if "#" in (str(self.old)[:1], str(self.new)[:1]):
            return f"{place} has other values"
        old, new = _shown(self.old), _shown(self.new)
        return f"{place} is {new} and was {old}" if old != new else f"{place} has other values"


def differences(old: Any, new: Any, path: tuple[str | int, ...] = ()) -> Iterator[Difference]:
    """Yields the places at which two descriptions differ."""
    if UNKNOWN in (old, new) or old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict) and old.get("class") == new.get("class"):
        for key in {**old, **new}:
            if "class" not in old or (key in old and key in new):
                yield from differences(old.get(key), new.get(key), (*path, key))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, (before, after) in enumerate(zip(old, new, strict=True)):
            yield from differences(before, after, (*path, index))
    elif not _is_close(old, new):
        yield Difference(path, old, new)


def lasting(old: Any, new: Any, again: Any) -> list[Difference]:
    """Returns the differences, without those that the same code also makes from run to run."""
    random = [one.path for one in differences(new, again)]
    return [
        one
        for one in differences(old, new)
        if not any(path[: len(one.path)] == one.path[: len(path)] for path in random)
    ]


def _is_close(old: object, new: object) -> bool:
    if not (isinstance(old, int | float) and isinstance(new, int | float)):
        return False
    is_exact = isinstance(old, int) and isinstance(new, int)
    return not is_exact and math.isclose(old, new, rel_tol=_TOLERANCE)


def _shown(value: object) -> str:
    if isinstance(value, dict):
        if value.get("class") == "array":
            return f"an array of shape {value['shape']}"
        return str(value.get("class", "a dict"))
    if isinstance(value, list):
        return f"a list of {len(value)}"
    return f"{value:.7g}" if isinstance(value, float) else repr(value)

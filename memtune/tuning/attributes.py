"""Plain data that a trial sets on the tuner comes back through `serialize.returning`."""

import warnings
from typing import Any

Changes = dict[str, Any]


class Watch:
    def __init__(self, tuner: object) -> None:
        self.changes = dict
        self.give_up = dict


def apply(tuner: object, changes: Changes) -> None:
    pass


def warn_not_plain(name: str) -> None:
    warnings.warn(f"What this trial put in {name} is not plain data.", stacklevel=1)

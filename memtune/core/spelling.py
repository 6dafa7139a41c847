"""How messages name an argument, which a command's user knows by its flag."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from unittest import mock

in_use: dict[str, str] = {}


def spelled(argument: str) -> str:
    """Returns an argument, such as ``approximate=True``, as the present user would write it."""
    return in_use.get(argument, argument)


def using(spellings: Mapping[str, str]) -> AbstractContextManager[object]:
    """Has the messages of a block, and of the processes that it starts, use other spellings."""
    return mock.patch.dict(in_use, spellings)

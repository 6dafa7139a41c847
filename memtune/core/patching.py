"""Replacing an attribute for the length of a block."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock


def patched(owner: object, name: str, value: object) -> AbstractContextManager[Any]:
    """Sets `owner.name` to `value` inside a `with` block. The attribute must exist already."""
    return mock.patch.object(owner, name, value)

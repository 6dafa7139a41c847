"""Replacing an attribute for the length of a block."""

import contextlib
from collections.abc import Iterator

_ABSENT = object()


@contextlib.contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets `owner.name` to `value`, and then puts back what `owner` itself had, if anything."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)

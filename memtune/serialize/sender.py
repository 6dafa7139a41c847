"""What the rules for one library's objects may ask of the pickler."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from memtune.process.channel import Handle

T = TypeVar("T")

Reduction = tuple[Any, ...]
"""How to build an object again, in the form of `object.__reduce__`."""


class Sender(Protocol):
    """What a backend may use to get its objects to a trial.

    Attributes:
        is_probe: See `Task`.
    """

    is_probe: bool

    def once(self, source: object, make: Callable[[], T], version: object = None) -> T:
        """Returns `make()`, cached for as long as trials need that version of `source`."""

    def fill_later(self, empty: object, attributes: dict[str, Any]) -> None:
        """Sends a Keras object's attributes after everything that refers to the object."""

    def leave_behind(self, server: object) -> Handle:
        """Keeps `server` in the caller, and returns a handle by which a trial can call it."""

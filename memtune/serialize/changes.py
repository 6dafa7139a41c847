"""Finding what a task has changed in its copies of the caller's objects.

Before the task, every object that the user's variables lead to is read one level deep. Afterwards
each is read again. A change is thus always to one object, whichever name the task reached it by.
"""

import collections
import itertools
import operator
import types
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from memtune.serialize import own_code, variables
from memtune.serialize.variables import ABSENT, Part

# How many objects a quick look covers, and how many values each may hold.
_QUICK = 1000
_NAMED = (Part.GLOBALS, Part.ATTRIBUTES, Part.CLOSURE)


class Name(NamedTuple):
    """A variable that leads to an object.

    Attributes:
        text: As the user would write it.
        word: Its last part, as the user's code mentions it.
        is_argument: Whether the object is in the arguments of `search`.
    """

    text: str
    word: str = ""
    is_argument: bool = False


@dataclass(frozen=True, eq=False)
class Change:
    """One call of `variables.write`, with the value that it replaces."""

    name: Name
    owner: Any
    part: Part
    key: Any
    value: Any
    old: Any


class _Before(NamedTuple):
    owner: Any
    part: Part
    name: Name
    contents: Any


class Watch:
    """The user's variables as they were when they arrived.

    Attributes:
        reached: Every object that they lead to and that could change, by `id`.
        learners: Those that `variables.can_learn`.
        inputs: The arrays and tables among the arguments.
    """

    def __init__(self) -> None:
        self.reached: dict[int, Any] = {}
        self.learners: list[tuple[Name, Any]] = []
        self.inputs: list[Any] = []
        self._parts: list[_Before] = []
        self._wholes: list[_Before] = []
        self._quick: list[_Before] = []
        self._globals: dict[int, _Before] = {}
        self._queue: collections.deque[tuple[Name, Any]] = collections.deque()

    def add_arguments(self, arguments: Mapping[str, Any]) -> None:
        """Starts to watch the arguments of a task."""
        for title, value in arguments.items():
            if isinstance(value, tuple | dict):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                for key, item in items:
                    self._queue.append((Name(f"{title}[{key!r}]", str(key), True), item))
            else:
                self._queue.append((Name(title, title), value))
        self._follow()

    def add_code(self, code: Iterable[Any]) -> None:
        """Starts to watch some functions and classes, and the globals that have arrived."""
        for module in own_code.in_trial():
            self._add_globals(vars(module))
        for one in code:
            self.reached[id(one)] = one
            self._add_part(one, Part.ATTRIBUTES, Name(one.__name__))
            if isinstance(one, types.FunctionType):
                self._add_part(one, Part.CLOSURE, Name(one.__qualname__))
                self._add_globals(one.__globals__)
        self._follow()

    def _add_globals(self, namespace: dict[str, Any]) -> None:
        if id(namespace) not in self._globals:
            self.reached[id(namespace)] = namespace
            name = Name(namespace.get("__name__", "__main__"))
            self._globals[id(namespace)] = self._add_part(namespace, Part.GLOBALS, name)

    def known_globals(self) -> dict[int, set[str]]:
        """Returns what `add_globals_since` takes."""
        return {key: set(before.owner) for key, before in self._globals.items()}

    def add_globals_since(self, known: Mapping[int, set[str]]) -> None:
        """Takes the globals that have appeared since for the caller's, and not for changes."""
        for key, names in known.items():
            before = self._globals[key]
            for name, value in variables.read(before.owner, Part.GLOBALS).items():
                if name not in names:
                    before.contents[name] = value
                    self._queue.append((_name_in(before, name), value))
        self._follow()

    def _add_part(self, owner: Any, part: Part, name: Name) -> _Before:
        before = _Before(owner, part, name, variables.read(owner, part))
        self._parts.append(before)
        is_small = len(before.contents) <= _QUICK and len(self._quick) < _QUICK
        if is_small or part is Part.GLOBALS:
            self._quick.append(before)
        if part in _NAMED:
            for key, value in before.contents.items():
                if not variables.is_constant(type(value)):
                    self._queue.append((_name_in(before, key), value))
        else:
            self._add_all(before.contents.values() if part is Part.ITEMS else before.contents, name)
        return before

    def _add_all(self, values: Iterable[Any], name: Name) -> None:
        if not all(map(variables.is_constant, set(map(type, values)))):
            self._queue.extend(zip(itertools.repeat(name), values))

    def _follow(self) -> None:
        while self._queue:
            name, value = self._queue.popleft()
            kind = type(value)
            if id(value) in self.reached or variables.is_constant(kind):
                continue
            self.reached[id(value)] = value
            if (contents := variables.fixed_contents(value)) is not None:
                self._add_all(contents, name)
            elif parts := variables.parts_of(kind):
                for part in parts:
                    self._add_part(value, part, name)
            elif variables.has_digest(kind):
                self._wholes.append(_Before(value, Part.STATE, name, variables.digest(value, True)))
                if name.is_argument and variables.is_data(value):
                    self.inputs.append(value)
            elif variables.can_learn(value):
                self.learners.append((name, value))

    def is_input(self, value: object) -> bool:
        """Tells whether a value is one of the `inputs`, or shares its memory with one."""
        arrays = [one for one in self.inputs if isinstance(one, np.ndarray)]
        if isinstance(value, np.ndarray):
            return any(np.may_share_memory(value, one) or value is one for one in arrays)
        return any(value is one for one in self.inputs)

    def quick_changes(self) -> list[Change]:
        """Returns the changes to the variables themselves, and to the small objects in them."""
        return [change for before in self._quick for change in _changes_to(before)]

    def changes(self) -> list[Change]:
        """Returns all changes. The value of one to a `STATE` is the object itself."""
        found = [change for before in self._parts for change in _changes_to(before)]
        for owner, part, name, digest in self._wholes:
            if variables.digest(owner) != digest:
                found.append(Change(name, owner, part, None, owner, owner))
        return found


def _name_in(before: _Before, key: Any) -> Name:
    title = before.name.text
    if before.part is Part.ITEMS:
        return before.name
    if before.part is Part.CLOSURE:
        is_default = own_code.is_special(key)
        return Name(
            f"a default argument of {title}" if is_default else f"{key} (used by {title})", key
        )
    if title == "__main__" or (title, key) == ("tuner", "hypermodel"):
        return Name(key, key)
    variable, bracket, user = title.partition(" (used by")
    return Name(f"{variable}.{key}{bracket}{user}", key)


def _changes_to(before: _Before) -> Iterator[Change]:
    owner, part, name, old = before
    new = variables.read(owner, part)
    if part is Part.ELEMENTS:
        # A bytearray makes its numbers anew, but the small ones are always the same objects.
        has_grown = len(new) >= len(old) and all(map(operator.is_, old, new))
        if not has_grown:
            yield Change(name, owner, part, False, new, old)
        elif len(new) > len(old):
            yield Change(name, owner, part, True, new[len(old) :], old)
        return
    is_same_size = len(new) == len(old)
    if is_same_size and all(map(operator.is_, old, new)):
        if all(map(operator.is_, old.values(), new.values())):
            return
    elif part is Part.ITEMS and not _has_same_order(old, new):
        yield Change(name, owner, part, ABSENT, new, old)
        return
    has_been_run = part is Part.GLOBALS and own_code.has_been_run(owner)
    for key in old if has_been_run else {**old, **new}:
        if (value := new.get(key, ABSENT)) is not old.get(key, ABSENT):
            yield Change(_name_in(before, key), owner, part, key, value, old.get(key, ABSENT))


def _has_same_order(old: dict[Any, Any], new: dict[Any, Any]) -> bool:
    kept = [key for key in old if key in new]
    return kept == list(itertools.islice(new, len(kept)))

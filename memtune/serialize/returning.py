"""Which of a trial's changes come back to the caller, and how.

An object that came from the caller is not sent back. It is named by its place in the memo that
both ends of a pickle share, so the caller's own object is changed, and aliases stay aliases.
"""

import contextlib
import functools
import io
import math
import pickle
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from memtune.core.units import MIB, format_size
from memtune.process import plain
from memtune.serialize import own_code, variables
from memtune.serialize.changes import Change
from memtune.serialize.guards import Guards, Work
from memtune.serialize.variables import ABSENT, Part

MOST_BYTES = 256 * MIB
"""How much new data one trial may send back."""

Address = str | tuple[int, int, bool]
"""A module's name, for its globals. Else the number of a series of pickles, an object's place in
its memo, and whether that function's globals are meant."""

NOT_PLAIN = (
    "What a trial put in {} is not plain data, and stays in the trial's process. Store numbers, "
    "text, arrays or containers of them (for a History, its .history), or save it to a file."
)
_TOO_LARGE = (
    "What a trial put in {} stays in the trial's process, because at most {} come back from each "
    "trial. Load large data before the search, and write large results to a file."
)
_INPUT = (
    "Your code changed {} in a separate process. Each trial gets the data of search as you passed "
    "it, so the change does not reach this process or the next trial."
)
_CACHED = (
    "The tensor that a trial put in {} stays in the trial's process, since the next trial could "
    "take it from there and would get an array. To keep its values, convert it to NumPy."
)
_DEPENDS = (
    "{} stays {}, because what a trial did to {} stays in the trial's process. Do work that is "
    "needed only once before the search."
)


class _TooLarge(Exception):
    pass


class _Pickler(plain.PlainPickler):
    """Pickles plain data, objects of the user's classes, and references to the caller's objects."""

    def __init__(self, addresses: Mapping[int, Address], room: float, file: Any = None) -> None:
        write = file.write if file else self._count
        super().__init__(types.SimpleNamespace(write=write), pickle.HIGHEST_PROTOCOL)
        self._addresses, self._room = addresses, room
        self.size_bytes, self.has_tensors = 0, False

    def _count(self, data: Any) -> None:
        self.size_bytes += memoryview(data).nbytes
        if self.size_bytes > self._room:
            raise _TooLarge

    def persistent_id(self, value: Any) -> Address | None:
        return self._addresses.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        is_tensor = not isinstance(value, type) and plain.is_tensor(value)
        if (is_tensor or kind is np.ndarray) and math.prod(value.shape) > self._room:
            raise _TooLarge  # Before it is copied.
        self.has_tensors |= is_tensor
        if isinstance(value, type | types.FunctionType):  # A library's is sent as its name.
            if own_code.is_sent(value):
                raise pickle.PicklingError(f"{value.__name__} was defined in the trial")
            return NotImplemented
        packages = plain.packages_of(kind)
        is_simple = id(kind) in self._addresses or packages & {
            "argparse",
            "keras_tuner",
            "itertools",
        }
        if value is ABSENT or (is_simple and not packages & plain.BACKEND_PACKAGES):
            return NotImplemented
        return super().reducer_override(value)


@dataclass
class Selection:
    """Sorts a trial's changes into those that come back and those that stay.

    Attributes:
        messages: For the user, by the variable that each is about.
    """

    addresses: Mapping[int, Address]
    room: int = MOST_BYTES
    messages: dict[str, str] = field(default_factory=dict)
    _sizes: dict[Change, int] = field(default_factory=dict)
    _staying: list[Change] = field(default_factory=list)
    _converted: list[Change] = field(default_factory=list)

    def add(self, change: Change, is_input: bool = False) -> None:
        """Takes a change, if it is to plain data."""
        name = change.name.text
        if is_input:
            return self._leave(change, _INPUT.format(name))
        pickler = _Pickler(self.addresses, self.room)
        try:
            if id(change.owner) not in self.addresses:
                raise pickle.PicklingError("it was made as another object was loaded")
            pickler.dump(_call_of(change))
        except _TooLarge:
            return self._leave(change, _TOO_LARGE.format(name, format_size(self.room)))
        except Exception:  # Pickling runs the code of the value's class.
            # As with `self.model = model`. Whoever reads it here later gets an `AttributeError`.
            is_scratch = change.part is Part.ATTRIBUTES and change.old is ABSENT
            return self._leave(change, None if is_scratch else NOT_PLAIN.format(name))
        self._sizes[change] = pickler.size_bytes
        if pickler.has_tensors:
            self._converted.append(change)
        return None

    def _leave(self, change: Change, message: str | None) -> None:
        self._sizes.pop(change, None)
        self._staying.append(change)
        if message:
            self.messages.setdefault(change.name.text, message)

    def keep_consistent(self, guards: Guards, other_work: Callable[[], Iterable[Work]]) -> None:
        """Leaves what is over the limit, and then whatever would be wrong without what is left.

        Args:
            other_work: Returns what else the trial has done that stays. It may be slow.
        """
        total = sum(self._sizes.values())
        for change in sorted(self._sizes, key=self._sizes.__getitem__, reverse=True):
            if total > self.room:
                total -= self._sizes[change]
                self._leave(change, _TOO_LARGE.format(change.name.text, format_size(self.room)))
        # If rows were shuffled or scaled, their labels and the validation rows were too.
        if rewritten := [one for one in self._staying if _rewrites_data(one)]:
            for change in filter(_rewrites_data, list(self._sizes)):
                self._leave_with(change, [one.name.text for one in rewritten])
        # An array that is changed in place may go by any name.
        lost = [
            Work(one.name.text, None if one.part is Part.STATE else _words(one))
            for one in self._staying
        ]
        # Code that makes a tensor only once would get an array in the next trial.
        if guards.is_mentioned("setdefault") or guards.is_mentioned("KeyError"):
            for change in self._converted:
                if change.part is Part.ITEMS and plain.is_tensor(change.value):
                    self._leave(change, _CACHED.format(change.name.text))
        converted = [Work(one.name.text, _words(one)) for one in self._converted]
        all_lost = functools.cache(lambda: [*lost, *other_work()])
        for change in list(self._sizes):
            if decided := guards.decided_by(_words(change)):
                skipped = [one for one in (*all_lost(), *converted) if one.is_among(decided)]
            else:  # The test of a flag may be out of sight.
                is_flag = isinstance(change.value, bool) and change.part is not Part.ITEMS
                skipped = all_lost() if is_flag else []
            if skipped:
                self._leave_with(change, [one.name for one in skipped])

    def _leave_with(self, change: Change, causes: Iterable[str]) -> None:
        is_short = isinstance(change.old, bool | types.NoneType)
        old = repr(change.old) if is_short else "as it was"
        names = " and ".join(list(dict.fromkeys(causes))[:3])
        self._leave(change, _DEPENDS.format(change.name.text, old, names))

    def dumps(self) -> bytes:
        """Returns what `apply` takes; nothing if nothing comes back."""
        buffer = io.BytesIO()
        if self._sizes:
            _Pickler(self.addresses, math.inf, buffer).dump(list(map(_call_of, self._sizes)))
        return buffer.getvalue()


def _call_of(change: Change) -> tuple[Any, ...]:
    value = variables.state_of(change.owner) if change.part is Part.STATE else change.value
    return change.name.text, change.owner, change.part.name, change.key, value


def _words(change: Change) -> set[str]:
    return {change.name.word, change.key} if isinstance(change.key, str) else {change.name.word}


def _rewrites_data(change: Change) -> bool:
    if change.part is Part.ELEMENTS:
        return not change.key and len(change.value) == len(change.old) > 1
    return variables.is_data(change.old)


class Memos:
    """Finds the caller's objects by their addresses, given the picklers that sent them."""

    def __init__(self, picklers: Sequence[Any]) -> None:
        self._picklers = picklers
        self._memos: dict[int, dict[int, Any]] = {}

    def find(self, address: Address) -> Any:
        """Returns one object."""
        if isinstance(address, str):
            return own_code.globals_of(address)
        series, place, means_globals = address
        if series not in self._memos:
            self._memos[series] = dict(self._picklers[series].memo.copy().values())
        found = self._memos[series][place]
        return found.__globals__ if means_globals else found


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, memos: Memos) -> None:
        super().__init__(io.BytesIO(data))
        self._memos = memos

    def persistent_load(self, address: Address) -> Any:
        return self._memos.find(address)


def apply(data: bytes, memos: Memos) -> None:
    """Makes a trial's changes to the caller's objects."""
    calls = []
    with _warning_of_failure("its variables"):
        calls = _Unpickler(data, memos).load()
    for name, owner, part, key, value in calls:
        with _warning_of_failure(name):
            variables.write(owner, Part[part], key, value)


@contextlib.contextmanager
def _warning_of_failure(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # An array may be read-only here, for example.
        message = f"What a trial did to {name} cannot be repeated in this process: {error!r}."
        warnings.warn(message, stacklevel=1)

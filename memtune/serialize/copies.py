"""A task's copies of the caller's objects, in its process. `originals` is the caller's side."""

import contextlib
import io
import pickle
import sys
import traceback
import warnings
from collections.abc import Iterable
from typing import Any

from memtune.errors import TransferError
from memtune.process import channel
from memtune.process.channel import Handle
from memtune.process.task import Task
from memtune.serialize import changes, generators, own_code, pickling

_watched: list[object] = []
_lost: list[str] = []


def note_changes(watched: Iterable[object], lost: Iterable[str] = ()) -> None:
    """Adds the findings of a task that watches some variables itself to its report.

    Args:
        watched: Their values. A container among them is not named again under another name.
        lost: The names of those that have changed, and cannot come back.
    """
    _watched.extend(one for one in watched if isinstance(one, list | dict | set))
    _lost.extend(lost)


class Copies:
    """Unpacks a payload, and takes over the caller's Keras settings.

    Raises:
        TransferError: Naming an object that cannot be loaded.
    """

    def __init__(self, data: bytes, originals: Handle) -> None:
        self._originals = originals
        self._generators: dict[int, list[tuple[object, bytes]]] = {}
        self._code: list[Any] = []
        self._watch: changes.Watch[tuple[str, int]] | None = None
        unpickler = pickle.Unpickler(io.BytesIO(data))
        try:
            own_code.import_from_caller(unpickler.load(), self._fetch)
            unpickler.load().take_over()
            (function, arguments, wants_place), contents = pickling.load(unpickler)
        except Exception as error:
            message = originals.call("explain", _place_of_failure(unpickler, error), repr(error))
            raise TransferError(message) from error  # The cause may be that memory ran out.
        del unpickler  # Its memo holds a second copy of much that it has loaded.
        self.task = Task(function, arguments, wants_place=wants_place)
        self._note_loaded(0, contents)
        self._watch = changes.Watch(lambda: changes.variables_of(self._code, arguments))

    def _note_loaded(self, number: int, contents: pickling.Contents) -> None:
        if contents.generators and (stream := self._originals.call("stream")) is not None:
            for generator in contents.generators:
                generators.derive(generator, stream)
        self._generators[number] = [(one, generators.state_of(one)) for one in contents.generators]
        self._code += contents.code

    def _fetch(self, module: str, name: str | None) -> bool:
        """See `own_code.Fetch`."""
        if not channel.is_connected():
            if module != "__main__":
                warnings.warn(
                    f"A process that a trial started imports {module} afresh, and does not see "
                    f"changes made to it since. Write import {module} in the trial's own code.",
                    stacklevel=1,
                )
            return False
        known = {one.__name__: list(vars(one)) for one in own_code.stand_ins()}
        reply = self._originals.call("send_globals", module, name, known)
        if isinstance(reply, bool):
            return reply
        number, data = reply
        with own_code.keeping_globals():
            wanted, contents = pickling.load(pickle.Unpickler(io.BytesIO(data)))
            vars(sys.modules[module]).update(wanted)
        self._note_loaded(number, contents)
        if self._watch:
            self._watch.add_new()
        return True

    def report(self) -> None:
        """Tells the caller which generators and variables the task has changed."""
        if not channel.is_connected():
            return
        # The last first, since one generator may have been sent twice.
        for number, sent in sorted(self._generators.items(), reverse=True):
            if sent:
                with contextlib.suppress(TypeError, ValueError, RuntimeError):  # A failed step's.
                    after = [generators.state_of(one) for one, _ in sent]
                    self._originals.call("take_states", number, [old for _, old in sent], after)
        assert self._watch is not None
        known = set(map(id, _watched))
        names = [name for (name, _), one in self._watch.changed().items() if id(one) not in known]
        if names or _lost:
            self._originals.call("warn_of_changes", [*_lost, *names])


def _place_of_failure(unpickler: pickle.Unpickler, error: Exception) -> int:
    """Returns the place in the memo of the object whose method raised, or else of the next one."""
    memo = unpickler.memo.copy()
    places = {id(value): place for place, value in memo.items() if value is not None}
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    return next((places[id(one)] for one in owners if id(one) in places), len(memo))

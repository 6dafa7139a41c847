"""A task's copies of the caller's objects, in its process. `originals` is the caller's side."""

import contextlib
import io
import os
import pickle
import sys
import threading
import time
import traceback
import types
import warnings
from collections.abc import Iterator
from typing import Any

import keras

from memtune.compat.keras_state import KerasState
from memtune.core.units import MIB
from memtune.errors import TransferError
from memtune.process import channel, measured
from memtune.process.channel import Handle
from memtune.process.task import Task
from memtune.serialize import generators, own_code, patches, pickling, returning, variables
from memtune.serialize.changes import Name, Watch
from memtune.serialize.guards import CHANGE_SETTINGS, CHANGE_WEIGHTS, Guards, Work
from memtune.serialize.variables import Part

# In case a trial is killed, its small changes are sent as it runs, in at most 1% of its time.
_INTERIM_SECONDS = 0.02
_INTERIM_SHARE = 0.01
_INTERIM_BYTES = MIB


class Copies:
    """Unpacks a payload, and takes over the caller's Keras settings.

    Raises:
        TransferError: Naming an object that cannot be loaded.
    """

    def __init__(self, data: bytes, originals: Handle) -> None:
        self._originals = originals
        self._generators: dict[int, list[tuple[object, bytes]]] = {}
        self._code: list[Any] = []
        self._watch = Watch()
        self._addresses: dict[int, returning.Address] = {}
        self._loaded: list[tuple[int, pickle.Unpickler]] = []
        self._fetches = self._unfinished_fetches = 0
        self._is_over = threading.Event()
        self._is_watching = False
        unpickler = pickle.Unpickler(io.BytesIO(data))
        try:
            origins, run_again = unpickler.load()
            own_code.import_from_caller(origins, run_again, self._fetch)
            unpickler.load().take_over()
            task, contents = pickling.load(unpickler)
        except Exception as error:
            message = originals.call("explain", _place_of_failure(unpickler, error), repr(error))
            raise TransferError(message) from error  # The cause may be that memory ran out.
        self.task: Task = task
        self._note_loaded(0, unpickler, contents)
        del unpickler
        self._settings, self._environment = _keras_settings(), dict(os.environ)
        if not self.task.is_probe:
            with measured.uncounted():
                self._is_watching = True
                self._watch.add_arguments(self.task.arguments)
                self._watch_loaded(self._code)
                if self.task.returns_changes:
                    threading.Thread(target=self._send_interim, name="memtune", daemon=True).start()
        self._loaded.clear()  # A memo holds a second copy of much that was loaded.

    def _note_loaded(
        self, number: int, unpickler: pickle.Unpickler, contents: pickling.Contents
    ) -> None:
        if contents.generators and (stream := self._originals.call("stream")) is not None:
            for generator in contents.generators:
                generators.derive(generator, stream)
        self._generators[number] = [(one, generators.state_of(one)) for one in contents.generators]
        self._code += contents.code
        self._guards = Guards(self._code)
        self._loaded.append((number, unpickler))

    def _watch_loaded(self, code: list[Any]) -> None:
        """Watches what has just arrived, and notes how the caller can find its originals."""
        self._watch.add_code(code)
        if not self.task.returns_changes:
            return
        reached, addresses = self._watch.reached, self._addresses
        addresses.update({id(vars(one)): one.__name__ for one in own_code.in_trial()})
        for number, unpickler in self._loaded:
            for place, value in unpickler.memo.copy().items():
                if id(value) in reached:
                    addresses.setdefault(id(value), (number, place, False))
        for function in (one for one in code if isinstance(one, types.FunctionType)):
            address = addresses.get(id(function))
            if isinstance(address, tuple) and not isinstance(
                addresses.get(id(function.__globals__)), str
            ):
                addresses[id(function.__globals__)] = (*address[:2], True)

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
        number, data, is_whole = reply
        before, unpickler = self._watch.known_globals(), pickle.Unpickler(io.BytesIO(data))
        self._unfinished_fetches += 1
        try:
            with own_code.keeping_globals():
                wanted, contents = pickling.load(unpickler)
                vars(sys.modules[module]).update(wanted)
            self._note_loaded(number, unpickler, contents)
            if self._is_watching:
                with measured.uncounted():
                    self._watch.add_globals_since(before)
                    self._watch_loaded(contents.code)
                self._loaded.clear()
        finally:
            self._fetches += 1
            self._unfinished_fetches -= 1
        return bool(is_whole)

    def _send_interim(self) -> None:
        sent, pause = b"", _INTERIM_SECONDS
        while not self._is_over.wait(pause):
            began, fetches = time.thread_time(), self._fetches
            with contextlib.suppress(Exception):  # The task changes things as they are read.
                data = self._interim_changes()
                if data != sent and fetches == self._fetches and not self._unfinished_fetches:
                    self._originals.call("keep_changes", sent := data)
            pause = max(_INTERIM_SECONDS, (time.thread_time() - began) / _INTERIM_SHARE)

    def _interim_changes(self) -> bytes:
        selection = returning.Selection(self._addresses, _INTERIM_BYTES)
        for change in self._watch.quick_changes():
            selection.add(change)
        # Weights and arrays cannot be read while they are in use, so any may have changed.
        unknown = [_training_of(name) for name, _ in self._watch.learners]
        unknown += [Work("an array", None)] if self._watch.inputs else []
        selection.keep_consistent(self._guards, lambda: [*unknown, *self._set_up()])
        return selection.dumps()

    def report(self) -> None:
        """Tells the caller which generators and variables the task has changed."""
        self._is_over.set()
        if not channel.is_connected():
            return
        # The last first, since one generator may have been sent twice.
        for number, sent in sorted(self._generators.items(), reverse=True):
            if sent:
                with contextlib.suppress(TypeError, ValueError, RuntimeError):  # A failed step's.
                    after = [generators.state_of(one) for one, _ in sent]
                    self._originals.call("take_states", number, [old for _, old in sent], after)
        changes = self._watch.changes()
        if not self.task.returns_changes:
            if changes:
                self._originals.call("warn_of_changes", [one.name.text for one in changes])
            return
        selection = returning.Selection(self._addresses)
        for change in changes:
            selection.add(change, change.part is Part.STATE and self._watch.is_input(change.owner))
        selection.keep_consistent(self._guards, lambda: [*self._trained(), *self._set_up()])
        self._originals.call("take_changes", selection.dumps(), selection.messages)

    def _trained(self) -> Iterator[Work]:
        """Names the layers and variables that are no longer like the caller's."""
        for name, value in self._watch.learners:
            try:
                original = self._originals.call("learned_by", self._addresses[id(value)])
                is_same = variables.learned_by(value) == original
            except Exception:  # After a failed step, say.
                is_same = False
            if not is_same:
                yield _training_of(name)

    def _set_up(self) -> Iterator[Work]:
        """Names the settings of this process that the user's code has changed."""
        if _keras_settings() != self._settings:
            yield Work("Keras's settings", CHANGE_SETTINGS)
        # Libraries set variables too, as they are imported.
        if os.environ != self._environment and self._guards.is_mentioned("environ"):
            yield Work("os.environ", {"environ"})


def take_over_patches(survey: patches.Survey, originals: Handle) -> None:
    """Gives this process's libraries the caller's patches, as it imports them."""

    def load(data: bytes) -> None:
        pickling.load(pickle.Unpickler(io.BytesIO(data)))

    patches.Follower(survey, originals, load).start()


def _training_of(name: Name) -> Work:
    return Work(name.text, {name.word, *CHANGE_WEIGHTS})


def _keras_settings() -> object:
    state = KerasState.capture()
    policy = getattr(state.private["dtype_policy"], "name", keras.config.floatx())
    return state.config, policy, set(state.registered)


def _place_of_failure(unpickler: pickle.Unpickler, error: Exception) -> int:
    """Returns the place in the memo of the object whose method raised, or else of the next one."""
    memo = unpickler.memo.copy()
    places = {id(value): place for place, value in memo.items() if value is not None}
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    return next((places[id(one)] for one in owners if id(one) in places), len(memo))

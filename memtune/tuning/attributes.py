"""Plain data that a trial sets on its copy of the tuner or hypermodel, brought back."""

import collections
import inspect
import warnings
from typing import Any

import keras
import keras_tuner

from memtune.process import plain
from memtune.serialize import changes, copies

Changes = dict[tuple[str, str], Any]
"""New values, by owner and attribute name."""


def _owners(tuner: keras_tuner.Tuner) -> dict[str, Any]:
    return {"tuner": tuner} | ({"hypermodel": tuner.hypermodel} if tuner.hypermodel else {})


def _values(tuner: keras_tuner.Tuner) -> Changes:
    values = {}
    for role, owner in _owners(tuner).items():
        for kind in reversed(type(owner).__mro__):  # `self.scores.append` may mean the class's.
            for name, value in vars(kind).items():
                if isinstance(value, list | dict | set) and not name.startswith("_"):
                    values[role, name] = value
        values.update({(role, name): value for name, value in vars(owner).items()})
    del values["tuner", "oracle"]
    return values


def _mark(value: object) -> object:
    """Returns something that changes when a value that is not plain is replaced or trained."""
    weights = value.weights if isinstance(value, keras.Layer) else []
    firsts = [
        keras.ops.convert_to_numpy(keras.ops.ravel(one)[:8]).tobytes() for one in weights[-4:]
    ]
    return id(value), len(weights), firsts


class Watch:
    """The attributes as they are when a run starts, and what it has made of them since."""

    def __init__(self, tuner: keras_tuner.Tuner) -> None:
        self._tuner = tuner
        self._before = _values(tuner)
        self._watch = changes.Watch(lambda: _values(tuner))
        self._marks = {key: _mark(one) for key, one in self._before.items()}

    def give_up(self) -> None:
        """For a run in parallel, whose changes would undo those of the others."""
        copies.note_changes(_values(self._tuner).values(), map(".".join, self._watch.changed()))

    def changes(self) -> Changes:
        """Returns the plain attributes that the run has set or changed."""
        changed, values = self._watch.changed(), _values(self._tuner)
        copies.note_changes(values.values())
        changes, staying = {}, []
        for key, value in values.items():
            before = self._before.get(key)
            is_changed = key in changed or key not in self._before
            is_callers = isinstance(value, collections.defaultdict) and value is before
            sent = dict(value) if is_callers else value
            if is_changed and plain.is_plain(sent):
                changes[key] = sent
            elif is_changed or _mark(value) != self._marks[key]:
                staying.append(key)
                if is_changed and before is not None:
                    warn_not_plain(".".join(key))
        # A flag that says "done already" must not outlive the work that it speaks of.
        flags = [key for key in changes if changes[key] is True and self._before.get(key) is False]
        for flag in flags:
            if work := [".".join(key) for key in staying if key[0] == flag[0]]:
                del changes[flag]
                _warn(
                    f"{'.'.join(flag)} stays False, because what this trial did to {work[0]} stays "
                    "in the trial's process. Do work that is needed only once before the search."
                )
        return changes


def warn_not_plain(name: str) -> None:
    """Says that an attribute cannot come back."""
    _warn(
        f"What this trial put in {name} is not plain data, and stays in the trial's process. Store "
        "numbers, text, arrays or containers of them (for a History, its .history), or save it to "
        "a file."
    )


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def apply(tuner: keras_tuner.Tuner, changes: Changes) -> None:
    """Sets the attributes. A list or dict is changed in place, for whoever else refers to it."""
    owners = _owners(tuner)
    for (role, name), value in changes.items():
        old = inspect.getattr_static(owners[role], name, None)
        is_alike = isinstance(old, type(value))
        if is_alike and isinstance(old, list):
            old[:] = value
        elif is_alike and isinstance(old, dict | set):
            old.clear()
            old.update(value)
        else:
            vars(owners[role])[name] = value

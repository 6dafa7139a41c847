"""Plain data that a trial sets on its copy of the tuner or hypermodel, brought back."""

import contextlib
import pickle
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras_tuner

from memtune.isolation import plain, shared

Changes = dict[tuple[str, str], Any]
"""New values, by owner and attribute name."""


class _Digester(plain.PlainPickler):
    """Pickles only for comparison, so a large array stands for itself by place and checksum."""

    def reducer_override(self, value: Any) -> Any:
        if shared.is_large_array(value):
            return tuple, ((value.ctypes.data, value.shape, shared.fingerprint(value)),)
        if hasattr(value, "numpy") and hasattr(value, "shape"):
            return int, (id(value),)
        return super().reducer_override(value)


def _owners(tuner: keras_tuner.Tuner) -> dict[str, Any]:
    return {"tuner": tuner} | ({"hypermodel": tuner.hypermodel} if tuner.hypermodel else {})


def _values(tuner: keras_tuner.Tuner) -> Changes:
    return {
        (role, name): value
        for role, owner in _owners(tuner).items()
        for name, value in vars(owner).items()
        if (role, name) != ("tuner", "oracle")
    }


def _digest(value: object) -> bytes | None:
    try:
        return plain.dumps(value, _Digester)
    except pickle.PicklingError:
        return None


@contextlib.contextmanager
def watching(tuner: keras_tuner.Tuner, send: Callable[[Changes], None]) -> Iterator[None]:
    """Sends the plain attributes that the block set or changed, even if it raises."""
    before = {key: (_digest(value), value is None) for key, value in _values(tuner).items()}
    try:
        yield
    finally:
        changes = {}
        for key, value in _values(tuner).items():
            digest, (old_digest, was_none) = _digest(value), before.get(key, (None, True))
            if digest is not None and digest != old_digest and plain.is_plain(value):
                changes[key] = value
            elif digest is None and old_digest is not None and not was_none:
                warnings.warn(
                    f"What this trial put in {'.'.join(key)} is not plain data, and stays in the "
                    "trial's process. Store numbers, text, arrays or containers of them (for a "
                    "History, its .history), or save it to a file.",
                    stacklevel=1,
                )
        send(changes)


def apply(tuner: keras_tuner.Tuner, changes: Changes) -> None:
    """Sets the attributes. A list or dict is changed in place, for whoever else refers to it."""
    owners = _owners(tuner)
    for (role, name), value in changes.items():
        old = vars(owners[role]).get(name)
        if type(old) is type(value) and isinstance(old, list):
            old[:] = value
        elif type(old) is type(value) and isinstance(old, dict | set):
            old.clear()
            old.update(value)
        else:
            vars(owners[role])[name] = value

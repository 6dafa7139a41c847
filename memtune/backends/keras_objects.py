"""How Keras's own objects travel to a trial, whatever the back end."""

import io
import threading
from typing import Any

import keras
import numpy as np
from keras.src.saving import object_registration
from keras.src.saving.keras_saveable import KerasSaveable

from memtune.backends.base import Carrier, Reduction
from memtune.patching import patched

_LOCK = type(threading.Lock())


def reduce(value: Any, carrier: Carrier) -> Reduction | None:
    """See `Backend.reduce`."""
    if type(value).__reduce__ is KerasSaveable.__reduce__:  # A model, layer, optimizer or metric.
        return _load, carrier.once(value, lambda: _save(value))
    # The iterators of `ImageDataGenerator`, and those modelled on them, guard an index with a lock.
    if isinstance(value, keras.utils.PyDataset) and not hasattr(value, "__setstate__"):
        state = value.__getstate__()
        if isinstance(state, dict) and (locks := [n for n in state if type(state[n]) is _LOCK]):
            return _with_locks, (type(value), locks), {n: state[n] for n in state if n not in locks}
    return None


def _save(value: Any) -> tuple[Any, Any, dict[str, Any]]:
    """Pickles as Keras does, noting the user's classes and functions, which loading needs."""
    custom: dict[str, Any] = {}
    name_of = object_registration.get_registered_name

    def note(member: Any) -> Any:
        name = name_of(member)
        if not (getattr(member, "__module__", None) or "keras.").startswith("keras."):
            custom[name] = member
        return name

    with patched(object_registration, "get_registered_name", note):
        load, (archive,) = value.__reduce__()
    return load, np.frombuffer(archive.getbuffer(), np.uint8), custom  # An array, to be shared.


def _load(load: Any, saved: Any, custom: dict[str, Any]) -> Any:
    with keras.saving.custom_object_scope(custom):
        return load(io.BytesIO(saved))


def _with_locks(kind: type, names: list[str]) -> object:
    dataset: object = object.__new__(kind)
    vars(dataset).update({name: threading.Lock() for name in names})
    return dataset

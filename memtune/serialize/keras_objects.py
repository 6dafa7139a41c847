"""How Keras's own objects are sent to a trial, whatever the backend.

Keras pickles a model or a layer by saving it, and builds a new one from its config. That loses
whatever `get_config` leaves out, and gives two objects that shared a layer one each. So they are
sent attribute by attribute, and the indexes that Keras keeps by `id` are made again.
"""

import collections
import io
import threading
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from memtune.compat import keras_copying
from memtune.core.checksums import checksum
from memtune.serialize.sender import Reduction, Sender

_LOCK = type(threading.Lock())
_CONTAINERS = (collections.OrderedDict, dict, list, set)


def reduce(value: Any, sender: Sender) -> Reduction | None:
    """See `backend_objects.reduce`."""
    kind = type(value)
    if _is_copied_by_attribute(kind):
        # Following each layer to the next at once would recurse as deep as the model is.
        sender.fill_later(value, keras_copying.attributes_of(value))
        return object.__new__, (type(value),)  # Reading a deferred variable changes its class.
    if isinstance(value, _CONTAINERS) and keras_copying.is_tracked_container(kind):
        plain: Any = next(base for base in _CONTAINERS if isinstance(value, base))
        return kind, (plain(value),), vars(value)
    if keras_copying.is_dynamic_backend(kind):  # Unpickled as usual, it would recurse for ever.
        return kind, (value.name,)
    # The iterators of `ImageDataGenerator`, and those modelled on them, guard an index with a lock.
    if isinstance(value, keras.utils.PyDataset) and not hasattr(value, "__setstate__"):
        state = value.__getstate__()
        if isinstance(state, dict) and (locks := [n for n in state if type(state[n]) is _LOCK]):
            return _with_locks, (kind, locks), {n: state[n] for n in state if n not in locks}
    return None


def _is_copied_by_attribute(kind: Any) -> bool:
    """Tells whether a class is one that Keras saves, and has no pickling of the user's own."""
    if kind.__reduce__ is object.__reduce__:
        return issubclass(kind, keras.Operation | keras.Variable)
    return kind.__reduce__ is keras.Layer.__reduce__


def parts_of(model: Any) -> list[Any]:
    """Returns a model's layers, itself included, its optimizer, and the variables of both."""
    optimizer = getattr(model, "optimizer", None)
    state = [optimizer, *optimizer.variables] if isinstance(optimizer, keras.Optimizer) else []
    return [*keras_copying.all_layers(model), *model.variables, *state]


def checksums(weights: Iterable[Any]) -> list[bytes]:
    """Returns a checksum of each of some variables, of Keras or of any backend."""
    on_host = (one.detach().cpu().float() if hasattr(one, "detach") else one for one in weights)
    return [checksum(one.numpy()) for one in on_host]


def is_layer(value: object) -> bool:
    """Tells whether `reduce_by_saving` can take a value."""
    return isinstance(value, keras.Layer)


def reduce_by_saving(layer: Any, sender: Sender) -> Reduction:
    """Sends a layer as a saved file, if it holds something that only its constructor can make."""
    return _load, sender.once(layer, lambda: _save(layer), checksums(layer.variables))


def _save(layer: Any) -> tuple[Any, Any, dict[str, Any]]:
    load, archive, custom = keras_copying.save(layer)
    return load, np.frombuffer(archive.getbuffer(), np.uint8), custom  # An array, to be shared.


def _load(load: Any, saved: Any, custom: dict[str, Any]) -> Any:
    with keras.saving.custom_object_scope(custom):
        return load(io.BytesIO(saved))


def _with_locks(kind: type, names: list[str]) -> object:
    dataset: object = object.__new__(kind)
    vars(dataset).update({name: threading.Lock() for name in names})
    return dataset

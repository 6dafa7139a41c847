"""How Keras's own objects are sent to a trial, whatever the backend.

Keras pickles a model or a layer by saving it, and builds a new one from its config. That loses
whatever `get_config` leaves out, and gives two objects that shared a layer one each. So they are
sent attribute by attribute, and the indexes that Keras keeps by `id` are made again.
"""

import collections
import io
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras.src.ops.function import Function, make_node_key
from keras.src.saving import object_registration
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.utils import tracking
from keras.src.utils.backend_utils import DynamicBackend

from memtune.core.checksums import checksum
from memtune.core.patching import patched
from memtune.serialize.sender import Reduction, Sender

_LOCK = type(threading.Lock())
_TRACES = ("train_function", "test_function", "predict_function", "_eval_epoch_iterator")
_BY_KEY = ("_trainable_variables_indices", "_exclude_from_weight_decay", "_weight_decay_by_var_key")
_KEY = "memtune_key"
_CONTAINERS = (collections.OrderedDict, dict, list, set)


def reduce(value: Any, sender: Sender) -> Reduction | None:
    """See `backend_objects.reduce`."""
    kind = type(value)
    if isinstance(value, KerasSaveable | keras.Operation | keras.Variable) and _pickles_by_default(
        value
    ):
        # Following each layer to the next at once would recurse as deep as the model is.
        sender.fill_later(value, _state_of(value))
        return object.__new__, (type(value),)  # Reading a deferred variable changes its class.
    if kind.__module__ == tracking.__name__ and isinstance(value, _CONTAINERS):
        plain: Any = next(base for base in _CONTAINERS if isinstance(value, base))
        return kind, (plain(value),), vars(value)
    if kind is DynamicBackend:  # Asked for any attribute before it has its own, it recurses.
        return kind, (value._backend,)
    # The iterators of `ImageDataGenerator`, and those modelled on them, guard an index with a lock.
    if isinstance(value, keras.utils.PyDataset) and not hasattr(value, "__setstate__"):
        state = value.__getstate__()
        if isinstance(state, dict) and (locks := [n for n in state if type(state[n]) is _LOCK]):
            return _with_locks, (kind, locks), {n: state[n] for n in state if n not in locks}
    return None


def _pickles_by_default(value: Any) -> bool:
    return type(value).__reduce__ in (KerasSaveable.__reduce__, object.__reduce__)


def _state_of(value: Any) -> dict[str, Any]:
    key = {_KEY: _key_of(value)} if isinstance(value, keras.Variable) else {}
    return key | {name: None if name in _TRACES else one for name, one in vars(value).items()}


def _key_of(variable: Any) -> Any:
    """Returns what optimizers know a variable by, in this process."""
    return keras.Optimizer._var_key(None, variable)


def fill(objects: Sequence[tuple[Any, dict[str, Any]]]) -> None:
    """Gives the empty objects that `reduce` sent their attributes."""
    for value, state in objects:
        vars(value).update(state)
    keys = {vars(value).pop(_KEY): _key_of(value) for value, state in objects if _KEY in state}
    for value, state in objects:
        if tracker := state.get("_tracker"):
            stores = tracker.config.items()
            tracker.stored_ids = {name: set(map(id, store)) for name, (_, store) in stores}
        if isinstance(value, Function):
            nodes = [node for level in value._nodes_by_depth.values() for node in level]
            vars(value)["_nodes"] = {
                make_node_key(node.operation, node.operation._inbound_nodes.index(node))
                for node in nodes
            }
        if isinstance(value, keras.Optimizer):
            for name in state.keys() & _BY_KEY:
                vars(value)[name] = _with_keys(state[name], keys)


def _with_keys(index: Any, keys: dict[Any, Any]) -> Any:
    if isinstance(index, Mapping):
        return {keys[key]: one for key, one in index.items() if key in keys}
    return {keys[key] for key in index if key in keys}


def parts_of(model: Any) -> list[Any]:
    """Returns a model's layers, itself included, its optimizer, and the variables of both."""
    optimizer = getattr(model, "optimizer", None)
    state = [optimizer, *optimizer.variables] if isinstance(optimizer, keras.Optimizer) else []
    return [*model._flatten_layers(), *model.variables, *state]


def is_layer(value: object) -> bool:
    """Tells whether `reduce_by_saving` can take a value."""
    return isinstance(value, keras.Layer)


def reduce_by_saving(layer: Any, sender: Sender) -> Reduction:
    """Sends a layer that holds something that cannot be sent, in the hope that it makes it anew."""
    weights = [checksum(keras.ops.convert_to_numpy(one)) for one in layer.variables]
    return _load, sender.once(layer, lambda: _save(layer), weights)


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

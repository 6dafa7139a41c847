"""Copying Keras's objects attribute by attribute, which takes knowing what those attributes are."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras

from memtune.compat import versions
from memtune.core.patching import patched

_TRACES = ("train_function", "test_function", "predict_function", "_eval_epoch_iterator")
# An optimizer's indexes of variables. Keras 3.10 does not have the last.
_BY_KEY = ("_trainable_variables_indices", "_exclude_from_weight_decay", "_weight_decay_by_var_key")
_KEY = "memtune_key"


@versions.needed_to(versions.RUNNING)
def all_layers(model: Any) -> list[Any]:
    """Returns a model and every layer in it, at any depth."""
    return list(model._flatten_layers())


def before_assignment(act: Callable[[Any], None]) -> AbstractContextManager[None]:
    """Calls `act(variable)` whenever any variable is about to be given a value."""
    assign = keras.Variable.assign

    def act_and_assign(variable: Any, value: Any) -> Any:
        act(variable)
        return assign(variable, value)

    return patched(keras.Variable, "assign", act_and_assign)


def is_tracked_container(kind: type) -> bool:
    """Tells whether a list, dict or set is of the kind that Keras keeps on a layer."""
    return kind.__module__ == "keras.src.utils.tracking"


def is_dynamic_backend(kind: type) -> bool:
    """Tells whether this is the class by which a preprocessing layer switches backends."""
    return (kind.__module__, kind.__name__) == ("keras.src.utils.backend_utils", "DynamicBackend")


@versions.needed_to(versions.COPYING)
def attributes_of(value: Any) -> dict[str, Any]:
    """Returns what `fill` needs to make a copy: all of an object's attributes but its traces."""
    _check_indexes()
    key = {_KEY: _key_of(value)} if isinstance(value, keras.Variable) else {}
    return key | {name: None if name in _TRACES else one for name, one in vars(value).items()}


@versions.needed_to(versions.COPYING)
def fill(objects: Sequence[tuple[Any, dict[str, Any]]]) -> None:
    """Gives empty objects their attributes, and rebuilds the indexes that Keras keeps by `id`."""
    for value, state in objects:
        vars(value).update(state)
    keys = {vars(value).pop(_KEY): _key_of(value) for value, state in objects if _KEY in state}
    for value, state in objects:
        if tracker := state.get("_tracker"):
            stores = tracker.config.items()
            tracker.stored_ids = {name: set(map(id, store)) for name, (_, store) in stores}
        if isinstance(value, keras.Function):
            vars(value)["_nodes"] = _node_keys(value)
        if isinstance(value, keras.Optimizer):
            for name in state.keys() & _BY_KEY:
                vars(value)[name] = _with_keys(state[name], keys)


def _check_indexes() -> None:
    """Looks for the indexes that `fill` rebuilds. With a stale one, a copy would train wrongly."""
    versions.require_names("keras.src.layers.layer", "_tracker")
    versions.require_names("keras.src.ops.function", "_nodes", "make_node_key")
    versions.require_names("keras.src.optimizers.base_optimizer", *_BY_KEY[:2])
    versions.require_names("keras.src.utils.tracking", "TrackedList", "stored_ids")


def _key_of(variable: Any) -> Any:
    """Returns what optimizers know a variable by, in this process."""
    return keras.Optimizer._var_key(None, variable)


def _node_keys(function: Any) -> set[str]:
    from keras.src.ops.function import make_node_key

    nodes = [node for level in function._nodes_by_depth.values() for node in level]
    for node in nodes:
        if node not in node.operation._inbound_nodes:  # Loading a best model has undone the call.
            node.operation._inbound_nodes.append(node)
    return {make_node_key(one.operation, one.operation._inbound_nodes.index(one)) for one in nodes}


def _with_keys(index: Any, keys: dict[Any, Any]) -> Any:
    if isinstance(index, Mapping):
        return {keys[key]: one for key, one in index.items() if key in keys}
    return {keys[key] for key in index if key in keys}


@versions.needed_to(versions.COPYING)
def save(layer: Any) -> tuple[Any, Any, dict[str, Any]]:
    """Pickles a layer as Keras does.

    Returns:
        The function that loads it, the `BytesIO` that this takes, and the user's classes and
        functions that loading needs, by name.
    """
    from keras.src.saving import object_registration

    custom: dict[str, Any] = {}
    name_of = object_registration.get_registered_name

    def note(member: Any) -> Any:
        name = name_of(member)
        if not (getattr(member, "__module__", None) or "keras.").startswith("keras."):
            custom[name] = member
        return name

    with patched(object_registration, "get_registered_name", note):
        load, (archive,) = layer.__reduce__()
    return load, archive, custom

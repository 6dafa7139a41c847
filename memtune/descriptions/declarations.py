"""Comparing the declarations of hyperparameters."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import keras_tuner

_MOST_BUILDS = 32


def key_of(hp: Any) -> str:
    """Returns what keras-tuner knows a declaration by: its name and its conditions."""
    return json.dumps([hp.name, [one.get_config() for one in hp.conditions]])


def is_same(one: Any, other: Any) -> bool:
    """Tells whether two declarations say the same."""
    first, second = (json.dumps(hp.get_config(), default=str) for hp in (one, other))
    return type(one) is type(other) and first == second


def space_of(declarations: Iterable[Any]) -> keras_tuner.HyperParameters:
    """Returns a space of some declarations, with their defaults as its values."""
    space = keras_tuner.HyperParameters()
    space.merge(list(declarations))
    return space


def values_of_added(hp: keras_tuner.HyperParameters, names: set[str]) -> Iterator[dict[str, Any]]:
    """Yields a few values for new hyperparameters, of which one may give an old trial's model."""
    added = {one.name: one for one in hp.space if one.name in names}
    choices = (itertools.islice(one.values, _MOST_BUILDS) for one in added.values())
    for values in itertools.islice(itertools.product(*choices), _MOST_BUILDS * bool(added)):
        yield dict(zip(added, values, strict=True))

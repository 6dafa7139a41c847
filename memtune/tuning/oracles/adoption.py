"""Teaching pruning to an oracle that was made without it."""

import functools

import keras_tuner

from memtune.tuning.oracles.algorithms import ADAPTED
from memtune.tuning.oracles.base import Oracle
from memtune.tuning.oracles.grid import GridWalk
from memtune.tuning.oracles.storage import StoredOracle


def adopt(oracle: keras_tuner.Oracle) -> Oracle:
    """Changes an oracle's class, in place, since its owner may hold on to the object."""
    knew_pruning = isinstance(oracle, Oracle)
    kind: type = getattr(oracle, "adopted_from", type(oracle))
    oracle.__class__ = _pruning_class(kind)
    adopted: Oracle = oracle
    if not knew_pruning:
        adopted.learn_pruning()
    return adopted


@functools.cache
def _pruning_class(kind: type) -> type:
    """Puts `Oracle` above a class's own overrides, and storage and the grid beneath them."""
    teacher = next((ours for stock, ours in ADAPTED.items() if issubclass(kind, stock)), Oracle)
    if issubclass(kind, teacher):
        return kind
    if kind in ADAPTED:
        return teacher
    if issubclass(kind, Oracle):
        return type(kind.__name__, (kind, teacher), {"adopted_from": kind})
    beneath = [one for one in (GridWalk, StoredOracle) if issubclass(teacher, one)]
    return type(kind.__name__, (teacher, kind, *beneath), {"adopted_from": kind})

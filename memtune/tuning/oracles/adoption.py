"""Adding memtune's rules to an oracle that the user made from keras-tuner's classes.

memtune's own tuners create their oracles from ordinary subclasses, and do not come through here.

The user's oracle cannot be wrapped or copied instead. `tuner.oracle` must be that very object, and
its methods must follow the rules whoever calls them, as when its own `populate_space` calls
`self.get_best_trials()`. So it becomes an instance of a subclass of its class.
"""

import functools

import keras_tuner

from memtune.compat import oracle_hooks
from memtune.tuning.oracles import algorithms
from memtune.tuning.oracles.base import Oracle
from memtune.tuning.oracles.grid import GridOrder
from memtune.tuning.oracles.recovery import Resumable

_COUNTERPARTS: dict[type, type[Oracle]] = {
    keras_tuner.oracles.HyperbandOracle: algorithms.HyperbandOracle,
    keras_tuner.oracles.GridSearchOracle: algorithms.GridSearchOracle,
    keras_tuner.oracles.BayesianOptimizationOracle: algorithms.BayesianOptimizationOracle,
}


def adopt(oracle: keras_tuner.Oracle) -> None:
    """Makes an oracle a `memtune.Oracle` for its algorithm, unless it is one already."""
    matches = (ours for theirs, ours in _COUNTERPARTS.items() if isinstance(oracle, theirs))
    rules: type = next(matches, Oracle)
    if isinstance(oracle, rules):
        return
    is_set_up = isinstance(oracle, Oracle)
    kind: type = type(oracle)
    oracle_hooks.change_class(oracle, _subclass(kind, rules))
    if not is_set_up:
        oracle.set_up_pruning()


@functools.cache
def _subclass(kind: type, rules: type) -> type:
    """Returns a class in which `rules` wraps the methods of `kind`."""
    if issubclass(rules, kind):
        return rules
    if issubclass(kind, Oracle):
        return type(kind.__name__, (kind, rules), {})
    # The overrides in `kind` reach these through `super()`.
    replacements = [one for one in (GridOrder, Resumable) if issubclass(rules, one)]
    return type(kind.__name__, (rules, kind, *replacements), {})

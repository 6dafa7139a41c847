"""Grid search's next combination, worked out from the trials so far.

keras-tuner keeps its place in a list that it does not save. It also goes wrong if one name
has another range under another condition, or if a worker is the first to declare a condition's
parent. With one worker, the order here is keras-tuner's.
"""

import collections
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import keras_tuner
from keras_tuner.engine.trial import Trial, TrialStatus

from memtune.compat.oracle_hooks import ExactValues

Values = Mapping[str, Any]


def first_untried(space: Sequence[Any], tried: Sequence[Values]) -> dict[str, Any] | None:
    """Returns the first combination of the grid that no trial stands for; `None` if there is none.

    A trial stands for every value of a hyperparameter that it lacks. If it has ended, it never read
    that hyperparameter, so another value would repeat it. If it is running, it may yet declare it.
    """

    def complete(chosen: dict[str, Any], matching: Sequence[Values]) -> dict[str, Any] | None:
        # A worker sends its hyperparameters sorted by type, so one may come before its parent.
        active = (
            hp
            for hp in space
            if hp.name not in chosen and all(one.is_active(chosen) for one in hp.conditions)
        )
        if (hp := next(active, None)) is None:
            return None if matching else chosen
        lacking = [values for values in matching if hp.name not in values]
        by_value = collections.defaultdict(list)
        for values in matching:
            if hp.name in values:
                by_value[_key(values[hp.name])].append(values)
        others = (one for one in hp.values if _key(one) != _key(hp.default)) if by_value else ()
        for value in itertools.chain([hp.default], others):
            found = complete({**chosen, hp.name: value}, lacking + by_value[_key(value)])
            if found is not None:
                return found
        return None

    return complete({}, tried)


def _key(value: Any) -> Any:
    """Returns something that can be hashed and equals itself, which a list or a NaN does not."""
    return value if isinstance(value, str | int | float) and value == value else repr(value)


class GridOrder(keras_tuner.oracles.GridSearchOracle, ExactValues):
    """Takes the place of keras-tuner's `populate_space`, also for a subclass's `super()`."""

    lost_trials: set[str]
    other_models: frozenset[str]

    @functools.cached_property
    def _proposed(self) -> dict[str, Values]:
        """By trial id. A trial may overwrite its values, but stands for those that it was given."""
        return {}

    def _values_of(self, trial: Trial) -> Values:
        return {**trial.hyperparameters.values, **self._proposed.get(trial.trial_id, {})}

    def take_added(self, added: Mapping[str, Values]) -> None:
        """See `PresentSpace`."""
        super().take_added(added)
        for trial_id, values in added.items():
            self._proposed[trial_id] = {**values, **self._proposed.get(trial_id, {})}

    def on_new_values(self, trial_id: str) -> None:
        """See `PresentSpace`."""
        self._proposed.pop(trial_id, None)

    def populate_space(self, trial_id: str) -> dict[str, Any]:
        void = self.lost_trials | self.other_models
        kept = (trial for key, trial in self.trials.items() if key not in void)
        values = first_untried(self.hyperparameters.space, list(map(self._values_of, kept)))
        if values is not None:
            self._proposed[trial_id] = dict(values)
            return {"status": TrialStatus.RUNNING, "values": values}
        # A running trial may yet declare a hyperparameter.
        status = TrialStatus.IDLE if self.ongoing_trials else TrialStatus.STOPPED
        return {"status": status, "values": None}

    def get_state(self) -> dict[str, Any]:
        overwritten = {
            trial_id: self._proposed[trial_id]
            for trial_id, trial in self.trials.items()
            if self._values_of(trial) != trial.hyperparameters.values
        }
        return {**super().get_state(), **({"proposed": overwritten} if overwritten else {})}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._proposed = {key: dict(one) for key, one in state.get("proposed", {}).items()}

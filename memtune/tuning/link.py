"""What a trial's copy of the tuner can reach in the caller: the oracle, and little else."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras_tuner

from memtune.compat import tuner_hooks
from memtune.compat.tuner_hooks import Trial
from memtune.core.budget import Budget
from memtune.estimation.result import Estimate
from memtune.process import plain
from memtune.process.channel import Handle
from memtune.storage import epochs
from memtune.tuning import attributes

# The search sets a trial's status and id, and the others are sent in forms of their own.
_NOT_NOTES = ("status", "trial_id", "metrics", "hyperparameters")


class Desk:
    """The caller's side of one run.

    Args:
        trial: The one that it runs, if it runs one.

    Attributes:
        executions: How many calls of the hypermodel's `fit` have returned.
        declared: The run's hyperparameters as last heard of, if it declared or changed any.
        parameters: The size of the largest model that it built.
        estimates: One for each model that it was about to train.
        refused_by: What the last of those is too large for, if it is.
        doorman: Tells whether the run may take the memory that it is about to.
    """

    def __init__(self, tuner: keras_tuner.Tuner, trial: Trial | None = None) -> None:
        self._tuner, self._trial = tuner, trial
        self.executions = 0
        self.declared: keras_tuner.HyperParameters | None = None
        self.parameters: int | None = None
        self.estimates: list[Estimate] = []
        self.refused_by: Budget | None = None
        self.doorman: Callable[[], bool] = lambda: True

    def declare(self, config: dict[str, Any]) -> None:
        """Takes note of hyperparameters at once, since the run may be killed the next moment."""
        self.declared = keras_tuner.HyperParameters.from_config(config)

    def count(self, parameters: int) -> None:
        """Takes note of a model's size."""
        self.parameters = max(self.parameters or 0, parameters)

    def foresee(self, room: Budget, estimate: Estimate) -> None:
        """Takes note of what a model is about to need."""
        self.estimates.append(estimate)
        self.refused_by = room if estimate.why_too_large(room) else None
        if estimate.parameters:
            self.count(estimate.parameters)

    def end_epoch(self, execution: int, epoch: int, logs: dict[str, Any]) -> None:
        """Saves an epoch's logs."""
        assert self._trial is not None
        folder = self._tuner.get_trial_dir(self._trial.trial_id)
        epochs.append(folder, epochs.Epoch(execution, epoch, logs))

    def end_execution(self) -> None:
        """Takes note that an execution has ended within the budget."""
        self.executions += 1

    def update_metric(self, name: str, direction: str, value: float, step: int) -> None:
        """Repeats a call of `trial.metrics.update` on the trial itself."""
        assert self._trial is not None
        if not self._trial.metrics.exists(name):
            self._trial.metrics.register(name, direction)
        self._trial.metrics.update(name, value, step)
        if tuner_hooks.is_worker() and name == self._tuner.oracle.objective.name:
            self._tuner.oracle.update_trial(self._trial.trial_id, {name: value}, step)

    def set_trial(self, metrics: dict[str, Any], notes: dict[str, Any]) -> None:
        """Gives the trial the metrics and the other attributes of the run's copy."""
        assert self._trial is not None
        self._trial.metrics = type(self._trial.metrics).from_config(metrics)
        vars(self._trial).update(notes)

    def may_go_on(self) -> bool:
        """Tells the run whether there is room for it yet."""
        return self.doorman()

    def set_attributes(self, changes: attributes.Changes) -> None:
        """Takes over what the run set on its copies of the tuner and the hypermodel."""
        attributes.apply(self._tuner, changes)

    def read_oracle(self, name: str) -> Any:
        """Returns one of the oracle's attributes, or says that it is a method."""
        value = getattr(self._tuner.oracle, name)
        return _Method() if callable(value) else value

    def write_oracle(self, name: str, value: Any) -> None:
        """Sets one of the oracle's attributes."""
        setattr(self._tuner.oracle, name, value)

    def call_oracle(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Calls one of the oracle's methods, with arguments from `_encode`.

        Returns:
            Its result, and the metrics that the run's trial has after it.
        """
        method = getattr(self._tuner.oracle, name)
        result = method(*map(_decode, args), **{key: _decode(one) for key, one in kwargs.items()})
        if self._trial is None:
            return result, None
        return _OwnTrial() if result is self._trial else result, self._trial.metrics.get_config()


class _Method:
    pass


class _OwnTrial:
    pass


@dataclass(repr=False, eq=False)
class OracleProxy:
    """A trial's `self.oracle`. Every read, write and call goes to the one in the caller.

    As in one process, the oracle and the `trial` argument see each other's changes at each call.
    """

    __slots__ = ("_desk", "_trial", "objective")

    _desk: Handle
    objective: keras_tuner.Objective
    _trial: Trial | None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in self.__slots__:
            raise AttributeError(name)
        value = self._desk.call("read_oracle", name)
        if not isinstance(value, _Method):
            return value

        def method(*args: Any, **kwargs: Any) -> Any:
            encoded = {key: _encode(one) for key, one in kwargs.items()}
            if self._trial is not None:
                send_trial(self._trial, self._desk)
            result, metrics = self._desk.call(
                "call_oracle", name, list(map(_encode, args)), encoded
            )
            if self._trial is not None:
                self._trial.metrics.metrics = type(self._trial.metrics).from_config(metrics).metrics
            return self._trial if isinstance(result, _OwnTrial) else result

        return method

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__slots__:
            object.__setattr__(self, name, value)
        else:
            self._desk.call("write_oracle", name, value)


def send_trial(trial: Trial, desk: Handle) -> list[str]:
    """Sends the caller what has been written to a run's trial. Returns the names that cannot go."""
    notes = {name: one for name, one in vars(trial).items() if name not in _NOT_NOTES}
    sent = {name: one for name, one in notes.items() if plain.is_plain(one)}
    desk.call("set_trial", trial.metrics.get_config(), sent)
    return [name for name in notes if name not in sent]


def _encode(value: Any) -> tuple[str, Any]:
    if isinstance(value, keras_tuner.HyperParameters):
        return "hyperparameters", value.get_config()
    if isinstance(value, Trial):
        return "trial", value.get_state()
    return "plain", value


def _decode(encoded: tuple[str, Any]) -> Any:
    kind, value = encoded
    if kind == "hyperparameters":
        return keras_tuner.HyperParameters.from_config(value)
    return Trial.from_state(value) if kind == "trial" else value

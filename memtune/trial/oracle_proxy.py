"""A trial's view of the oracle and of its own `Trial`, which both stay in the caller."""

from dataclasses import dataclass
from typing import Any

import keras_tuner
from keras_tuner.engine.trial import Trial

from memtune.process import plain
from memtune.process.channel import Handle

# The search sets a trial's status and id, and the others are sent in forms of their own.
_NOT_NOTES = ("status", "trial_id", "metrics", "hyperparameters")


class Method:
    """The caller's answer for an attribute of the oracle that can be called."""


class OwnTrial:
    """Its answer for a result that is the trial which has asked."""


@dataclass(repr=False, eq=False)
class OracleProxy:
    """A trial's `self.oracle`. Every read, write and call goes to the one in the caller.

    As in one process, the oracle and the `trial` argument see each other's changes at each call.
    """

    __slots__ = ("_caller", "_trial", "objective")

    _caller: Handle
    objective: keras_tuner.Objective
    _trial: Trial | None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in self.__slots__:
            raise AttributeError(name)
        value = self._caller.call("read_oracle", name)
        if not isinstance(value, Method):
            return value

        def method(*args: Any, **kwargs: Any) -> Any:
            encoded = {key: _encode(one) for key, one in kwargs.items()}
            if self._trial is not None:
                send_trial(self._trial, self._caller)
            result, metrics = self._caller.call(
                "call_oracle", name, list(map(_encode, args)), encoded
            )
            if self._trial is not None:
                self._trial.metrics.metrics = type(self._trial.metrics).from_config(metrics).metrics
            return self._trial if isinstance(result, OwnTrial) else result

        return method

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__slots__:
            object.__setattr__(self, name, value)
        else:
            self._caller.call("write_oracle", name, value)


def send_trial(trial: Trial, caller: Handle) -> list[str]:
    """Sends the caller what has been written to a run's trial. Returns the names that cannot go."""
    notes = {name: one for name, one in vars(trial).items() if name not in _NOT_NOTES}
    sent = {name: one for name, one in notes.items() if plain.is_plain(one)}
    caller.call("set_trial", trial.metrics.get_config(), sent)
    return [name for name in notes if name not in sent]


def _encode(value: Any) -> tuple[str, Any]:
    if isinstance(value, keras_tuner.HyperParameters):
        return "hyperparameters", value.get_config()
    if isinstance(value, Trial):
        return "trial", value.get_state()
    return "plain", value


def decode(encoded: tuple[str, Any]) -> Any:
    """Restores an argument that a proxy has sent."""
    kind, value = encoded
    if kind == "hyperparameters":
        return keras_tuner.HyperParameters.from_config(value)
    return Trial.from_state(value) if kind == "trial" else value

"""What a trial's copy of the tuner can reach in the caller: the oracle, and little else."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras_tuner

from memtune.backends.base import Handle
from memtune.estimation.result import Estimate
from memtune.tuning import attributes
from memtune.tuning.upstream import Trial


class Desk:
    """The caller's side of one run.

    Attributes:
        declared: The run's hyperparameters as last heard of, if it declared or changed any.
        parameters: The size of the largest model that it built.
        estimates: One for each model that it was about to train.
        refusal: Why the last of those cannot fit, if it cannot.
        doorman: Tells whether the run may take the memory that it is about to.
    """

    def __init__(self, tuner: keras_tuner.Tuner) -> None:
        self._tuner = tuner
        self.declared: keras_tuner.HyperParameters | None = None
        self.parameters: int | None = None
        self.estimates: list[Estimate] = []
        self.refusal: str | None = None
        self.doorman: Callable[[], bool] = lambda: True

    def declare(self, config: dict[str, Any]) -> None:
        """Takes note of hyperparameters at once, since the run may be killed the next moment."""
        self.declared = keras_tuner.HyperParameters.from_config(config)

    def count(self, parameters: int) -> None:
        """Takes note of a model's size."""
        self.parameters = max(self.parameters or 0, parameters)

    def foresee(self, estimate: Estimate, refusal: str | None) -> None:
        """Takes note of what a model is about to need."""
        self.estimates.append(estimate)
        self.refusal = refusal
        if estimate.parameters:
            self.count(estimate.parameters)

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

    def call_oracle(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Calls one of the oracle's methods, with arguments from `_encode`."""
        method = getattr(self._tuner.oracle, name)
        return method(*map(_decode, args), **{key: _decode(one) for key, one in kwargs.items()})


class _Method:
    pass


@dataclass(repr=False, eq=False)
class OracleProxy:
    """A trial's `self.oracle`. Every read, write and call goes to the one in the caller."""

    __slots__ = ("_desk", "objective")

    _desk: Handle
    objective: keras_tuner.Objective

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in self.__slots__:
            raise AttributeError(name)
        value = self._desk.call("read_oracle", name)
        if not isinstance(value, _Method):
            return value

        def method(*args: Any, **kwargs: Any) -> Any:
            encoded = {key: _encode(one) for key, one in kwargs.items()}
            return self._desk.call("call_oracle", name, list(map(_encode, args)), encoded)

        return method

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__slots__:
            object.__setattr__(self, name, value)
        else:
            self._desk.call("write_oracle", name, value)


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

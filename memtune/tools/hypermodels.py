"""One model of a keras-tuner search space, chosen by the values of its hyperparameters."""

import collections
import difflib
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeAlias

import keras_tuner

from memtune.core.text import as_text
from memtune.errors import ArgumentError

Hypermodel: TypeAlias = "keras_tuner.HyperModel | Callable[[keras_tuner.HyperParameters], Any]"
Hyperparameters: TypeAlias = "keras_tuner.HyperParameters | Mapping[str, Any]"

_OF_HYPERBAND = "tuner/"


class _Values(collections.UserDict[str, Any]):
    """Notes which values `build` reads."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.data = dict(given)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return self.data[name]


class _Watched(keras_tuner.HyperParameters):
    def copy(self) -> Self:
        """A `HyperModel` with `tunable=False` builds from a copy, which would not be watched."""
        return self


class ChosenModel:
    """A function of no arguments that builds a hypermodel with the given values.

    Args:
        hyperparameters: A `HyperParameters`, a dict of values, or `None` for the defaults.

    Raises:
        ArgumentError: If `hyperparameters` is none of those.
    """

    def __init__(self, build: Callable[[Any], Any], hyperparameters: Any) -> None:
        self._build = build
        self._is_given = hyperparameters is not None
        self._is_dict = isinstance(hyperparameters, Mapping)
        if isinstance(hyperparameters, keras_tuner.HyperParameters):
            self._config = hyperparameters.get_config()
        elif hyperparameters is None or self._is_dict:
            self._config = {"space": [], "values": dict(hyperparameters or {})}
        else:
            raise ArgumentError(
                "hyperparameters takes a keras_tuner.HyperParameters, such as "
                'tuner.get_best_hyperparameters()[0], or a dict such as {"units": 64}; got a '
                f"{type(hyperparameters).__name__}."
            )

    def __call__(self) -> Any:
        given = self._config["values"]
        hp = _Watched.from_config(self._config)
        hp.values = values = _Values(given)
        model = self._build(hp)
        defaults = {name: value for name, value in values.data.items() if name not in given}
        if self._is_given:
            self._check_names(values.read, defaults)
            _check_values(hp, {name: given[name] for name in values.read if name in given})
        elif defaults:
            listed = ", ".join(f"{as_text(name)}={as_text(one)}" for name, one in defaults.items())
            warnings.warn(
                f"This is for the hypermodel's default values: {listed}. Choose others with "
                "hyperparameters=.",
                stacklevel=2,
            )
        else:
            raise ArgumentError(
                "build must take no arguments, unless it is a hypermodel, and this one declares "
                "no hyperparameter. Pass a function such as lambda: build(64)."
            )
        return model

    def _check_names(self, read: set[str], defaults: Mapping[str, Any]) -> None:
        """A search's values include some that only `fit` reads, or that are inactive.

        Those are harmless if the rest settle the whole model. If not, one may be misspelt.
        """
        given = [name for name in self._config["values"] if not str(name).startswith(_OF_HYPERBAND)]
        unused = [name for name in given if name not in read]
        if not unused:
            return
        facts = (
            f"hyperparameters has {', '.join(map(repr, unused))}, which build did not ask for. "
            f"It asked for {', '.join(map(repr, sorted(read))) or 'none'}."
        )
        if defaults or (self._is_dict and unused == given):
            close = difflib.get_close_matches(str(unused[0]).lower().strip(), defaults, n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise ArgumentError(f"{facts}{hint} Correct the name, or leave it out.")
        if self._is_dict:
            warnings.warn(f"{facts} The rest has no effect here.", stacklevel=3)


def _check_values(hp: keras_tuner.HyperParameters, used: Mapping[str, Any]) -> None:
    """A number may lie outside its range, but a misspelt word would take some `else` branch."""
    choices: dict[str, list[Any]] = collections.defaultdict(list)
    for one in hp.space:
        if isinstance(one, keras_tuner.engine.hyperparameters.Boolean):
            choices[one.name] += [False, True]
        elif isinstance(one.default, str):
            choices[one.name] += getattr(one, "values", [])
    for name, value in used.items():
        if choices[name] and value not in choices[name]:
            listed = " or ".join(map(repr, dict.fromkeys(choices[name])))
            raise ArgumentError(f"The hyperparameter {name!r} takes {listed}; got {value!r}.")

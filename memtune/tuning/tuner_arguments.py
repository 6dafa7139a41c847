"""Checking the arguments that a tuner takes over from keras-tuner, which checks few of them."""

import contextlib
import functools
import inspect
import json
import math
import numbers
import os
from collections.abc import Callable, Mapping
from typing import Any

import keras
import keras_tuner
import numpy as np

from memtune.compat import oracle_hooks, tuner_hooks
from memtune.core.arguments import parse_choice, parse_flag
from memtune.errors import ArgumentError

Parser = Callable[[str, Any], Any]

_LONGEST_SHOWN = 60
_SHORT_METRICS = ("acc", "ce", "crossentropy")


def checked(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments with NumPy's scalars as Python's. Names that it lacks pass unchanged.

    Raises:
        ArgumentError: Naming an argument and what it takes.
    """
    plain = {
        name: one.item() if isinstance(one, np.generic) else one for name, one in arguments.items()
    }
    return {
        name: _PARSERS[name](name, one) if name in _PARSERS else one for name, one in plain.items()
    }


def check_oracle(oracle: keras_tuner.Oracle) -> None:
    """Does the same for what an oracle was given, since the user may have made it."""
    kinds = (kind for kind in type(oracle).__mro__ if kind.__module__.startswith("keras_tuner."))
    names = {name for kind in kinds for name in inspect.signature(kind).parameters}
    vars(oracle).update(checked({name: vars(oracle)[name] for name in names & {*vars(oracle)}}))
    oracle_hooks.convert_seed(oracle)
    try:
        json.dumps(oracle.hyperparameters.get_config())
    except TypeError as error:
        raise ArgumentError(
            f"hyperparameters takes only Python's own numbers, text and truth values: {error}."
        ) from None


def require_objective(tuner: keras_tuner.Tuner) -> None:
    """Refuses a tuner whose trials would return a `History`, with nothing to rank those by."""
    is_missing = tuner.oracle.objective.name == "default_objective"
    if is_missing and tuner_hooks.passes_arguments_to_fit(tuner):
        raise ArgumentError('objective is missing. Give a metric\'s name, such as "val_loss".')


def _refusal(name: str, takes: str, value: object) -> ArgumentError:
    shown = repr(value)
    shown = shown if len(shown) <= _LONGEST_SHOWN else f"a {type(value).__name__}"
    return ArgumentError(f"{name} takes {takes}; got {shown}.")


def _number(least: float, name: str, value: Any, is_whole: bool = False) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_number and least <= value < math.inf and not (is_whole and value % 1):
        return int(value) if is_whole or isinstance(value, int) else float(value)
    bound = f" of at least {least:g}" if least > -math.inf else ""
    raise _refusal(name, f"a {'whole ' * is_whole}number{bound}", value)


def _whole(least: float) -> Parser:
    return functools.partial(_number, least, is_whole=True)


def _or_none(parse: Parser) -> Parser:
    return lambda name, value: None if value is None else parse(name, value)


def _or_endless(parse: Parser) -> Parser:
    def parse_or_pass(name: str, value: Any) -> Any:
        return value if isinstance(value, float) and value == math.inf else parse(name, value)

    return _or_none(parse_or_pass)


def _flag(name: str, value: Any) -> bool:
    is_bit = isinstance(value, int) and value in (0, 1)
    return parse_flag(name, bool(value) if is_bit else value)


def _such_that(takes: str, is_right: Callable[[Any], object]) -> Parser:
    def parse(name: str, value: Any) -> Any:
        if value is None or is_right(value):
            return value
        raise _refusal(name, takes, value)

    return parse


def _objective(name: str, value: Any) -> Any:
    if isinstance(value, list | tuple) and value:
        return [_objective(name, one) for one in value]
    if isinstance(value, str) and value.strip():
        return value.strip()
    if not isinstance(value, keras_tuner.Objective) or not isinstance(value.name, str):
        raise _refusal(name, "a metric's name, a keras_tuner.Objective or a list of them", value)
    for one in getattr(value, "objectives", [value]):
        one.direction = parse_choice("An objective's direction", one.direction, ("min", "max"))
    return value


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and "\0" not in str(value)


def _is_optimizer(value: object) -> bool:
    if not isinstance(value, str):
        return isinstance(value, keras.Optimizer)
    # Making the optimizer would start the backend.
    names = (*vars(keras.optimizers), *keras.saving.get_custom_objects())
    return value.lower() in map(str.lower, names)


def _is_loss(value: object) -> bool:
    with contextlib.suppress(ValueError, TypeError):
        parts = (one for one in keras.tree.flatten(value) if one is not None)
        return all(
            callable(one) or (isinstance(one, str) and keras.losses.get(one)) for one in parts
        )
    return False


def _names_a_metric(name: object) -> bool:
    """Making the metric would start the backend."""
    known = (*vars(keras.metrics), *keras.saving.get_custom_objects(), *_SHORT_METRICS)
    spelt = str(name).lower().replace("_", "")
    return spelt in (one.lower().replace("_", "") for one in known) or _is_loss(name)


def _are_metrics(value: object) -> bool:
    parts = keras.tree.flatten(value)
    is_each = all(callable(one) or one is None or _names_a_metric(one) for one in parts)
    return is_each and isinstance(value, list | tuple | dict)


_PARSERS: dict[str, Parser] = {
    "objective": _or_none(_objective),
    "max_trials": _or_none(_whole(1)),
    "seed": _or_none(_whole(-math.inf)),
    "hyperparameters": _such_that(
        "a keras_tuner.HyperParameters", lambda one: isinstance(one, keras_tuner.HyperParameters)
    ),
    "tune_new_entries": _flag,
    "allow_new_entries": _flag,
    "max_retries_per_trial": _whole(0),
    "max_consecutive_failed_trials": _or_endless(_whole(0)),
    "max_epochs": _whole(1),
    "factor": functools.partial(_number, 2),
    "hyperband_iterations": _or_endless(_whole(0)),
    "num_initial_points": _or_none(_whole(0)),
    "alpha": functools.partial(_number, 0),
    "beta": functools.partial(_number, -math.inf),
    "max_model_size": _or_endless(functools.partial(_number, 0)),
    "optimizer": _such_that("a Keras optimizer, or its name", _is_optimizer),
    "loss": _such_that("a Keras loss, its name, or a list or dict of those", _is_loss),
    "metrics": _such_that("a list or dict of Keras metrics or their names", _are_metrics),
    "distribution_strategy": _such_that(
        "a tf.distribute.Strategy", lambda one: hasattr(one, "scope") and hasattr(one, "extended")
    ),
    "directory": _such_that("a path", _is_path),
    "project_name": _such_that("the name of a folder", _is_path),
    "tuner_id": _such_that(
        "a name", lambda one: isinstance(one, str | int) and not {"/", "\0"} & {*str(one)}
    ),
    "overwrite": _or_none(_flag),
    "executions_per_trial": _whole(1),
}

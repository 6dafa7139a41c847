"""Describing any object as JSON that is the same in another process or on another machine.

An object counts by its class, by the attributes that are named after its constructor's parameters,
and by the user's own code in it. Nothing is iterated, called or changed, apart from `len`.
`get_config` would not do: it holds generated names and bytecode, and is often missing.
"""

import abc
import argparse
import contextlib
import enum
import functools
import json
import math
import os
import re
import types
from collections.abc import Collection, Mapping
from typing import Any

import keras
import numpy as np

from memtune.descriptions import arrays, code
from memtune.descriptions.differences import UNKNOWN
from memtune.serialize import own_code

LONGEST_LIST = 32
_LONGEST_TEXT = 32  # A longer one, or a URL, may hold data or a secret.
_MOST_DEPTH = 80
_MOST_OBJECTS = 100_000

_WITHOUT_EFFECT = re.compile(
    r"_*(\w*verbose|\w*workers?|worker_init_fn|\w*multiprocessing\w*|max_queue_size|pin_memory\w*"
    r"|prefetch\w*|timeout|device|n_jobs|num_parallel_\w+|buffer_size|deterministic|(debug_)?name"
    r"|\w*(password|secret|api_key|(api|auth|access|hf)_token)\w*|token)",
    re.IGNORECASE,
)
# Libraries draw these at random unless they are given, or keep what a model has learned in them.
_DRAWN = re.compile(r"seed2?|weights")
_ENTRY_POINTS = (
    *("__call__", "call", "build", "forward", "train_step", "test_step", "compute_loss"),
    *("update_state", "result", "__getitem__", "__iter__", "__next__"),
)
_TRAINED = ("Variable", "Parameter")
_MISSING = object()


class Describer(abc.ABC):
    """Describes one value. A subclass says what to make of arrays."""

    def __init__(self) -> None:
        self._done: dict[int, tuple[object, Any]] = {}
        self._depth = 0

    @abc.abstractmethod
    def array(self, value: Any) -> Any:
        """Describes an array of at least one dimension."""

    def describe(self, value: Any) -> Any:
        """Returns a description, in which whatever cannot be read is `UNKNOWN`."""
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, enum.Enum):
            return value.name
        if value is None or isinstance(value, bool | int | float):
            return str(value) if isinstance(value, float) and not math.isfinite(value) else value
        if isinstance(value, str | bytes | os.PathLike):
            text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
            text = arrays.without_folder(text)
            is_harmless = len(text) <= _LONGEST_TEXT and "://" not in text
            return text if is_harmless else arrays.digest([text])
        if id(value) not in self._done:
            if self._depth > _MOST_DEPTH or len(self._done) > _MOST_OBJECTS:
                return UNKNOWN
            self._done[id(value)] = value, UNKNOWN  # It may refer to itself.
            self._depth += 1
            with contextlib.suppress(Exception):
                self._done[id(value)] = value, self.compound(value)
            self._depth -= 1
        return self._done[id(value)][1]

    def compound(self, value: Any) -> Any:
        """Describes what is no number or text."""
        if isinstance(value, keras.Variable) or type(value).__name__.endswith(_TRAINED):
            return UNKNOWN
        if arrays.is_array(value):
            is_scalar = len(value.shape) == 0
            return self.describe(arrays.in_numpy(value).item()) if is_scalar else self.array(value)
        if isinstance(value, dict | types.MappingProxyType):
            return {str(self.describe(key)): self.describe(one) for key, one in value.items()}
        if isinstance(value, list | tuple):
            return self.sequence(value)
        if isinstance(value, set | frozenset):
            return arrays.digest(sorted(json.dumps(self.describe(one)) for one in value))
        if isinstance(value, functools.partial):
            return self.describe([value.func, value.args, value.keywords])
        if isinstance(value, types.MethodType):
            return self.function(value.__func__, {"self": value.__self__})
        if isinstance(value, types.FunctionType):
            return self.function(value, {})
        if isinstance(value, type | types.ModuleType | types.BuiltinFunctionType | np.ufunc):
            return value.__name__.rpartition(".")[2]
        if isinstance(value, range | slice | np.dtype):
            return str(value)
        return self.instance(value)

    def sequence(self, value: list[Any] | tuple[Any, ...]) -> Any:
        """Describes a list or a tuple, which count as the same."""
        parts = list(map(self.describe, value))
        is_long = len(parts) > LONGEST_LIST and not isinstance(parts[0], dict)
        return arrays.digest([json.dumps(parts, sort_keys=True)]) if is_long else parts

    def function(self, function: Any, given: Mapping[str, Any]) -> Any:
        """Describes a function by its name and its closure, and the user's own by its code too."""
        closure = own_code.closure_of(function) if isinstance(function, types.FunctionType) else {}
        if not code.is_own(function):
            inner = {name: one for name, one in {**closure, **given}.items() if counts(name, False)}
            described = {name: self.describe(one) for name, one in sorted(inner.items())}
            return {**described, "class": function.__name__} if inner else function.__name__
        defaults = {"defaults": function.__defaults__, "keywords": function.__kwdefaults__}
        variables = {**function.__globals__, **closure}
        return self.own_code(function.__code__, variables, {**defaults, **given})

    def own_code(
        self, compiled: types.CodeType, variables: Mapping[str, Any], given: Mapping[str, Any]
    ) -> Any:
        """Describes code of the user's, with the values that it reads."""
        facts = code.read(compiled)
        read = {name: variables[name] for name in sorted(facts.variables) if name in variables}
        described = {
            name: self.describe(self._mentioned(one, facts.words))
            for name, one in {**read, **given}.items()
            if counts(name, True)
            and not isinstance(one, types.ModuleType)
            and not (facts.changes_containers and isinstance(one, list | dict | set))
        }
        return {**described, **facts.checksums, "class": compiled.co_name}

    def _mentioned(self, value: Any, words: Collection[str]) -> Any:
        """Of an object or a dict of settings, keeps those that some code mentions."""
        if isinstance(value, keras.Layer) or callable(value) or arrays.is_array(value):
            return value
        methods = code.own_methods(type(value))
        if isinstance(value, dict):
            entries = value
        elif methods or isinstance(value, types.SimpleNamespace | argparse.Namespace):
            entries = getattr(value, "__dict__", {})
            if any(
                name in words or name in _ENTRY_POINTS[1:] for name in methods.keys() - {"build"}
            ):
                return value
        else:
            return value
        return {name: one for name, one in entries.items() if name in words} or value

    def instance(self, value: Any) -> dict[str, Any]:
        """Describes an object by its settings, and by the methods that the user has written."""
        methods = code.own_methods(type(value))
        facts = {name: [code.read(one.__code__) for one in own] for name, own in methods.items()}
        words = {word for own in facts.values() for one in own for word in one.words}
        others = (one for name, own in facts.items() if name != "__init__" for one in own)
        state = {name for one in others for name in one.set_attributes}
        described = {}
        for name in sorted(self.settings_of(value) - state):
            if counts(name, bool(methods)) and (one := _attribute(value, name)) is not _MISSING:
                described[name] = self.describe(self._mentioned(one, words))
        used = [name for name in _ENTRY_POINTS if name in methods]
        for name in used:  # The list grows by the methods that these call.
            called = {word for one in facts[name] for word in one.words} & methods.keys()
            used += sorted(called - {*used, "__init__"})
            own = list(map(self.describe, methods[name]))
            described[name] = own[0] if len(own) == 1 else own
        return {**described, "class": type(value).__name__.lstrip("_")}

    def settings_of(self, value: Any) -> frozenset[str]:
        """Returns the names of the attributes that say what an object is."""
        if isinstance(value, types.SimpleNamespace | argparse.Namespace):
            return frozenset(vars(value))
        return code.parameters_of(type(value))


def counts(name: str, is_own: bool) -> bool:
    """Tells whether a setting of the user's, or else of a library's, can affect a score."""
    return not _WITHOUT_EFFECT.fullmatch(name) and (is_own or not _DRAWN.fullmatch(name))


def _attribute(owner: object, name: str) -> Any:
    """Returns what an object has kept of a parameter, under its name or that name made private."""
    state = getattr(owner, "__dict__", {})
    for key in (name, f"_{name}"):
        if key in state:
            return state[key]
    if name not in code.own_methods(type(owner)):
        with contextlib.suppress(Exception):
            found = getattr(owner, name)
            return _MISSING if isinstance(found, types.MethodType) else found
    return _MISSING

"""Running a step so that it leaves no trace, and seeing what it would have done."""

import contextlib
import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from memtune.backends.keras_weights import optimizer_state, optimizers_of
from memtune.backends.steps import Steps, Tensors
from memtune.compat import keras_copying, keras_steps


@dataclass
class Effects:
    """What one step has computed.

    Attributes:
        results: Its logs or outputs.
        changes: Each variable that it has assigned to, by `id`, and what it has added.
        other_state: See `Steps.own_state`.
        uses_python_random: Whether it has drawn from Python's or NumPy's global generator.
    """

    gradients: list[Any] = field(default_factory=list)
    results: Any = None
    changes: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    other_state: list[Any] = field(default_factory=list)
    uses_python_random: bool = False


@contextlib.contextmanager
def undone(steps: Steps, model: Any, effects: Effects | None = None) -> Iterator[None]:
    """Runs a block with optimizers that change nothing, and then undoes what it has changed."""
    old: dict[int, tuple[Any, Any]] = {}
    states = python_states()

    def remember(variable: Any) -> None:
        if id(variable) not in old and keras_steps.open_scope() is None:
            old[id(variable)] = variable, read(variable)

    def record(gradients: Tensors) -> None:
        if effects is not None:
            effects.gradients += [None if one is None else read(one) for one in gradients]

    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # The real step will warn.
        stack.callback(lambda: [variable.assign(value) for variable, value in old.values()])
        stack.callback(_saving_all_but_variables(steps, model))
        stack.enter_context(keras_copying.before_assignment(remember))
        for optimizer in optimizers_of(model):
            stack.enter_context(steps.recording_gradients(optimizer, record))
        model.reset_metrics()
        yield
        if effects is not None:
            of_metrics = set(map(id, model.metrics_variables))
            for key, (variable, value) in old.items():
                change = as_floats(read(variable)) - as_floats(value) * (key not in of_metrics)
                effects.changes[key] = variable, change
            effects.other_state = list(map(read, steps.own_state(model)))
            effects.uses_python_random = python_states() != states


def saving_state(steps: Steps, model: Any) -> Callable[[], None]:
    """Returns a function that puts the model's state back, from copies in host memory.

    A step that fails may have updated some variables, and on JAX has given their memory away.
    """
    variables = [*model.variables, *model.metrics_variables, *optimizer_state(model)]
    values = list(map(read, variables))
    restore_the_rest = _saving_all_but_variables(steps, model)

    def restore() -> None:
        restore_the_rest()
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)

    return restore


def _saving_all_but_variables(steps: Steps, model: Any) -> Callable[[], None]:
    of_python, of_numpy, of_backend = random.getstate(), np.random.get_state(), steps.random_state()
    restore_own_state = steps.saving_own_state(model)

    def restore() -> None:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        steps.set_random_state(of_backend)
        restore_own_state()

    return restore


def python_states() -> object:
    """Returns something that changes with each draw from Python's or NumPy's global generator."""
    return pickle.dumps((random.getstate(), np.random.get_state()))


def read(value: Any) -> Any:
    """Returns a copy of a tensor or a variable in host memory."""
    return np.array(keras.ops.convert_to_numpy(keras.ops.convert_to_tensor(value)))


def as_floats(array: Any) -> Any:
    """Returns an array in a type with which NumPy can calculate."""
    return np.asarray(array, np.float64 if array.dtype.itemsize > 4 else np.float32)

"""Tracing or running a step so that it leaves no trace."""

import contextlib
import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from memtune.backends.steps import Steps


@contextlib.contextmanager
def tracing(steps: Steps, model: Any) -> Iterator[None]:
    """Covers a trace, which runs the layers' Python code and changes no variable."""
    restore = saving_all_but_variables(steps, model)
    try:
        with warnings.catch_warnings(action="ignore"), steps.tracing(model):  # A real step warns.
            yield
    finally:
        restore()


def saving_all_but_variables(steps: Steps, model: Any) -> Callable[[], None]:
    """Returns a function that puts back the generators, and what layers keep for themselves."""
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

"""The argument ``method="compile"``, which asks XLA's compiler for a GPU that is not there."""

import contextlib
import importlib.metadata
import importlib.util
from collections.abc import Iterator

import keras

from memtune.budget.known_gpus import KNOWN_GPUS
from memtune.core.arguments import parse_choice
from memtune.core.spelling import spelled
from memtune.core.text import describe_error
from memtune.errors import ArgumentError, MemtuneError

_COMPILE, _ESTIMATE = 'method="compile"', 'method="estimate"'


def is_asked_for(method: object, device: str) -> bool:
    """Checks the argument `method`, without starting the backend. Tells whether it is "compile".

    Raises:
        ArgumentError: Naming the argument and what it takes.
        MemtuneError: If this machine cannot compile for a GPU.
    """
    if compiles := parse_choice("method", method, ("estimate", "compile")) == "compile":
        _check(device)
    return compiles


@contextlib.contextmanager
def naming_failures(device: str) -> Iterator[None]:
    """Covers the work that asks a GPU's compiler. That has errors of many kinds, and of pages."""
    try:
        yield
    except MemtuneError:
        raise
    except Exception as error:
        raise MemtuneError(
            f"This step could not be compiled for the {device}: {describe_error(error)}. "
            f"Pass {spelled(_ESTIMATE)}."
        ) from error


def refusal(reason: str) -> ArgumentError:
    """Returns the error for a model that XLA would not get."""
    return ArgumentError(
        f"{spelled(_COMPILE)} cannot answer for this model, because {reason}. Pass "
        f"{spelled(_ESTIMATE)} for an uncalibrated figure."
    )


def has_cuda_plugin() -> bool:
    """Tells whether JAX can compile for a GPU."""
    return any(map(importlib.util.find_spec, ("jax_cuda12_plugin", "jax_cuda13_plugin")))


def _check(device: str) -> None:
    known = [gpu.name for gpu in KNOWN_GPUS.values() if gpu.chip]
    method, otherwise = spelled(_COMPILE), f"or pass {spelled(_ESTIMATE)}"
    if device not in known:
        is_named = device in KNOWN_GPUS
        cause = f"XLA has no description of the {device}" if is_named else "none was named"
        raise ArgumentError(
            f"{method} needs a GPU to compile for, and {cause}. Name one of "
            f"{', '.join(known)} as {spelled('device')}, {otherwise}."
        )
    if keras.config.backend() == "torch":
        raise ArgumentError(
            f"{method} asks XLA, which PyTorch does not use. Set KERAS_BACKEND to jax or "
            f"tensorflow, {otherwise}."
        )
    if not has_cuda_plugin():
        raise MemtuneError(
            f"{method} needs JAX's CUDA plugin, which needs Linux and 6 GB of disk, "
            f'but no GPU. Run pip install "jax[cuda12]", {otherwise}.'
        )
    if (version := importlib.metadata.version("jaxlib")).startswith("0.7."):
        raise MemtuneError(
            f"{method} needs a newer JAX than {version}, which cannot show a program that "
            f'it has compiled for another GPU. Run pip install "jax[cuda12]>=0.10", {otherwise}.'
        )

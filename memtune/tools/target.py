"""The device that an answer is for, which need not be the one that works it out."""

import contextlib
import importlib.metadata
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import keras

from memtune import backends
from memtune.budget.known_gpus import ANY_GPU, KNOWN_GPUS, is_absent, parse_device
from memtune.budget.limits import Budget
from memtune.budget.request import BudgetRequest
from memtune.core.arguments import parse_choice
from memtune.core.result import CPU
from memtune.core.text import describe_error
from memtune.errors import ArgumentError, MemtuneError


@dataclass(frozen=True)
class Target:
    """The arguments `device` and `method`.

    Attributes:
        device: As `Estimate` has it.
        here: The budget of the process that builds and traces the model.
        compiles: Whether the step is compiled for a GPU that is not there.
    """

    device: str
    here: Budget
    compiles: bool = False

    @classmethod
    def parse(cls, device: object, method: object) -> Self:
        """Checks the arguments, without starting the backend.

        Raises:
            ArgumentError: Naming the argument and what it takes.
            MemtuneError: If this machine cannot compile for a GPU.
        """
        name = parse_device(device)
        if compiles := parse_choice("method", method, ("estimate", "compile")) == "compile":
            _check_compiling(name)
        gpus = None if name in (None, ANY_GPU) else ()
        here = BudgetRequest(gpus=gpus).resolve(backends.current())
        return cls(here.device if here.gpus else name or CPU, here, compiles)

    @property
    def is_absent(self) -> bool:
        """Whether it is a GPU that is only described."""
        return is_absent(self.device)

    @contextlib.contextmanager
    def naming_failures(self) -> Iterator[None]:
        """Covers the work that asks its compiler. That has errors of many kinds, and of pages."""
        try:
            yield
        except Exception as error:
            if not self.compiles or isinstance(error, MemtuneError):
                raise
            raise MemtuneError(
                f"This step could not be compiled for the {self.device}: {describe_error(error)}. "
                'Pass method="estimate".'
            ) from error


def has_cuda_plugin() -> bool:
    """Tells whether JAX can compile for a GPU."""
    return any(map(importlib.util.find_spec, ("jax_cuda12_plugin", "jax_cuda13_plugin")))


def _check_compiling(device: str | None) -> None:
    known = [gpu.name for gpu in KNOWN_GPUS.values() if gpu.chip]
    otherwise = 'or pass method="estimate"'
    if device not in known:
        is_named = device in KNOWN_GPUS
        cause = f"XLA has no description of the {device}" if is_named else "none was named"
        raise ArgumentError(
            f'method="compile" needs a GPU to compile for, and {cause}. Name one of '
            f"{', '.join(known)} as device, {otherwise}."
        )
    if keras.config.backend() == "torch":
        raise ArgumentError(
            'method="compile" asks XLA, which PyTorch does not use. Set KERAS_BACKEND to jax or '
            f"tensorflow, {otherwise}."
        )
    if not has_cuda_plugin():
        raise MemtuneError(
            'method="compile" needs JAX\'s CUDA plugin, which needs Linux and 6 GB of disk, '
            f'but no GPU. Run pip install "jax[cuda12]", {otherwise}.'
        )
    if (version := importlib.metadata.version("jaxlib")).startswith("0.7."):
        raise MemtuneError(
            f'method="compile" needs a newer JAX than {version}, which cannot show a program that '
            f'it has compiled for another GPU. Run pip install "jax[cuda12]>=0.10", {otherwise}.'
        )

"""PyTorch's start, and the device that Keras uses on it. Importing this does not import Keras."""

import importlib
import sys
from typing import Any

import torch

from memtune.compat import versions
from memtune.core.importing import Around


def _keras_core() -> Any:
    """Returns the module that holds Keras's default device, if Keras is using PyTorch."""
    config = getattr(sys.modules.get("keras"), "config", None)
    return keras_module("core") if config and config.backend() == "torch" else None


def keras_module(name: str) -> Any:
    """Returns a module of Keras's operations. Keras 3.10 has no package `ops` for them."""
    backend = "keras.src.backend.torch"
    return sys.modules.get(f"{backend}.ops.{name}") or importlib.import_module(f"{backend}.{name}")


@versions.needed_to(versions.RUNNING)
def default_device() -> str:
    """Returns where Keras puts tensors, outside any `keras.device`."""
    core = _keras_core()
    return str(core.DEFAULT_DEVICE) if core else "cuda" if torch.cuda.is_initialized() else "cpu"


def set_default_device(name: str) -> None:
    """Changes that for the rest of the process. Keras chooses once, as it is imported."""
    # Reading it first raises if Keras has renamed it, where assigning would have no effect.
    if default_device() != name and (core := _keras_core()):
        core.DEFAULT_DEVICE = name


@versions.needed_to(versions.RUNNING)
def around_start(around: Around) -> None:
    """Has PyTorch make its context on a GPU inside `around()`."""

    def start_inside() -> None:
        with around():
            torch.cuda.synchronize()

    torch.cuda._lazy_call(start_inside)

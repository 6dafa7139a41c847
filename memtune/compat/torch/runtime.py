"""PyTorch's start, and the device that Keras uses on it. Importing this does not import Keras."""

import sys
from typing import Any

import torch

from memtune.compat.features import Feature
from memtune.core.importing import Around

_KERAS_CORES = ("keras.src.backend.torch.ops.core", "keras.src.backend.torch.core")

# Without it, a trial would train on another device than the one that is limited and measured.
DEVICE = Feature(
    "choose the device that Keras uses on PyTorch",
    (" or ".join(f"{core}:DEFAULT_DEVICE" for core in _KERAS_CORES),),
)

LATE_LIMITS = Feature(
    "wait for PyTorch to start before memtune run sets its limits",
    ("torch:cuda._lazy_call",),
    "They are set as it is imported, so a script must choose its GPUs before that.",
)


def keras_core() -> Any:
    """Returns the module that holds Keras's default device, if Keras is using PyTorch."""
    config = getattr(sys.modules.get("keras"), "config", None)
    if not (config and config.backend() == "torch" and DEVICE.is_available()):
        return None
    return next(sys.modules[name] for name in _KERAS_CORES if name in sys.modules)


def default_device() -> str:
    """Returns where Keras puts tensors, outside any `keras.device`."""
    core = keras_core()
    return str(core.DEFAULT_DEVICE) if core else "cuda" if torch.cuda.is_initialized() else "cpu"


def set_default_device(name: str) -> None:
    """Changes that for the rest of the process. Keras chooses once, as it is imported."""
    if core := keras_core():
        core.DEFAULT_DEVICE = name


def around_start(around: Around) -> None:
    """Has PyTorch make its context on a GPU inside `around()`."""

    def start_inside() -> None:
        with around():
            torch.cuda.synchronize()

    torch.cuda._lazy_call(start_inside)

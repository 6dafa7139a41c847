"""All that memtune uses of PyTorch's private interfaces, and of Keras's glue to it."""

import logging
import sys
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from memtune.core.importing import Around
from memtune.core.patching import patched

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only"]

READ_NUMBER = torch.ops.aten._local_scalar_dense.default
DEPENDS_ON_VALUES = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)


def _keras_core() -> Any:
    """Returns the module that holds Keras's default device, if Keras is using PyTorch."""
    names = ("keras.src.backend.torch.ops.core", "keras.src.backend.torch.core")
    return next((sys.modules[name] for name in names if name in sys.modules), None)


def default_device() -> str:
    """Returns where Keras puts tensors, outside any `keras.device`."""
    core = _keras_core()
    return str(core.DEFAULT_DEVICE) if core else "cuda" if torch.cuda.is_initialized() else "cpu"


def set_default_device(name: str) -> None:
    """Changes that. Keras chooses once, as it is imported."""
    if core := _keras_core():
        core.DEFAULT_DEVICE = name


def present_device() -> str:
    """Returns where Keras puts tensors now."""
    return str(_keras_core().get_device())


def without_generators() -> AbstractContextManager[None]:
    """Keeps Keras from reading its seeds, which storage-free tensors do not have."""
    owner = sys.modules["keras.src.backend.torch.random"]
    return patched(owner, "torch_seed_generator", lambda seed: None)


def around_start(around: Around) -> None:
    """Has PyTorch make its context on a GPU inside `around()`."""

    def start_inside() -> None:
        with around():
            torch.cuda.synchronize()

    torch.cuda._lazy_call(start_inside)


def drop_workspaces() -> None:
    """Frees the scratch that PyTorch keeps for cuBLAS."""
    torch._C._cuda_clearCublasWorkspaces()


def fake_mode() -> Any:
    """Returns a mode in which tensors have shapes, types and devices, but no storage."""
    # It logs what it is about to raise; and its way out for unknown operators is to run them.
    logging.getLogger(fake_tensor.__name__).setLevel(logging.CRITICAL)
    return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


def is_fake(tensor: Any) -> bool:
    """Tells a storage-free tensor from a real one."""
    return isinstance(tensor, fake_tensor.FakeTensor)


def autograd_node() -> Any:
    """Returns the node whose gradient is being worked out; `None` outside the backward pass."""
    return torch._C._current_autograd_node()

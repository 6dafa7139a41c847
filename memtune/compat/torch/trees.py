"""Keeps `keras.tree` from holding tensors until the next garbage collection.

PyTorch's `tree_flatten` leaves its `is_leaf` in a cycle of references, and Keras 3.13 passes one
that refers to the tensor. Each layer's output then outlives its micro-batch, which no plan expects.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils import _pytree

from memtune.core.patching import patched


def without_cycles() -> AbstractContextManager[None]:
    """Covers the planning of steps, and running them."""
    flatten = _pytree.tree_flatten

    def flatten_and_forget(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> Any:
        if is_leaf is None or torch.compiler.is_compiling():
            return flatten(tree, is_leaf)
        held = [is_leaf]
        try:
            return flatten(tree, lambda node: held[0](node))
        finally:
            held.clear()

    return patched(_pytree, "tree_flatten", flatten_and_forget)

"""Telling a backend that has not started yet how to autotune.

To choose a kernel for a GPU, a backend runs the candidates on scratch memory from the allocator
that a budget caps. It may then choose one that needs a workspace in every step.
"""

import os
from pathlib import Path


def switch_off() -> None:
    """Has XLA, and TensorFlow's own convolutions, take a default algorithm without trying any."""
    add_xla_flag("xla_gpu_autotune_level", "0")
    add_xla_flag("xla_gpu_enable_triton_gemm", "false")  # Its default tiles do not always compile.
    os.environ["TF_CUDNN_USE_AUTOTUNE"] = "0"


def xla_flags() -> str:
    """Returns those that the user has set. The variable may hold them, or name a file that does."""
    flags = os.environ.get("XLA_FLAGS", "").strip()
    return Path(flags).read_text() if os.path.isfile(flags) else flags


def add_xla_flag(name: str, value: str) -> None:
    """Sets a flag for this process. If it is there twice, XLA takes the last."""
    os.environ["XLA_FLAGS"] = f"{xla_flags()} --{name}='{value}'".strip()

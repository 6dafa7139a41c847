"""The memory that XLA has planned for a program that JAX has compiled."""

import re
from typing import Any

from memtune.backends.dataflow import Compiled
from memtune.budget.known_gpus import KnownGpu
from memtune.compat.jax import gpu_compiler

# A call of cuDNN or cuBLAS returns its workspace as the last of its results.
_WORKSPACE = re.compile(r"[us]8\[(\d+)\]\{0\}\) custom-call\(")


def memory_of(sizes: Any, program: str) -> Compiled:
    """Reads a memory analysis, and the text of the optimized program."""
    outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    scratch = max(map(int, _WORKSPACE.findall(program)), default=0)
    return Compiled(int(sizes.temp_size_in_bytes + outputs), scratch)


def memory_on(gpu: KnownGpu, program: str) -> Compiled:
    """Compiles StableHLO text for a GPU that need not be there."""
    executable = gpu_compiler.compile_for(gpu, program)
    text = executable.hlo_modules()[0].to_string()
    return memory_of(executable.get_compiled_memory_stats(), text)

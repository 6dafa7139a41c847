"""The memory that a run takes besides its tensors. `benchmarks/fit_overheads.py` fits it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from memtune.backends.dataflow import Runtime
from memtune.backends.keras_weights import Copies
from memtune.core.units import MIB


@dataclass(frozen=True)
class Overheads:
    """The overheads of one way to run a step.

    Attributes:
        fixed: Bytes of host memory for any run.
        per_operation: Bytes of host memory for the graph, the executor and the kernels' caches.
        per_step_byte: Kernels' scratch, and operations that overlap, as a share of the step.
        spread: The likely range, as shares of the estimate.
        certain_per_operation: The part of `per_operation` that no measured run was below.
        checkpoint: The copies of one variable at a time, on its way into the file.
        per_weight: Bytes of host memory for a layer's objects, its initializers' kernels and its
            part of the validation graph. A frozen layer has these, and few operations.
        per_largest_byte: The same as `per_step_byte`, as a share of the step's largest tensor.
        per_list_byte: The gaps in the heap between a loop's results, as a share of those.
        is_fitted: Whether the figures come from measured runs of this kind, or from its compiler.
    """

    fixed: int
    per_operation: int
    per_step_byte: float
    spread: tuple[float, float]
    certain_per_operation: int = 0
    checkpoint: Copies = Copies(0, 1)  # noqa: RUF009 - immutable
    per_weight: int = 0
    per_largest_byte: float = 0.0
    per_list_byte: float = 0.0
    is_fitted: bool = True

    def total(self, terms: Mapping[str, int]) -> int:
        """Returns the bytes for so many of each thing, named as its overhead is here."""
        return int(sum(getattr(self, name) * count for name, count in terms.items()))


_ON_HOST = {
    Runtime.TENSORFLOW_POOLED: Overheads(
        3 * MIB,
        24_000,
        0.12,
        (0.88, 1.19),
        18_000,
        Copies(2, 2),
        per_weight=190_000,
        per_largest_byte=0.2,
        per_list_byte=0.2,
    ),
    Runtime.TENSORFLOW: Overheads(
        0, 31_000, 0.14, (0.88, 1.2), 18_000, Copies(2, 2), per_weight=36_000
    ),
    Runtime.JAX: Overheads(99 * MIB, 63_000, 0.17, (0.85, 1.48)),
    Runtime.TORCH: Overheads(5 * MIB, 24_000, 0.0, (0.96, 1.2)),
}
_TENSORFLOW_WITH_XLA = Overheads(83 * MIB, 68_000, 0.16, (0.9, 1.54), 18_000, Copies(2, 2))


def on_host(runtime: Runtime, is_compiled: bool) -> Overheads:
    """Returns the overheads of a run without a GPU."""
    return _TENSORFLOW_WITH_XLA if is_compiled and runtime is not Runtime.JAX else _ON_HOST[runtime]


def on_gpu(runtime: Runtime, is_compiled: bool) -> Overheads:
    """Returns the overheads of a run on a GPU.

    With XLA they are fitted to its compiler by `benchmarks/gpu_compiler.py`, and otherwise a guess.
    """
    return dataclasses.replace(
        _ON_HOST[runtime],
        per_step_byte=0.02 if is_compiled else 0.15,
        per_largest_byte=0.0,
        per_list_byte=0.0,
        spread=(0.86, 1.43) if is_compiled else (0.7, 2.0),
        is_fitted=is_compiled,
    )

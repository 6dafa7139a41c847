"""What the events of a run do not explain. `benchmarks/fit_overheads.py` fits it."""

import dataclasses
from dataclasses import dataclass

from memtune.backends.dataflow import Runtime
from memtune.backends.keras_weights import Copies
from memtune.budget import MIB


@dataclass(frozen=True)
class Overheads:
    """Those of one way to run a step.

    Attributes:
        fixed: Bytes of host memory for any run.
        per_operation: Bytes of host memory for the graph, the executor and the kernels' caches.
        per_step_byte: Kernels' scratch, and operations that overlap, as a share of the step.
        spread: The likely range, as shares of the estimate.
        certain_per_operation: The part of `per_operation` that no measured run was below.
        checkpoint: The copies of one variable at a time, on its way into the file.
        fixed_on_card: Bytes of the card for any run.
        is_fitted: Whether the figures come from measured runs of this kind.
    """

    fixed: int
    per_operation: int
    per_step_byte: float
    spread: tuple[float, float]
    certain_per_operation: int = 0
    checkpoint: Copies = Copies(0, 1)  # noqa: RUF009 - immutable
    fixed_on_card: int = 0
    is_fitted: bool = True


_ON_HOST = {
    Runtime.TENSORFLOW_POOLED: Overheads(0, 28_000, 0.15, (0.88, 1.19), 18_000, Copies(2, 2)),
    Runtime.TENSORFLOW: Overheads(2 * MIB, 26_000, 0.08, (0.9, 1.39), 18_000, Copies(2, 2)),
    Runtime.JAX: Overheads(99 * MIB, 63_000, 0.17, (0.85, 1.48)),
    Runtime.TORCH: Overheads(5 * MIB, 24_000, 0.0, (0.96, 1.2)),
}
_TENSORFLOW_WITH_XLA = Overheads(83 * MIB, 68_000, 0.16, (0.9, 1.54), 18_000, Copies(2, 2))


def on_host(runtime: Runtime, is_compiled: bool) -> Overheads:
    """Returns those of a run without a GPU."""
    return _TENSORFLOW_WITH_XLA if is_compiled and runtime is not Runtime.JAX else _ON_HOST[runtime]


def on_card(runtime: Runtime) -> Overheads:
    """Returns a guess: on a card, autotuning borrows whatever is free, which no fit can foresee."""
    return dataclasses.replace(
        _ON_HOST[runtime], per_step_byte=0.15, spread=(0.7, 2.0), is_fitted=False
    )

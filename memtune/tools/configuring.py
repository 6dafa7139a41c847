"""Growth, a limit and a choice of GPUs, for the caller's own process."""

import sys
import warnings
from collections.abc import Sequence
from typing import Literal

from memtune import backends
from memtune.budget import preflight
from memtune.budget.request import BudgetRequest, enforce_for_good
from memtune.errors import DeviceError

_in_force: BudgetRequest | None = None


def configure(
    max_gpu_mb: float | str | None = None,
    allocation: Literal["growth", "reserve"] = "growth",
    gpus: Sequence[int | str] | None = None,
) -> None:
    """Says how this process takes GPU memory. Call it before building or loading a model.

    Repeating the same call, as a notebook's cell does, is harmless.

    Example:
        ```python
        memtune.configure(max_gpu_mb="46%")  # room for two such scripts
        ```

    Args:
        max_gpu_mb: A hard limit on each GPU: MiB, or text such as "4GB" or "46%".
        allocation: "growth" takes memory as needed; "reserve" takes the whole limit at once.
        gpus: The GPUs to use, by index or UUID; `[]` for none, and by default all the visible.

    Raises:
        ValueError: If an argument is wrong.
        BudgetError: If the limit is more than the GPU has.
        MemtuneError: If the backend has already started, or cannot use the GPUs.
    """
    global _in_force
    request = BudgetRequest.parse(max_gpu_mb=max_gpu_mb, allocation=allocation, gpus=gpus)
    backend = backends.current()
    if request == _in_force:
        return
    if _in_force is not None:
        raise DeviceError(
            "configure() has been called with other arguments, and a process takes its limits "
            "once. Keep one call (in a notebook, restart the kernel first)."
        )
    if backend.has_started():
        raise DeviceError(
            f"configure() comes too late: {backend.title} has already started in this process. "
            "Move the call above the first line that makes a tensor, a layer, a metric, a dataset "
            "or a model, or loads one (in a notebook, restart the kernel first)."
        )
    budget = request.resolve(backend)
    for doubt in preflight.doubts_about_share(budget, request.max_gpu):
        warnings.warn(doubt, stacklevel=2)
    backend.take_gpus(budget)
    enforce_for_good(budget)
    _in_force = request
    if request.max_gpu and not budget.gpus:
        print("memtune: No GPU, so configure() has nothing to limit.", file=sys.stderr)

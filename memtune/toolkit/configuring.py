"""Growth, a limit and a choice of cards, for the caller's own process."""

import sys
import warnings
from collections.abc import Sequence
from typing import Literal

from memtune import backends
from memtune.errors import DeviceError
from memtune.isolation import preflight
from memtune.isolation.limits import Request

_in_force: Request | None = None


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
        max_gpu_mb: A hard limit on each card: MiB, or text such as "4GB" or "46%".
        allocation: "growth" takes memory as needed; "reserve" takes the whole limit at once.
        gpus: The cards to use, by index or UUID; `[]` for none, and by default all the visible.

    Raises:
        ValueError: If an argument is wrong.
        BudgetError: If the limit is more than the card has.
        MemtuneError: If the back end has already started, or cannot use the cards.
    """
    global _in_force
    request = Request.parse(max_gpu_mb=max_gpu_mb, allocation=allocation, gpus=gpus)
    backend = backends.of_any_keras()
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
    limits = request.resolve(backend)
    for doubt in preflight.doubts_about_share(limits.gpus, request.max_gpu):
        warnings.warn(doubt, stacklevel=2)
    backend.take_cards(limits.gpus)
    _in_force = request
    if request.max_gpu and not limits.gpus.cards:
        print("memtune: No GPU, so configure() has nothing to limit.", file=sys.stderr)

"""Finding out by measurement whether a step fits that cannot be traced."""

import traceback
from collections.abc import Callable
from typing import Any

import keras

from memtune.backends.steps import is_sparse, map_tensors, rows_of
from memtune.budget.limits import AIM, Budget
from memtune.core.units import MIB, format_size
from memtune.errors import NoPlanError
from memtune.training.watch import Watch


def require_room(
    run: Callable[[Any], Any], batch: Any, watch: Watch, budget: Budget, reason: str
) -> None:
    """Runs a step on ever more of a batch's rows, while the next run is likely to fit.

    The caller undoes those steps.

    Raises:
        NoPlanError: If the whole batch is not.
    """
    if any(map(is_sparse, keras.tree.flatten(batch))):
        return
    whole = rows_of(batch)
    sizes = sorted({whole >> shift for shift in range(1, whole.bit_length())})
    peaks: list[int] = []
    for rows in sizes:
        try:
            run(map_tensors(lambda one, rows=rows: one[:rows], batch))
        except Exception as error:  # It may need whole batches. If not, the real step says so.
            traceback.clear_frames(error.__traceback__)
            return
        peaks.append(watch.ram_peak())
        growth = 2 * (peaks[-1] - peaks[-2]) if peaks[1:] else 0
        if not budget.fits(ram=peaks[-1] + growth):
            need = peaks[-1] + growth * (whole - rows) // rows
            raise NoPlanError(
                f"A batch of {whole} does not fit {budget.describe_ram_limit()}. Its step cannot "
                f"run in less memory, because {reason}. On {rows} row{'s' * (rows > 1)} it has "
                f"been measured at {format_size(peaks[-1])}, so it needs about "
                f"{format_size(need)}. A budget of {need / AIM / MIB:.0f} MiB should do. Or use "
                "a smaller batch."
            )

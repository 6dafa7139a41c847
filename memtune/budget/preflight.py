"""Finding out, before the first run, that a budget cannot be met."""

import math
import os
import warnings
from collections.abc import Iterator

from memtune.budget.limits import Budget
from memtune.budget.request import BudgetRequest
from memtune.core import notes
from memtune.core.overheads import LARGEST_GPU_CONTEXT, LEAST_GPU_CONTEXT
from memtune.core.spelling import spelled
from memtune.core.units import MIB, Size, format_size
from memtune.errors import ArgumentError, BudgetError
from memtune.meters import nvml
from memtune.meters.gpu import Gpu

# A share such as "25%" is probably meant for that many processes, and one of "2%" is not.
_MOST_SHARERS = 5


def check_gpus(budget: Budget, *, all_gpus: bool = False, in_caller: bool = False) -> None:
    """Checks that the GPUs have room for the budget.

    Args:
        all_gpus: Whether runs spread over every GPU, rather than fill the first.
        in_caller: Whether runs take place in this process, and so can use what it holds.

    Raises:
        BudgetError: Naming who holds the GPU, and the remedy.
    """
    for index, gpu in enumerate(budget.gpus):
        is_filled = index == 0 or all_gpus or budget.reserve  # The others get only a context.
        limit = budget.gpu_limits[index] if is_filled and budget.gpu_limits else 0
        _check_gpu(gpu, limit, budget.reserve, in_caller)


def keep_usable_gpus(budget: Budget) -> Budget:
    """For runs that each get one GPU: leaves out, with a warning, those that have no room.

    Raises:
        BudgetError: If none has.
    """
    usable, errors = [], []
    for place in range(len(budget.gpus)):
        try:
            check_gpus(budget.on_gpus([place]))
        except BudgetError as error:
            errors.append(error)
        else:
            usable.append(place)
    if errors and not usable:
        raise errors[0]
    for reason in errors:
        warnings.warn(f"One GPU is left out of this search. {reason}", stacklevel=2)
    return budget.on_gpus(usable)


def doubts_about_share(budget: Budget, size: Size | None) -> Iterator[str]:
    """For a process that limits itself: yields why a limit leaves no room for a CUDA context.

    Raises:
        BudgetError: If a limit is more than its GPU has.
    """
    for gpu, limit in zip(budget.gpus, budget.gpu_limits, strict=False):
        _check_size(gpu, limit, reserve=False)
        total, free = gpu.total_bytes, nvml.free_bytes(gpu)
        if not (total and size):
            continue
        sharers = total // limit if size.is_percent else 1
        context = f"a CUDA context takes {format_size(LEAST_GPU_CONTEXT)} or more beside the limit"
        if sharers * (limit + LEAST_GPU_CONTEXT) > total and sharers <= _MOST_SHARERS:
            most = int(100 * (total / sharers - LARGEST_GPU_CONTEXT) / total)
            who = f"{sharers} processes" if sharers > 1 else "a process"
            yield (
                f"{gpu.name} has no room for {who} of {format_size(limit)}, since {context}. "
                f'Try {spelled("max_gpu_mb")}="{most}%".'
            )
        elif free is not None and limit + LEAST_GPU_CONTEXT > free:
            yield (
                f"{gpu.name} has {format_size(free)} free for a limit of {format_size(limit)}, and "
                f"{context}. {_blame(0, nvml.holders(gpu))}"
            )


def say_if_ram_is_limited(request: BudgetRequest, budget: Budget) -> None:
    """Says, once in a process, that `max_gpu_mb` means something else here."""
    if request.max_gpu and not budget.gpus:
        notes.say_once(f"No GPU, so {spelled('max_gpu_mb')} limits RAM instead.")


def require_size(budget: Budget) -> None:
    """For an answer from estimates alone: raises `ArgumentError` if nothing limits the model."""
    if math.isinf(budget.model_bytes):
        cause = "There is no GPU here" if budget.is_absent else "The driver does not tell its size"
        raise ArgumentError(
            f"The GPU's memory is unknown. {cause}, so give {spelled('max_gpu_mb')} in MiB, or "
            f'name the GPU as {spelled("device")}, such as "T4".'
        )


def _check_size(gpu: Gpu, limit: int, reserve: bool) -> None:
    if gpu.total_bytes and limit + reserve * LEAST_GPU_CONTEXT > gpu.total_bytes:
        raise BudgetError(
            f"{spelled('max_gpu_mb')} is {format_size(limit)}, but {gpu.name} has only "
            f"{format_size(gpu.total_bytes)}, of which the CUDA context takes some. Lower it, or "
            'give a share such as "90%".'
        )


def _check_gpu(gpu: Gpu, limit: int, reserve: bool, in_caller: bool) -> None:
    _check_size(gpu, limit, reserve)
    room, holders = nvml.free_bytes(gpu), nvml.holders(gpu)
    own = holders.pop(os.getpid(), 0)
    if room is None or (in_caller and not own):
        return  # In a container this process's own share cannot be told from a neighbour's.
    if in_caller:
        room, own = room + own, 0
    if gpu.is_crowded(limit, room):
        name = spelled("max_gpu_mb")
        wanted = f"{format_size(limit)} for {name} and " if limit else ""
        most = (room - LEAST_GPU_CONTEXT) // MIB
        raise BudgetError(
            f"A trial needs {wanted}about {format_size(LEAST_GPU_CONTEXT)} for its CUDA context, "
            f"but {gpu.name} ({gpu.uuid}) has only {format_size(room)} free. {_blame(own, holders)}"
            + (f" Or lower {name} to {most}." if most > 0 else "")
        )
    if not limit and own > room:
        warnings.warn(
            f"Trials have only {format_size(room)} of {gpu.name}. {_blame(own, {})}", stacklevel=2
        )


def _blame(own: int, neighbours: dict[int, int]) -> str:
    keep_off = (
        "import memtune before the first tensor or model is made, and keep data off the GPU "
        "(in a notebook, restart the kernel first)"
    )
    if own > sum(neighbours.values()):
        return f"This process itself holds {format_size(own)}: {keep_off}."
    move = f"wait for it, or choose another GPU with {spelled('gpus=')}"
    if neighbours:
        pid = max(neighbours, key=neighbours.__getitem__)
        return f"Process {pid} holds {format_size(neighbours[pid])}: {move}."
    return f"If another process holds the rest (see nvidia-smi), {move}; if this one, {keep_off}."


def check_data(budget: Budget, copied_bytes: int, likely_copies: int) -> None:
    """Checks that the host budget has room for the copies that Keras makes of the input arrays.

    Raises:
        BudgetError: If there is no room for one.
    """
    if budget.ram_bytes is None or budget.fits(ram=likely_copies * copied_bytes):
        return
    again = "usually twice, " * (likely_copies > 1)
    facts = (
        f"Keras copies {format_size(copied_bytes)} of input arrays into each trial's host memory, "
        f"{again}and {budget.ram_source} allows {format_size(budget.ram_bytes)}. Raise "
        f"{budget.ram_source}, or pass a keras.utils.PyDataset that reads batches from them."
    )
    if not budget.fits(ram=copied_bytes):
        raise BudgetError(f"The data alone is over the budget: {facts}")
    warnings.warn(f"The data alone is probably over the budget: {facts}", stacklevel=2)

"""Finding out, before the first run, that a budget cannot be met."""

import os
import warnings

from memtune.budget import MIB, format_size
from memtune.errors import BudgetError
from memtune.isolation.limits import Limits
from memtune.meters import nvml
from memtune.meters.nvml import Card

# About what a CUDA context takes: with less free, no trial can even start.
CONTEXT_BYTES = 300 * MIB


def check_cards(limits: Limits, *, all_cards: bool, in_caller: bool) -> None:
    """Checks that the cards have room for the budget.

    Args:
        all_cards: Whether runs spread over every card, rather than fill the first.
        in_caller: Whether runs take place in this process, and so can use what it holds.

    Raises:
        BudgetError: Naming who holds the card, and the remedy.
    """
    gpus = limits.gpus
    for index, card in enumerate(gpus.cards if all_cards or gpus.reserve else gpus.cards[:1]):
        _check_card(card, gpus.limit_bytes[index] if gpus.limit_bytes else None, in_caller)


def _check_card(card: Card, limit: int | None, in_caller: bool) -> None:
    if limit and card.total_bytes and limit > card.total_bytes:
        raise BudgetError(
            f"max_gpu_mb is {format_size(limit)}, but {card.name} has only "
            f'{format_size(card.total_bytes)}. Lower it, or give a share such as "90%".'
        )
    free = nvml.free_bytes(card)
    holders = nvml.holders(card)
    own = holders.pop(os.getpid(), 0)
    if free is None or (in_caller and not own and free < (card.total_bytes or 0)):
        return  # In a container this process's own share cannot be told from a neighbour's.
    if in_caller:
        free, own = free + own, 0
    if free < (limit or CONTEXT_BYTES):
        wanted = f"max_gpu_mb is {format_size(limit)}" if limit else "Trials need the card"
        remedy = f"Or lower max_gpu_mb to {(free - CONTEXT_BYTES) // MIB}."
        raise BudgetError(
            f"{wanted}, but {card.name} has only {format_size(free)} free. {_blame(own, holders)} "
            f"{remedy if free > CONTEXT_BYTES + MIB else ''}".strip()
        )
    if limit is None and own > free:
        warnings.warn(
            f"Trials have only {format_size(free)} of {card.name}. {_blame(own, {})}", stacklevel=2
        )


def _blame(own: int, neighbours: dict[int, int]) -> str:
    keep_off = (
        "import memtune before the first tensor or model is made, and keep data off the card "
        "(in a notebook, restart the kernel first)"
    )
    if own > sum(neighbours.values()):
        return f"This process itself holds {format_size(own)}: {keep_off}."
    move = "wait for it, or choose another card with gpus="
    if neighbours:
        pid = max(neighbours, key=neighbours.__getitem__)
        return f"Process {pid} holds {format_size(neighbours[pid])}: {move}."
    return f"If another process holds the rest (see nvidia-smi), {move}; if this one, {keep_off}."


def check_data(limits: Limits, copied_bytes: int) -> None:
    """Checks that the host budget has room for the copy that Keras makes of the input arrays.

    Raises:
        BudgetError: If it has not.
    """
    if limits.ram_bytes is not None and copied_bytes > limits.ram_bytes:
        raise BudgetError(
            f"The data alone is over the budget: Keras copies {format_size(copied_bytes)} of input "
            f"arrays into each trial's host memory, and {limits.ram_argument} allows "
            f"{format_size(limits.ram_bytes)}. Raise {limits.ram_argument}, or pass the data in "
            "batches, as a keras.utils.PyDataset or a tf.data.Dataset."
        )

"""Finding out, before the first run, that a budget cannot be met."""

import os
import warnings
from collections.abc import Iterator

from memtune.backends import notes
from memtune.backends.base import Gpus
from memtune.budget import MIB, Size, format_size
from memtune.errors import BudgetError
from memtune.isolation.limits import Limits, Request
from memtune.meters import nvml
from memtune.meters.nvml import Card

# About what a CUDA context takes: with less free, no trial can even start.
CONTEXT_BYTES = 300 * MIB
_ROOMY_CONTEXT_BYTES = 1024 * MIB
# A share such as "25%" is probably meant for that many processes, and one of "2%" is not.
_MOST_SHARERS = 5


def is_crowded(card: Card, cap: int, room: int) -> bool:
    """Tells whether other processes keep a run from its cap, where it can have `room` in all."""
    total = card.total_bytes or 0
    # The driver keeps a few per cent of even an empty card.
    return room < cap + CONTEXT_BYTES and total - room > max(CONTEXT_BYTES, total // 20)


def check_cards(limits: Limits, *, all_cards: bool, in_caller: bool) -> None:
    """Checks that the cards have room for the budget.

    Args:
        all_cards: Whether runs spread over every card, rather than fill the first.
        in_caller: Whether runs take place in this process, and so can use what it holds.

    Raises:
        BudgetError: Naming who holds the card, and the remedy.
    """
    gpus = limits.gpus
    for index, card in enumerate(gpus.cards):
        is_filled = index == 0 or all_cards or gpus.reserve  # The others get only a context.
        cap = gpus.limit_bytes[index] if is_filled and gpus.limit_bytes else 0
        _check_card(card, cap, gpus.reserve, in_caller)


def keep_usable_cards(limits: Limits) -> Limits:
    """For runs that each get one card: leaves out, with a warning, those that have no room.

    Raises:
        BudgetError: If none has.
    """
    usable, errors = [], []
    for place in range(len(limits.gpus.cards)):
        try:
            check_cards(limits.on_cards([place]), all_cards=False, in_caller=False)
        except BudgetError as error:
            errors.append(error)
        else:
            usable.append(place)
    if errors and not usable:
        raise errors[0]
    for reason in errors:
        warnings.warn(f"One card is left out of this search. {reason}", stacklevel=2)
    return limits.on_cards(usable)


def doubts_about_share(gpus: Gpus, size: Size | None) -> Iterator[str]:
    """For a process that limits itself: yields why a cap leaves no room for a CUDA context.

    Raises:
        BudgetError: If a cap is more than its card has.
    """
    for card, cap in zip(gpus.cards, gpus.limit_bytes, strict=False):
        _check_size(card, cap, reserve=False)
        total, free = card.total_bytes, nvml.free_bytes(card)
        if not (total and size):
            continue
        sharers = total // cap if size.is_percent else 1
        context = f"a CUDA context takes {format_size(CONTEXT_BYTES)} or more beside the limit"
        if sharers * (cap + CONTEXT_BYTES) > total and sharers <= _MOST_SHARERS:
            most = int(100 * (total / sharers - _ROOMY_CONTEXT_BYTES) / total)
            who = f"{sharers} processes" if sharers > 1 else "a process"
            yield (
                f"{card.name} has no room for {who} of {format_size(cap)}, since {context}. "
                f'Try max_gpu_mb="{most}%".'
            )
        elif free is not None and cap + CONTEXT_BYTES > free:
            yield (
                f"{card.name} has {format_size(free)} free for a limit of {format_size(cap)}, and "
                f"{context}. {_blame(0, nvml.holders(card))}"
            )


def say_if_held_against_host(request: Request, limits: Limits) -> None:
    """Says, once in a process, that `max_gpu_mb` means something else here."""
    if request.max_gpu and not limits.gpus.cards:
        notes.say_once("No GPU, so max_gpu_mb is held against host memory.")


def _check_size(card: Card, cap: int, reserve: bool) -> None:
    if card.total_bytes and cap + reserve * CONTEXT_BYTES > card.total_bytes:
        raise BudgetError(
            f"max_gpu_mb is {format_size(cap)}, but {card.name} has only "
            f"{format_size(card.total_bytes)}, of which the CUDA context takes some. Lower it, or "
            'give a share such as "90%".'
        )


def _check_card(card: Card, cap: int, reserve: bool, in_caller: bool) -> None:
    _check_size(card, cap, reserve)
    room, holders = nvml.free_bytes(card), nvml.holders(card)
    own = holders.pop(os.getpid(), 0)
    if room is None or (in_caller and not own):
        return  # In a container this process's own share cannot be told from a neighbour's.
    if in_caller:
        room, own = room + own, 0
    if is_crowded(card, cap, room):
        wanted = f"{format_size(cap)} for max_gpu_mb and " if cap else ""
        most = (room - CONTEXT_BYTES) // MIB
        raise BudgetError(
            f"A trial needs {wanted}about {format_size(CONTEXT_BYTES)} for its CUDA context, but "
            f"{card.name} ({card.uuid}) has only {format_size(room)} free. {_blame(own, holders)}"
            + (f" Or lower max_gpu_mb to {most}." if most > 0 else "")
        )
    if not cap and own > room:
        warnings.warn(
            f"Trials have only {format_size(room)} of {card.name}. {_blame(own, {})}", stacklevel=2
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


def check_data(limits: Limits, copied_bytes: int, likely_copies: int) -> None:
    """Checks that the host budget has room for the copies that Keras makes of the input arrays.

    Raises:
        BudgetError: If there is no room for one.
    """
    if limits.ram_bytes is None or likely_copies * copied_bytes <= limits.ram_bytes:
        return
    again = "usually twice, " * (likely_copies > 1)
    facts = (
        f"Keras copies {format_size(copied_bytes)} of input arrays into each trial's host memory, "
        f"{again}and {limits.ram_argument} allows {format_size(limits.ram_bytes)}. Raise "
        f"{limits.ram_argument}, or pass a keras.utils.PyDataset that reads batches from them."
    )
    if copied_bytes > limits.ram_bytes:
        raise BudgetError(f"The data alone is over the budget: {facts}")
    warnings.warn(f"The data alone is probably over the budget: {facts}", stacklevel=2)

"""From what the user asked for to what one run may take on this machine."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from memtune.arguments import is_whole, parse_choice
from memtune.backends.base import Backend, Gpus
from memtune.budget import MIB, Size, parse_size
from memtune.errors import ArgumentError, DeviceError
from memtune.meters import cards as visibility
from memtune.meters import nvml
from memtune.meters.machine import Machine
from memtune.meters.nvml import Card
from memtune.records import CPU, Reason, Record


@dataclass(frozen=True)
class Limits:
    """What one run may take.

    Attributes:
        ram_argument: The argument that `ram_bytes` comes from. Without a GPU the model lives in
            host memory, so it may be ``max_gpu_mb``.
        threads: Its share of the cores, if it has to share them.
    """

    gpus: Gpus = Gpus()  # noqa: RUF009 - frozen
    ram_bytes: int | None = None
    ram_argument: str = "max_ram_mb"
    seconds: float | None = None
    threads: int | None = None

    def on_cards(self, places: Sequence[int]) -> Self:
        """Returns the limits of a run that gets only some of the cards."""
        gpus = dataclasses.replace(
            self.gpus,
            cards=tuple(self.gpus.cards[place] for place in places),
            indices=tuple(self.gpus.indices[place] for place in places),
            limit_bytes=tuple(self.gpus.limit_bytes[place] for place in places if self.gpu_bytes),
        )
        return dataclasses.replace(self, gpus=gpus)

    def reserving(self) -> Self:
        """Returns the limits of a run that takes its whole cap, or with none its GPU, at once."""
        return dataclasses.replace(self, gpus=dataclasses.replace(self.gpus, reserve=True))

    def for_device(self, device: str | None) -> Self | None:
        """Returns the limits that hold for a record of that device; `None` if it is not here."""
        singles = (self.on_cards([place]) for place in range(len(self.gpus.cards)))
        return next((one for one in (self, *singles) if one.device == device), None)

    @property
    def device(self) -> str:
        """The name under which figures are recorded, and within which they may be compared."""
        return " + ".join(dict.fromkeys(card.name for card in self.gpus.cards)) or CPU

    @property
    def gpu_bytes(self) -> int | None:
        """The cap on the first card, which is the one that a model goes to by default."""
        return self.gpus.limit_bytes[0] if self.gpus.limit_bytes else None

    def is_exceeded_by(self, record: Record) -> bool:
        """Tells whether a run on this device went above one of the budgets, or would have."""
        pairs = [(record.peak_gpu_bytes, self.gpu_bytes), (record.peak_ram_bytes, self.ram_bytes)]
        if record.reason is Reason.PREDICTED:
            pairs = [(record.least_bytes, self.gpu_bytes if record.on_gpu else self.ram_bytes)]
        return any(peak and budget and peak > budget for peak, budget in pairs)

    def blank_record(self) -> Record:
        """Returns the record of a run under these limits of which nothing else is known yet."""
        return Record(
            device=self.device, gpu_budget_bytes=self.gpu_bytes, ram_budget_bytes=self.ram_bytes
        )


@dataclass(frozen=True)
class Request:
    """The user's limits, checked but not yet held against any machine."""

    max_gpu: Size | None = None
    max_ram: Size | None = None
    reserve: bool = False
    gpus: tuple[int | str, ...] | None = None
    seconds: float | None = None

    @classmethod
    def parse(
        cls,
        *,
        max_gpu_mb: object = None,
        max_ram_mb: object = None,
        allocation: object = "growth",
        gpus: object = None,
        seconds: float | None = None,
    ) -> Self:
        """Checks the arguments of the same names.

        Raises:
            ArgumentError: Naming the argument and what it takes.
        """
        max_gpu = parse_size("max_gpu_mb", max_gpu_mb)
        reserve = parse_choice("allocation", allocation, ("growth", "reserve")) == "reserve"
        if reserve and max_gpu is None:
            raise ArgumentError(
                'allocation="reserve" takes the whole of max_gpu_mb at the start, so it needs one. '
                'Set max_gpu_mb, or use allocation="growth".'
            )
        max_ram = parse_size("max_ram_mb", max_ram_mb)
        return cls(max_gpu, max_ram, reserve, _parse_gpus(gpus), seconds)

    def resolve(self, backend: Backend | None) -> Limits:
        """Finds the cards, and turns shares into bytes. The back end is not started.

        Args:
            backend: `None` if it is not known yet.

        Raises:
            ArgumentError: If `gpus` names a card that is not visible, or nothing can be reserved.
            DeviceError: If a budget is a share of a card whose size the driver does not tell.
        """
        if self.reserve and backend and not backend.can_reserve:
            raise ArgumentError(
                f'allocation="reserve" is not possible on {backend.title}, whose limit sets '
                'nothing aside. Use allocation="growth": max_gpu_mb still holds.'
            )
        visible = [] if self.gpus == () else visibility.visible_cards()
        indices = self._choose(visible, backend.visible_gpus() if backend else None)
        cards = tuple(visible[index] for index in indices)
        host_sizes = {"max_ram_mb": self.max_ram, "max_gpu_mb": None if cards else self.max_gpu}
        total = Machine().total_bytes
        budgets = [(size.bytes_of(total), name) for name, size in host_sizes.items() if size]
        ram_bytes, ram_argument = min(budgets) if budgets else (None, "max_ram_mb")
        caps = tuple(_cap(self.max_gpu, card) for card in cards) if self.max_gpu else ()
        are_hidden = not cards and (self.gpus == () or bool(visible or nvml.list_cards()))
        gpus = Gpus(cards, indices, caps, self.reserve and bool(cards), are_hidden)
        return Limits(gpus, ram_bytes, ram_argument, self.seconds)

    def _choose(self, visible: list[Card], left_visible: list[int] | None) -> tuple[int, ...]:
        allowed = [i for i in range(len(visible)) if left_visible is None or i in left_visible]
        if self.gpus is None:
            return tuple(allowed)
        chosen = []
        for name in self.gpus:
            card = visibility.find_card(name, visible)
            if card is None or visible.index(card) not in allowed:
                choices = ", ".join(f"{i} ({visible[i].name}, {visible[i].uuid})" for i in allowed)
                raise ArgumentError(
                    f"gpus names {name!r}, which is not among the cards that CUDA_VISIBLE_DEVICES "
                    f"and set_visible_devices leave visible: {choices or 'none'}. "
                    "Name one of those, or leave gpus out."
                )
            chosen.append(visible.index(card))
        return tuple(dict.fromkeys(chosen))


def _cap(size: Size, card: Card) -> int:
    if size.is_percent and card.total_bytes is None:
        raise DeviceError(
            f"max_gpu_mb is a share of the card, but the driver does not tell the size of "
            f"{card.name}. Give max_gpu_mb in MiB."
        )
    return max(MIB, size.bytes_of(card.total_bytes or 0) // MIB * MIB)


def _parse_gpus(value: object) -> tuple[int | str, ...] | None:
    if value is None:
        return None
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        names = list(value)
        if all(_is_uuid(name) or (is_whole(name) and name >= 0) for name in names):
            return tuple(name if isinstance(name, str) else int(name) for name in names)
    raise ArgumentError(
        'gpus takes a list of card indices or UUIDs, such as [0] or ["GPU-8f6d"], or [] for the '
        f"CPU; got {value!r}."
    )


def _is_uuid(value: object) -> bool:
    return isinstance(value, str) and value.startswith(("GPU-", "MIG-"))

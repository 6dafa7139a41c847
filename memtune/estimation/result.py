"""An estimate, and what it says about a budget."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from memtune.budget import MIB, format_size, to_mib
from memtune.isolation.limits import Limits
from memtune.meters.machine import Machine
from memtune.records import CPU
from memtune.text import as_text

ABSENT_GPU = "gpu"
"""The device of an estimate for a card that is not there."""


class Tensor(NamedTuple):
    """One of the tensors that an estimate names."""

    name: str
    shape: tuple[int | None, ...]
    mb: float

    def __str__(self) -> str:
        shape = " x ".join("?" if size is None else str(size) for size in self.shape)
        return as_text(self.name) + (f" ({shape})" if shape else "")


@dataclass(frozen=True, repr=False)
class Estimate:
    """The memory that a model needs. Print it for the breakdown.

    Attributes:
        device: The card's name, "cpu", or "gpu" for a card that is not there.
        reason: Why the peak is unknown, if it is.
        calibrated: Whether the method has been held against measurements of this kind.
        breakdown: The peak's parts, in MiB.
        layers: The layers that hold most at the peak, with their weights, in MiB.
        tensors: The step's largest tensor, and the largest at the peak.
    """

    device: str
    peak_bytes: int | None = None
    least_bytes: int | None = None
    range_bytes: tuple[int, int] | None = None
    host_bytes: int | None = None
    reason: str | None = None
    calibrated: bool = False
    parameters: int | None = None
    operations: int | None = None
    breakdown: Mapping[str, float] = field(default_factory=dict)
    layers: Mapping[str, float] = field(default_factory=dict)
    tensors: tuple[Tensor, ...] = ()
    overhead_terms: Mapping[str, int] = field(default_factory=dict)  # For fitting the overheads.

    @property
    def peak_mb(self) -> float | None:
        """The peak that a trial would report: of the card, or without one of host memory."""
        return to_mib(self.peak_bytes)

    @property
    def lower_bound_mb(self) -> float | None:
        """What it needs for certain."""
        return to_mib(self.least_bytes)

    @property
    def range_mb(self) -> tuple[float, float] | None:
        """Where the peak is likely to fall."""
        return self.range_bytes and (self.range_bytes[0] / MIB, self.range_bytes[1] / MIB)

    def as_plain_data(self) -> dict[str, object]:
        """Returns the figures in MiB, as JSON can hold them."""
        names = ("device", "peak_mb", "lower_bound_mb", "range_mb", "reason", "calibrated")
        return {
            **{name: getattr(self, name) for name in (*names, "parameters", "breakdown", "layers")},
            "tensors": [tensor._asdict() for tensor in self.tensors],
        }

    def __repr__(self) -> str:
        sections = {
            "Of which": self.breakdown.items(),
            "Layers that cost most": [(as_text(name), mb) for name, mb in self.layers.items()],
            "Largest tensors": [(str(tensor), tensor.mb) for tensor in self.tensors],
        }
        lines = [self._headline()]
        for title, rows in sections.items():
            if rows:
                lines += ["", f"{title}:", *(f"{mb:10.1f} MiB  {name}" for name, mb in rows)]
        return "\n".join(lines)

    def _headline(self) -> str:
        where = "host memory" if self.device == CPU else f"memory on {as_text(self.device)}"
        least = (
            f"\nIt needs at least {format_size(self.least_bytes)}."
            if self.least_bytes and self.least_bytes >= MIB
            else ""
        )
        if self.peak_bytes is None or self.range_mb is None:
            return f"Peak {where}: unknown, because {self.reason}.{least}"
        low, high = self.range_mb
        caveat = "" if self.calibrated else " (uncalibrated)"
        figure = f"about {format_size(self.peak_bytes)}, probably {low:.0f} to {high:.0f}"
        return f"Peak {where}: {figure}{caveat}.{least}"


@dataclass(frozen=True)
class Room:
    """The most that a model can have: its budget, or failing that the whole card or machine.

    Attributes:
        limited_by: Ends a sentence about `model_bytes`, such as "that max_gpu_mb allows".
    """

    device: str
    model_bytes: float = math.inf
    limited_by: str = ""

    @classmethod
    def under(cls, limits: Limits) -> Self:
        """Returns the room that a run with these limits has."""
        if limits.gpus.cards:
            budget, argument = limits.gpu_bytes, "max_gpu_mb"
            whole, holder = limits.gpus.cards[0].total_bytes or math.inf, "the card"
        else:
            budget, argument = limits.ram_bytes, limits.ram_argument
            whole, holder = Machine().total_bytes, "the machine"
        if budget and budget <= whole:
            return cls(limits.device, budget, f"that {argument} allows")
        return cls(limits.device, whole, f"that {holder} has")

    def refusal(self, estimate: Estimate) -> str | None:
        """Says what is too large, if it is certain that the model cannot fit."""
        if estimate.least_bytes is None or estimate.least_bytes <= self.model_bytes:
            return None
        likely = f" (probably {estimate.peak_mb:.0f})" if estimate.range_mb else ""
        parts = [item for item in estimate.breakdown.items() if item[0] != "overhead"]
        part, mb = max(parts, key=lambda item: item[1])
        message = (
            f"Needs at least {format_size(estimate.least_bytes)}{likely}, more than the "
            f"{format_size(int(self.model_bytes))} {self.limited_by}. The largest part is the "
            f"{part}, {mb:.0f} MiB"
        )
        for tensor in estimate.tensors[:1]:
            message += f"; the largest tensor is {tensor}, {tensor.mb:.0f} MiB"
        return f"{message}."

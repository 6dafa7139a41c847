"""An estimate, and what it says about a budget."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from memtune.budget.known_gpus import KNOWN_GPUS, is_absent
from memtune.budget.limits import Budget
from memtune.core.overheads import LARGEST_GPU_CONTEXT
from memtune.core.result import CPU
from memtune.core.text import as_text
from memtune.core.units import MIB, format_size, to_mib

_METHODS = {
    "estimate": "This is an estimate from the traced step",
    "compile": "This is the plan of XLA's compiler for that GPU",
}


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
        device: The GPU's name, "cpu", or "gpu" for an unnamed GPU that is not there.
        method: "compile" if the step's memory is XLA's own figure, and otherwise "estimate".
        leanest_bytes: Roughly the peak with the leanest plan, which nothing has checked.
        model_bytes: The weights at their dtypes, without optimizer state.
        forward_bytes: For inference, the tensors at the peak of one pass, with its inputs.
        reason: Why the peak is unknown, if it is.
        calibrated: Whether the method has been checked on such a device, or against its compiler.
        caveat: Why it has not, as a clause.
        assumptions: For a GPU that is not there, sentences on what may differ in a run.
        breakdown: The peak's parts, in MiB.
        layers: The layers that hold most at the peak, with their weights, in MiB.
        tensors: The step's largest tensor, and the largest at the peak.
    """

    device: str
    peak_bytes: int | None = None
    least_bytes: int | None = None
    range_bytes: tuple[int, int] | None = None
    host_bytes: int | None = None
    leanest_bytes: int | None = None
    reason: str | None = None
    calibrated: bool = False
    parameters: int | None = None
    operations: int | None = None
    breakdown: Mapping[str, float] = field(default_factory=dict)
    layers: Mapping[str, float] = field(default_factory=dict)
    tensors: tuple[Tensor, ...] = ()
    overhead_terms: Mapping[str, int] = field(default_factory=dict)  # For fitting the overheads.
    model_bytes: int | None = None
    forward_bytes: int | None = None
    method: str = "estimate"
    caveat: str | None = None
    assumptions: tuple[str, ...] = ()

    @property
    def peak_mb(self) -> float | None:
        """The peak that a trial would report: of the GPU, or without one of host memory."""
        return to_mib(self.peak_bytes)

    @property
    def lower_bound_mb(self) -> float | None:
        """The memory that the model is certain to need."""
        return to_mib(self.least_bytes)

    @property
    def range_mb(self) -> tuple[float, float] | None:
        """Where the peak is likely to fall."""
        return self.range_bytes and (self.range_bytes[0] / MIB, self.range_bytes[1] / MIB)

    @property
    def model_mb(self) -> float | None:
        """The size of the weights."""
        return to_mib(self.model_bytes)

    @property
    def inference_mb(self) -> float | None:
        """With `training=False`, the weights and the tensors of one pass, without any overhead."""
        if self.model_bytes is None or self.forward_bytes is None:
            return None
        return to_mib(self.model_bytes + self.forward_bytes)

    @property
    def device_mb(self) -> float | None:
        """The memory that CUDA offers on a GPU that was named."""
        return to_mib(KNOWN_GPUS[self.device].total_bytes if self.device in KNOWN_GPUS else None)

    @property
    def context_mb(self) -> float | None:
        """What is allowed for the CUDA context of that GPU, beside the peak."""
        return to_mib(LARGEST_GPU_CONTEXT if self.device in KNOWN_GPUS else None)

    @property
    def fits(self) -> bool | None:
        """Whether the peak and the context fit that GPU; `None` without one, or if unknown."""
        if not (gpu := KNOWN_GPUS.get(self.device)):
            return None
        if self.peak_bytes is None:
            return False if (self.least_bytes or 0) > gpu.room_bytes else None
        return self.peak_bytes <= gpu.room_bytes

    def provenance(self) -> str | None:
        """Says where the figure for a GPU that is not there comes from."""
        if not is_absent(self.device):
            return None
        quality = f", uncalibrated because {self.caveat}" if self.caveat else ""
        if self.calibrated and self.method == "estimate":
            quality = ", calibrated against XLA's GPU compiler"
        source = f"{_METHODS[self.method]}{quality}. Nothing was run on a GPU."
        return " ".join([source, *self.assumptions])

    def why_too_large(self, budget: Budget) -> str | None:
        """Says what is too large, if it is certain that the model cannot fit."""
        if self.least_bytes is None or budget.fits(model=self.least_bytes):
            return None
        likely = f" (probably {self.peak_mb:.0f})" if self.range_mb else ""
        parts = [item for item in self.breakdown.items() if item[0] != "overhead"]
        part, mb = max(parts, key=lambda item: item[1])
        message = (
            f"Needs at least {format_size(self.least_bytes)}{likely}, more than "
            f"{budget.describe_model_limit()}. The largest part is the {part}, {mb:.0f} MiB"
        )
        for tensor in self.tensors[:1]:
            message += f"; the largest tensor is {tensor}, {tensor.mb:.0f} MiB"
        return f"{message}."

    def as_plain_data(self) -> dict[str, object]:
        """Returns the figures in MiB, as JSON can hold them."""
        names = ["device", "peak_mb", "lower_bound_mb", "range_mb", "reason", "calibrated"]
        names += ["caveat", "assumptions", "method", "fits", "device_mb", "context_mb"]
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
        source = self.provenance() if self.range_mb else None
        lines = list(filter(None, [self._headline(), self._verdict(), source]))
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

    def _verdict(self) -> str | None:
        if self.fits is None:
            return None
        gpu, need = KNOWN_GPUS[self.device], self.peak_bytes or self.least_bytes or 0
        low, high = self.range_bytes or (need, need)
        doubt = "probably " * (low <= gpu.room_bytes < high)
        return (
            f"It {doubt}{'fits' if self.fits else 'does not fit'}: with "
            f"{format_size(LARGEST_GPU_CONTEXT)} for the CUDA context, that is "
            f"{format_size(need + LARGEST_GPU_CONTEXT)} of the {format_size(gpu.total_bytes)} that "
            f"the {gpu.name} offers."
        )

"""How a step is run, and the memory that this is predicted to take."""

from dataclasses import dataclass

from memtune.core.text import as_text
from memtune.core.units import format_size
from memtune.estimation.result import Estimate


@dataclass(frozen=True, repr=False)
class Plan:
    """How memtune runs a model's step within a budget. Print it for the details.

    Attributes:
        batch_size: The rows that the optimizer and the metrics see as one step.
        plain: The estimate for the step as Keras runs it.
        estimate: The estimate for this plan.
        micro_batch_size: The rows that run at once; `None` if the batch is not split.
        has_whole_loss: Whether the loss sees the whole batch, which costs a second forward pass.
        segments: The first and the last layer of each segment that is recomputed.
        approximate: Whether batch statistics are those of a micro-batch, which changes the result.
        checked: Whether it is shown to give the plain step's result. That step itself is not.
        slowdown: A rough prediction of its time, as a multiple of the plain step's.
        notes: Why other ways were ruled out.
    """

    batch_size: int
    plain: Estimate
    estimate: Estimate
    micro_batch_size: int | None = None
    has_whole_loss: bool = False
    segments: tuple[tuple[str, str], ...] = ()
    approximate: bool = False
    checked: bool = False
    slowdown: float = 1.0
    notes: tuple[str, ...] = ()

    @property
    def peak_mb(self) -> float | None:
        """The predicted peak with this plan."""
        return self.estimate.peak_mb

    @property
    def plain_peak_mb(self) -> float | None:
        """The predicted peak without it."""
        return self.plain.peak_mb

    @property
    def method(self) -> str:
        """What gave the peak: "estimate" or "compile"."""
        return self.estimate.method

    @property
    def summary(self) -> str | None:
        """The plan in a few words, as in the table; `None` if the step runs as usual."""
        count = len(self.segments)
        parts = [
            self.micro_batch_size and f"micro-batches of {self.micro_batch_size}",
            count and f"{count} segment{'s' * (count > 1)} recomputed",
            self.approximate and "approximate",
        ]
        return ", ".join(map(str, filter(None, parts))) or None

    def as_plain_data(self) -> dict[str, object]:
        """Returns the plan as JSON can hold it."""
        names = ("summary", "peak_mb", "plain_peak_mb", "batch_size", "micro_batch_size")
        more = ("segments", "approximate", "checked", "slowdown", "notes", "method")
        return {name: getattr(self, name) for name in (*names, *more)}

    def __repr__(self) -> str:
        plain = format_size(self.plain.peak_bytes or 0)
        source = list(filter(None, [self.estimate.provenance()]))
        if not self.summary:
            as_it_is = f"A batch of {self.batch_size} fits as it is, in about {plain}."
            return "\n".join([as_it_is, *source])
        lines = [
            f"A batch of {self.batch_size} needs about {plain}. With {self.summary}, it needs "
            f"about {format_size(self.estimate.peak_bytes or 0)} and {self.slowdown:.1f} times "
            "the time."
        ]
        if self.has_whole_loss:
            lines.append("The loss and the metrics are computed on the whole batch's outputs.")
        if self.approximate:
            lines.append(
                "Batch statistics are those of each micro-batch, so the result will differ. In "
                "inference mode, the rows are independent."
            )
        elif self.checked:
            lines.append("The plan has passed the check that it gives the plain step's result.")
        lines += [*self.notes, *source]
        if self.segments:
            lines += ["", "Recomputed:"]
            lines += [f"  {' to '.join(map(as_text, dict.fromkeys(one)))}" for one in self.segments]
        return "\n".join(lines)

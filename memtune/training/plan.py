"""How a step is run, and the memory that this is predicted to take."""

from dataclasses import dataclass

from memtune.core.text import as_text
from memtune.core.units import format_size
from memtune.estimation.result import Estimate


@dataclass(frozen=True)
class Span:
    """The calls of one stage, by their numbers in the `Survey`, and how it is sliced.

    Attributes:
        calls: Consecutive nodes of a graph, or one layer's call. A head may have none.
        axis: 0 for slices of the rows, and 1 for slices of their tokens.
        size: That of a slice; `None` if the stage runs whole.
        is_approximate: Whether each slice has its own batch statistics.
        has_two_passes: For a head, whether its loss is no average or sum over the slices.
        is_fused: Whether it is compiled with XLA, although the model is not. Batch normalization
            then takes a fraction of the memory.
    """

    calls: tuple[int, ...] = ()
    axis: int = 0
    size: int | None = None
    is_approximate: bool = False
    has_two_passes: bool = False
    is_fused: bool = False


@dataclass(frozen=True)
class Schedule:
    """One way to run a step in stages.

    Attributes:
        stages: Those that run again in the backward pass.
        head: The last layers, which run together with the loss. A model's own step has none.
        offloads_inputs: Whether the stages' inputs wait in the store.
        piece_bytes: If set, the gradients and the optimizer's state wait in the store, and so much
            of a weight is updated at a time.
    """

    stages: tuple[Span, ...] = ()
    head: Span | None = None
    offloads_inputs: bool = False
    piece_bytes: int | None = None

    @property
    def spans(self) -> tuple[Span, ...]:
        """The stages and the head."""
        return (*self.stages, self.head) if self.head else self.stages


@dataclass(frozen=True, repr=False)
class Plan:
    """How memtune runs a model's step within a budget. Print it for the details.

    Attributes:
        batch_size: The rows that the optimizer and the metrics see as one step.
        plain: The estimate for the step as Keras runs it.
        estimate: The estimate for this plan.
        schedule: `None` for the plain step.
        segments: The first and the last layer of each stage that is recomputed.
        offloaded_bytes: What waits in RAM or in files meanwhile.
        slowdown: A rough prediction of its time, as a multiple of the plain step's.
        notes: Why other ways were ruled out.
        overhead_bytes: The RAM for its programs and kernels.
    """

    batch_size: int
    plain: Estimate
    estimate: Estimate
    schedule: Schedule | None = None
    segments: tuple[tuple[str, str], ...] = ()
    offloaded_bytes: int = 0
    slowdown: float = 1.0
    notes: tuple[str, ...] = ()
    overhead_bytes: int = 0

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
    def _spans(self) -> tuple[Span, ...]:
        return self.schedule.spans if self.schedule else ()

    def _smallest_slice(self, axis: int) -> int | None:
        return min((one.size for one in self._spans if one.size and one.axis == axis), default=None)

    @property
    def micro_batch_size(self) -> int | None:
        """The fewest rows that run at once; `None` if the batch is not split."""
        return self._smallest_slice(0)

    @property
    def approximate(self) -> bool:
        """Whether batch statistics are those of a micro-batch, which changes the result."""
        return any(one.is_approximate for one in self._spans)

    @property
    def checked(self) -> bool:
        """Whether it is shown to give the plain step's result. That step itself is not."""
        return self.schedule is not None

    @property
    def summary(self) -> str | None:
        """The plan in a few words, as in the table; `None` if the step runs as usual."""
        if not (schedule := self.schedule):
            return None
        count, tokens = len(self.segments), self._smallest_slice(1)
        offloaded = ["activations"] * schedule.offloads_inputs
        offloaded += ["optimizer"] * bool(schedule.piece_bytes)
        parts = [
            self.micro_batch_size and f"micro-batches of {self.micro_batch_size}",
            tokens and f"chunks of {tokens} token{'s' * (tokens > 1)}",
            count and f"{count} stage{'s' * (count > 1)} recomputed",
            offloaded and f"{' and '.join(offloaded)} offloaded",
            self.approximate and "approximate",
        ]
        return ", ".join(map(str, filter(None, parts))) or "outputs dropped early"

    def as_plain_data(self) -> dict[str, object]:
        """Returns the plan as JSON can hold it."""
        names = ("summary", "peak_mb", "plain_peak_mb", "batch_size", "micro_batch_size")
        more = ("segments", "approximate", "checked", "slowdown", "notes", "method")
        return {name: getattr(self, name) for name in (*names, *more)}

    def __repr__(self) -> str:
        plain = format_size(self.plain.peak_bytes or 0)
        source = list(filter(None, [self.estimate.provenance()]))
        if not self.summary:
            as_it_is = f"A batch of {self.batch_size} runs as it is, in about {plain}."
            return "\n".join([as_it_is, *self.notes, *source])
        lines = [
            f"A batch of {self.batch_size} needs about {plain}. With {self.summary}, it needs "
            f"about {format_size(self.estimate.peak_bytes or 0)} and {self.slowdown:.1f} times "
            "the time."
        ]
        if self.offloaded_bytes:
            lines.append(f"It offloads about {format_size(self.offloaded_bytes)}.")
        if self.approximate:
            lines.append(
                "Batch statistics are those of each micro-batch, so the result will differ."
            )
        else:
            lines.append("The plan has passed the check that it gives the plain step's result.")
        lines += [*self.notes, *source]
        if self.segments:
            lines += ["", "Recomputed:"]
            lines += [f"  {' to '.join(map(as_text, dict.fromkeys(one)))}" for one in self.segments]
        return "\n".join(lines)

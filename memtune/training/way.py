"""One way to run a step."""

from dataclasses import dataclass

from memtune.training.independence import Independence
from memtune.training.segments import Segment


@dataclass(frozen=True)
class Way:
    """The default is the plain step.

    Attributes:
        rows: The size of a micro-batch.
        independence: What allows that.
    """

    rows: int | None = None
    has_whole_loss: bool = False
    segments: tuple[Segment, ...] = ()
    is_approximate: bool = False
    independence: Independence | None = None

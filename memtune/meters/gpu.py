"""A GPU, as its driver describes it."""

from dataclasses import dataclass

from memtune.core.overheads import LEAST_GPU_CONTEXT


@dataclass(frozen=True)
class Gpu:
    """An NVIDIA GPU, or one MIG instance of it.

    Attributes:
        is_integrated: Whether its memory is the host's, as on a Jetson or a GB10.
    """

    uuid: str
    name: str
    total_bytes: int | None
    is_integrated: bool = False

    def is_crowded(self, limit: int, available: int) -> bool:
        """Tells whether other processes keep a run from its limit, where it can have so much."""
        total = self.total_bytes or 0
        # The driver keeps a few per cent of even an empty GPU.
        is_in_use = total - available > max(LEAST_GPU_CONTEXT, total // 20)
        return is_in_use and available < limit + LEAST_GPU_CONTEXT

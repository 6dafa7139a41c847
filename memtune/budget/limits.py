"""What a run may take on one machine, and whether a need fits in that."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from memtune.budget.known_gpus import is_absent
from memtune.core.result import CPU, Reason, TrialResult
from memtune.core.spelling import spelled
from memtune.core.units import format_size
from memtune.meters.gpu import Gpu

AIM = 0.9
"""The share of a budget that a plan aims at, since a prediction may be too low."""

LEANER = 0.7
"""After a plan has run out of memory, the next aims at this share of what that one was to take."""


@dataclass(frozen=True)
class Budget:
    """The memory of one run, and the devices that it is on. `BudgetRequest.resolve` makes it.

    Attributes:
        gpus: If one is only described, its size is what it has beside the CUDA context.
        gpu_indices: Each GPU's place among those that ``CUDA_VISIBLE_DEVICES`` leaves visible.
        gpu_limits: The allocator's limit on each GPU, in bytes; empty for no limit.
        reserve: Whether the limit, or with none the GPU, is taken at the start and not as needed.
        hides_gpus: Whether the run must stay on the CPU, though the machine may have accelerators.
        gpu_source, ram_source: What sets each limit. Without a GPU the model lives in host memory,
            so that of RAM may be ``max_gpu_mb``.
        machine_bytes: All the host memory that the machine, or its container, has.
        is_enforced: Whether this process is already held to every limit, whatever it plans for.
    """

    gpus: tuple[Gpu, ...] = ()
    gpu_indices: tuple[int, ...] = ()
    gpu_limits: tuple[int, ...] = ()
    reserve: bool = False
    hides_gpus: bool = False
    ram_bytes: int | None = None
    gpu_source: str = "max_gpu_mb"
    ram_source: str = "max_ram_mb"
    machine_bytes: int | None = None
    is_enforced: bool = False

    def share_used(
        self, *, model: int | None = None, gpus: Sequence[int | None] = (), ram: int | None = None
    ) -> float:
        """Returns the largest share of a limit that some needs take. An unknown need takes none.

        Args:
            model: Bytes of the memory that the model lives in, which `model_bytes` limits.
            gpus: Bytes of each GPU.
            ram: Bytes of host memory.
        """
        on_gpus = zip(gpus, self.gpu_limits, strict=False)
        pairs = [(model, self.model_bytes), *on_gpus, (ram, self.ram_bytes)]
        return max((need / limit for need, limit in pairs if need and limit), default=0.0)

    def fits(
        self, *, model: int | None = None, gpus: Sequence[int | None] = (), ram: int | None = None
    ) -> bool:
        """Tells whether some needs are all within their limits. See `share_used`."""
        return self.share_used(model=model, gpus=gpus, ram=ram) <= 1

    def allows(self, result: TrialResult) -> bool:
        """Tells whether all that is known of an earlier run on this device fits."""
        if result.reason is Reason.PREDICTED:
            return self.fits(model=result.least_bytes)
        return self.fits(gpus=[result.peak_gpu_bytes], ram=result.peak_ram_bytes)

    @property
    def device(self) -> str:
        """The name under which figures are recorded, and within which they may be compared."""
        return " + ".join(dict.fromkeys(gpu.name for gpu in self.gpus)) or CPU

    @property
    def gpu_bytes(self) -> int | None:
        """The limit on the first GPU, which is the one that a model goes to by default."""
        return self.gpu_limits[0] if self.gpu_limits else None

    @property
    def model_bytes(self) -> float:
        """The most that a model can have: its limit, or failing that the whole GPU or machine."""
        whole = self.gpus[0].total_bytes if self.gpus else self.machine_bytes
        return min(whole or math.inf, (self.gpu_bytes if self.gpus else self.ram_bytes) or math.inf)

    @property
    def is_absent(self) -> bool:
        """Whether its GPU is only described, so that nothing can run under it."""
        return is_absent(self.device)

    def describe_gpu_limit(self) -> str:
        """Writes `gpu_bytes` for a message, as in "the 4096 MiB that max_gpu_mb allows"."""
        return f"the {format_size(self.gpu_bytes or 0)} that {spelled(self.gpu_source)} allows"

    def describe_ram_limit(self) -> str:
        """Writes `ram_bytes` in that way."""
        return f"the {format_size(self.ram_bytes or 0)} that {spelled(self.ram_source)} allows"

    def describe_model_limit(self) -> str:
        """Writes `model_bytes` in that way."""
        size = self.model_bytes
        if size == (self.gpu_bytes if self.gpus else self.ram_bytes):
            return self.describe_gpu_limit() if self.gpus else self.describe_ram_limit()
        if size == math.inf:
            return "the budget"
        holder = "the GPU has" if self.gpus else "the machine has"
        if self.is_absent:
            holder = f"the {self.device} has beside its CUDA context"
        return f"the {format_size(int(size))} that {holder}"

    def without_limits(self) -> Self:
        """Returns that of a run which finds out what is needed. It uses the CPU if it has to."""
        if self.is_absent:
            return type(self)(hides_gpus=True, machine_bytes=self.machine_bytes)
        return dataclasses.replace(self, gpu_limits=(), reserve=False, ram_bytes=None)

    def on_gpus(self, places: Sequence[int]) -> Self:
        """Returns the budget of a run that gets only some of the GPUs."""
        return dataclasses.replace(
            self,
            gpus=tuple(self.gpus[place] for place in places),
            gpu_indices=tuple(self.gpu_indices[place] for place in places),
            gpu_limits=tuple(self.gpu_limits[place] for place in places if self.gpu_limits),
        )

    def for_device(self, device: str | None) -> Self | None:
        """Returns the budget that applies to a result of that device; `None` if it is not here."""
        singles = (self.on_gpus([place]) for place in range(len(self.gpus)))
        return next((one for one in (self, *singles) if one.device == device), None)

    def blank_result(self) -> TrialResult:
        """Returns the result of a run under this budget of which nothing else is known yet."""
        return TrialResult(
            device=self.device, gpu_budget_bytes=self.gpu_bytes, ram_budget_bytes=self.ram_bytes
        )

"""What a run may take on one machine, and whether a need fits in that."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from memtune.core.result import CPU, Reason, TrialResult
from memtune.core.units import format_size
from memtune.meters.gpu import Gpu


@dataclass(frozen=True)
class Budget:
    """The devices, memory and time of one run. `BudgetRequest.resolve` makes it.

    Attributes:
        gpu_indices: Each GPU's place among those that ``CUDA_VISIBLE_DEVICES`` leaves visible.
        gpu_limits: The allocator's limit on each GPU, in bytes; empty for no limit.
        reserve: Whether the limit, or with none the GPU, is taken at the start and not as needed.
        autotunes: Whether the backend may try out kernels for the GPU, which takes memory.
        hides_gpus: Whether the run must stay on the CPU, though the machine may have accelerators.
        ram_argument: The argument that `ram_bytes` comes from. Without a GPU the model lives in
            host memory, so it may be ``max_gpu_mb``.
        machine_bytes: All the host memory that the machine, or its container, has.
        seconds: For how long the run may work before it fails.
        deadline: The `time.monotonic()` at which it is ended, because its search has no time left.
        threads: The run's share of the cores, if it has to share them.
    """

    gpus: tuple[Gpu, ...] = ()
    gpu_indices: tuple[int, ...] = ()
    gpu_limits: tuple[int, ...] = ()
    reserve: bool = False
    hides_gpus: bool = False
    ram_bytes: int | None = None
    ram_argument: str = "max_ram_mb"
    machine_bytes: int | None = None
    seconds: float | None = None
    deadline: float = math.inf
    threads: int | None = None
    autotunes: bool = True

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
        return self._model_limit()[0]

    def describe_model_limit(self) -> str:
        """Writes `model_bytes` for a message, as in "the 4096 MiB that max_gpu_mb allows"."""
        size, source = self._model_limit()
        return f"the {format_size(int(size))} that {source}" if size < math.inf else "the budget"

    def _model_limit(self) -> tuple[float, str]:
        if self.gpus:
            limit, argument = self.gpu_bytes, "max_gpu_mb"
            whole, holder = self.gpus[0].total_bytes or math.inf, "the GPU"
        else:
            limit, argument = self.ram_bytes, self.ram_argument
            whole, holder = self.machine_bytes or math.inf, "the machine"
        if limit and limit <= whole:
            return limit, f"{argument} allows"
        if self.gpus and not self.gpus[0].uuid:
            return whole, f"the {self.device} has beside its CUDA context"
        return whole, f"{holder} has"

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

"""From the budget that the user asked for to the `Budget` on this machine."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from memtune.backends.base import Backend
from memtune.budget.known_gpus import KNOWN_GPUS
from memtune.budget.limits import Budget
from memtune.core.arguments import is_whole, parse_choice
from memtune.core.units import MIB, Size, format_size, parse_size
from memtune.errors import ArgumentError, DeviceError
from memtune.meters import devices as visibility
from memtune.meters import nvml
from memtune.meters.gpu import Gpu
from memtune.meters.machine import Machine


@dataclass(frozen=True)
class BudgetRequest:
    """The user's limits, checked but not yet applied to any machine."""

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

    def resolve(self, backend: Backend | None) -> Budget:
        """Finds the GPUs, and turns shares into bytes. The backend is not started.

        Args:
            backend: `None` if it is not known yet.

        Raises:
            ArgumentError: If `gpus` names a GPU that is not visible, or nothing can be reserved.
            DeviceError: If a budget is a share of a GPU whose size the driver does not tell.
        """
        if self.reserve and backend and not backend.can_reserve:
            raise ArgumentError(
                f'allocation="reserve" is not possible on {backend.title}, whose limit sets '
                'nothing aside. Use allocation="growth": max_gpu_mb still holds.'
            )
        visible = [] if self.gpus == () else visibility.visible_gpus()
        indices = self._choose(visible, backend.visible_gpus() if backend else None)
        gpus = tuple(visible[index] for index in indices)
        host_sizes = {"max_ram_mb": self.max_ram, "max_gpu_mb": None if gpus else self.max_gpu}
        total = Machine().total_bytes
        budgets = [(size.bytes_of(total), name) for name, size in host_sizes.items() if size]
        ram_bytes, ram_argument = min(budgets) if budgets else (None, "max_ram_mb")
        limits = tuple(_limit(self.max_gpu, gpu) for gpu in gpus) if self.max_gpu else ()
        are_hidden = not gpus and (self.gpus == () or bool(visible or nvml.list_gpus()))
        return Budget(
            gpus,
            indices,
            limits,
            reserve=self.reserve and bool(gpus),
            hides_gpus=are_hidden,
            ram_bytes=ram_bytes,
            ram_argument=ram_argument,
            machine_bytes=total,
            seconds=self.seconds,
        )

    def for_absent_gpu(self, device: str) -> Budget:
        """Returns the budget of a GPU that this machine does not have.

        Raises:
            ArgumentError: If its size is unknown, or `max_gpu` is more than that.
        """
        known = KNOWN_GPUS.get(device)
        if not known and (self.max_gpu is None or self.max_gpu.is_percent):
            raise ArgumentError(
                'There is no GPU here, so device="gpu" needs max_gpu_mb in MiB. Or name the GPU, '
                'as in device="T4".'
            )
        limit = self.max_gpu.bytes_of(known.total_bytes if known else 0) if self.max_gpu else 0
        if known and limit > known.total_bytes:
            raise ArgumentError(
                f"max_gpu_mb is {format_size(limit)}, but the {device} offers only "
                f"{format_size(known.total_bytes)}. Lower it, or leave it out to use the whole GPU."
            )
        gpu = Gpu("", device, known.room_bytes if known else None)
        ram_bytes = self.max_ram.bytes_of(Machine().total_bytes) if self.max_ram else None
        return Budget((gpu,), (0,), (limit,) if limit else (), ram_bytes=ram_bytes)

    def _choose(self, visible: list[Gpu], left_visible: list[int] | None) -> tuple[int, ...]:
        allowed = [i for i in range(len(visible)) if left_visible is None or i in left_visible]
        if self.gpus is None:
            return tuple(allowed)
        chosen = []
        for name in self.gpus:
            gpu = visibility.find_gpu(name, visible)
            if gpu is None or visible.index(gpu) not in allowed:
                choices = ", ".join(f"{i} ({visible[i].name}, {visible[i].uuid})" for i in allowed)
                raise ArgumentError(
                    f"gpus names {name!r}, which is not among the GPUs that CUDA_VISIBLE_DEVICES "
                    f"and set_visible_devices leave visible: {choices or 'none'}. "
                    "Name one of those, or leave gpus out."
                )
            chosen.append(visible.index(gpu))
        return tuple(dict.fromkeys(chosen))


def _limit(size: Size, gpu: Gpu) -> int:
    if size.is_percent and gpu.total_bytes is None:
        raise DeviceError(
            f"max_gpu_mb is a share of the GPU, but the driver does not tell the size of "
            f"{gpu.name}. Give max_gpu_mb in MiB."
        )
    return max(MIB, size.bytes_of(gpu.total_bytes or 0) // MIB * MIB)


def _parse_gpus(value: object) -> tuple[int | str, ...] | None:
    if value is None:
        return None
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        names = list(value)
        if all(_is_uuid(name) or (is_whole(name) and name >= 0) for name in names):
            return tuple(name if isinstance(name, str) else int(name) for name in names)
    raise ArgumentError(
        'gpus takes a list of GPU indices or UUIDs, such as [0] or ["GPU-8f6d"], or [] for the '
        f"CPU; got {value!r}."
    )


def _is_uuid(value: object) -> bool:
    return isinstance(value, str) and value.startswith(("GPU-", "MIG-"))

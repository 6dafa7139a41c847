"""From the limits that the user asked for to the `Budget` on this machine."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol, Self

from memtune.budget.known_gpus import ANY_GPU, KNOWN_GPUS, is_absent, parse_device
from memtune.budget.limits import Budget
from memtune.core.arguments import is_whole, parse_choice
from memtune.core.spelling import spelled
from memtune.core.units import MIB, Size, format_size, parse_size
from memtune.errors import ArgumentError, DeviceError
from memtune.meters import devices, host, nvml
from memtune.meters.gpu import Gpu
from memtune.meters.machine import Machine

_enforced: list[Budget] = []
_ram_ends: list[int] = []  # For each watchdog, this process's RAM at which the limit is reached.


def enforce_for_good(budget: Budget) -> None:
    """Notes that this process's allocator has been given a budget's limits."""
    _enforced.append(dataclasses.replace(budget, ram_bytes=None))


@contextlib.contextmanager
def enforced(budget: Budget) -> Iterator[None]:
    """Covers the time in which a watchdog holds this process to a budget."""
    ends = [_ram_held() + budget.ram_bytes] if budget.ram_bytes else []
    _enforced.append(budget)
    _ram_ends.extend(ends)
    try:
        yield
    finally:
        _enforced.remove(budget)
        del _ram_ends[len(_ram_ends) - len(ends) :]


def ram_left() -> float:
    """Returns how much more RAM this process may take before a watchdog stops it."""
    return min(_ram_ends, default=math.inf) - _ram_held()


def _ram_held() -> int:
    reading = host.read_process(os.getpid())
    return reading.anonymous if reading else 0


class Allocator(Protocol):
    """What a budget depends on of a backend. See `Backend`."""

    title: str
    can_reserve: bool

    def has_started(self) -> bool: ...

    def visible_gpus(self) -> list[int] | None: ...

    def gpu_limits(self) -> list[int | None]: ...


@dataclass(frozen=True)
class BudgetRequest:
    """The user's limits, checked but not yet applied to any machine."""

    max_gpu: Size | None = None
    max_ram: Size | None = None
    reserve: bool = False
    gpus: tuple[int | str, ...] | None = None
    device: str | None = None

    @classmethod
    def parse(
        cls,
        *,
        max_gpu_mb: object = None,
        max_ram_mb: object = None,
        allocation: object = "growth",
        gpus: object = None,
        device: object = None,
    ) -> Self:
        """Checks the arguments of the same names.

        Raises:
            ArgumentError: Naming the argument and what it takes.
        """
        max_gpu = parse_size("max_gpu_mb", max_gpu_mb)
        reserve = parse_choice("allocation", allocation, ("growth", "reserve")) == "reserve"
        if reserve and max_gpu is None:
            reserving, growth, limit = _spellings()
            raise ArgumentError(
                f"{reserving} takes the whole of {limit} at the start, so it needs one. Set "
                f"{limit}, or use {growth}."
            )
        if device is not None and gpus is not None:
            raise ArgumentError("device and gpus both say where the model runs. Pass only one.")
        max_ram = parse_size("max_ram_mb", max_ram_mb)
        return cls(max_gpu, max_ram, reserve, _parse_gpus(gpus), parse_device(device))

    def resolve(self, backend: Allocator | None, in_this_process: bool = False) -> Budget:
        """Finds the GPUs, and turns shares into bytes.

        Args:
            backend: `None` if it is not known yet. It is not started.
            in_this_process: Whether it is for work here, so that the limits in force apply too.

        Raises:
            ArgumentError: If `gpus` names a GPU that is not visible, nothing can be reserved, or a
                GPU that is named has less than the limit.
            DeviceError: If a budget is a share of a GPU whose size the driver does not tell.
        """
        if self.reserve and backend and not backend.can_reserve:
            reserving, growth, limit = _spellings()
            raise ArgumentError(
                f"{reserving} is not possible on {backend.title}, whose limit sets nothing aside. "
                f"Use {growth}: {limit} still holds."
            )
        avoids_gpus = self.gpus == () or self.device not in (None, ANY_GPU)
        visible = [] if avoids_gpus else devices.visible_gpus()
        indices = self._choose(visible, backend.visible_gpus() if backend else None)
        gpus = tuple(visible[index] for index in indices)
        if not gpus and self.device and is_absent(self.device):
            known = KNOWN_GPUS.get(self.device)
            gpus, indices = (Gpu("", self.device, known.room_bytes if known else None),), (0,)
        total = Machine().total_bytes
        on_host = {"max_ram_mb": self.max_ram, "max_gpu_mb": None if gpus else self.max_gpu}
        host_limits = ((size.bytes_of(total), name) for name, size in on_host.items() if size)
        ram_bytes, ram_source = min(host_limits, default=(None, "max_ram_mb"))
        budget = Budget(
            gpus,
            indices,
            tuple(_limit(self.max_gpu, gpu) for gpu in gpus) if self.max_gpu else (),
            reserve=self.reserve and bool(gpus),
            hides_gpus=not gpus and (avoids_gpus or bool(visible or nvml.list_gpus())),
            ram_bytes=ram_bytes,
            ram_source=ram_source,
            machine_bytes=total,
        )
        if in_this_process and backend and not budget.is_absent:
            return _within_limits_in_force(budget, backend)
        return budget

    def _choose(self, visible: list[Gpu], left_visible: list[int] | None) -> tuple[int, ...]:
        allowed = [i for i in range(len(visible)) if left_visible is None or i in left_visible]
        if self.gpus is None:
            return tuple(allowed)
        chosen = []
        for name in self.gpus:
            gpu = devices.find_gpu(name, visible)
            if gpu is None or visible.index(gpu) not in allowed:
                choices = ", ".join(f"{i} ({visible[i].name}, {visible[i].uuid})" for i in allowed)
                raise ArgumentError(
                    f"gpus names {name!r}, which is not among the GPUs that CUDA_VISIBLE_DEVICES "
                    f"and set_visible_devices leave visible: {choices or 'none'}. "
                    "Name one of those, or leave gpus out."
                )
            chosen.append(visible.index(gpu))
        return tuple(dict.fromkeys(chosen))


def _spellings() -> Iterator[str]:
    return map(spelled, ('allocation="reserve"', 'allocation="growth"', "max_gpu_mb"))


def _limit(size: Size, gpu: Gpu) -> int:
    known, name = KNOWN_GPUS.get(gpu.name), spelled("max_gpu_mb")
    total = known.total_bytes if known else gpu.total_bytes
    if size.is_percent and total is None:
        error = ArgumentError if is_absent(gpu.name) else DeviceError
        raise error(f"{name} is a share of a GPU whose size is unknown. Give {name} in MiB.")
    limit = max(MIB, size.bytes_of(total or 0) // MIB * MIB)
    if known and limit > known.total_bytes:
        raise ArgumentError(
            f"{name} is {format_size(limit)}, but the {gpu.name} offers only "
            f"{format_size(known.total_bytes)}. Lower it, or leave it out to use the whole GPU."
        )
    return limit


def _within_limits_in_force(asked: Budget, backend: Allocator) -> Budget:
    """Lowers each limit to those that are enforced, and to what the allocator may take."""
    budget, on_gpu = asked, [(outer.gpu_bytes, outer.gpu_source) for outer in _enforced]
    if asked.gpus and backend.has_started():  # A model goes to the first GPU.
        on_gpu += [(limit, f"{backend.title}'s allocator") for limit in backend.gpu_limits()[:1]]
    for limit, source in on_gpu:
        if limit and budget.gpus and limit < budget.model_bytes:
            limits = (limit,) * len(budget.gpus)
            budget = dataclasses.replace(budget, gpu_limits=limits, gpu_source=source)
    for outer in _enforced:
        if (limit := outer.ram_bytes) and limit < (budget.ram_bytes or math.inf):
            budget = dataclasses.replace(budget, ram_bytes=limit, ram_source=outer.ram_source)
    pairs = (asked.gpu_bytes, budget.gpu_bytes), (asked.ram_bytes, budget.ram_bytes)
    has_own_limit = any(own and own == now for own, now in pairs)
    return dataclasses.replace(budget, is_enforced=budget != asked and not has_own_limit)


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

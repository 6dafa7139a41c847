"""Reads how much RAM is left on the machine, or in the container that this process is in."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

from memtune.core.units import MIB
from memtune.meters.procfs import read_fields, read_text


@dataclass(frozen=True)
class _Layout:
    """The names that one version of cgroups uses."""

    limit: str
    usage: str
    reclaimable: tuple[str, ...]
    events: str


_V1 = _Layout(
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
    "memory.oom_control",
)
_V2 = _Layout("memory.max", "memory.current", ("inactive_file", "active_file"), "memory.events")


@dataclass(frozen=True)
class _Cgroup:
    path: Path
    layout: _Layout

    def number(self, name: str) -> int | None:
        text = read_text(str(self.path / name)).strip()
        return int(text) if text.isdigit() else None

    def used_bytes(self) -> int:
        statistics = read_fields(str(self.path / "memory.stat"))
        cache = sum(statistics.get(name, 0) for name in self.layout.reclaimable)
        return (self.number(self.layout.usage) or 0) - cache


class Machine:
    """The host memory that this process may use: the machine's, or its container's if less.

    Args:
        proc: This process's folder in procfs.

    Attributes:
        total_bytes: All of that memory, used or not.
    """

    def __init__(self, proc: str = "/proc/self") -> None:
        physical: int = psutil.virtual_memory().total
        self._cgroups = _find_cgroups(proc)
        limits = ((group, group.number(group.layout.limit)) for group in self._cgroups)
        self._limits = [(group, limit) for group, limit in limits if limit and limit < physical]
        self.total_bytes = min([physical, *(limit for _, limit in self._limits)])

    @property
    def spare_bytes(self) -> int:
        """What trials must leave free, for the machine's other work."""
        return min(max(self.total_bytes // 25, 192 * MIB), 1024 * MIB)

    def free_bytes(self) -> int:
        """Returns what can still be taken without swapping or a kill by the kernel."""
        available: int = psutil.virtual_memory().available
        unused = (limit - group.used_bytes() for group, limit in self._limits)
        return max(0, min([available, *unused]))

    def kernel_kills(self) -> int:
        """Counts the processes that the kernel has killed here because memory ran out."""
        paths = [str(group.path / group.layout.events) for group in self._cgroups]
        for path in [*paths, "/proc/vmstat"]:
            if (kills := read_fields(path).get("oom_kill")) is not None:
                return kills
        return 0


def usable_cores() -> int:
    """Returns the cores that this process may use, by its affinity and its container's quota."""
    import joblib

    cores: int = joblib.cpu_count()
    return cores


def _find_cgroups(proc: str) -> list[_Cgroup]:
    """Returns the process's memory cgroup and its ancestors, any of which may set a limit."""
    memberships = {}
    for line in read_text(f"{proc}/cgroup").decode().splitlines():
        _, controllers, path = line.split(":", 2)
        if "memory" in controllers.split(","):
            memberships[_V1] = PurePosixPath(path)
        elif not controllers:
            memberships[_V2] = PurePosixPath(path)
    if not memberships:
        return []
    layout = _V1 if _V1 in memberships else _V2
    for mount in Path(proc, "mountinfo").read_text(errors="replace").splitlines():
        location, _, description = mount.partition(" - ")
        kind, *_, options = description.split()
        is_v1 = kind == "cgroup" and "memory" in options.split(",")
        if is_v1 if layout is _V1 else kind == "cgroup2":
            root, mount_point = location.split()[3:5]
            own = memberships[layout]
            inside = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
            return [_Cgroup(Path(mount_point, part), layout) for part in (inside, *inside.parents)]
    return []

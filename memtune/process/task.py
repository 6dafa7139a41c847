"""A call to make under a budget."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from memtune.budget.limits import Budget
from memtune.core.clock import TimeLimit
from memtune.core.timeline import Reading
from memtune.process.folder import Folder


@dataclass(frozen=True)
class Place:
    """Where a task runs, and under which limits.

    Attributes:
        threads: Its share of the cores, if it has to share them.
        autotunes: Whether the backend may try out kernels for the GPU, which takes memory.
        folder: On another machine, what stands in for the task's own `folder`.
        read: Measures the task, from inside it.
        autotuning_folder: Where the runs of one search share their autotuning results.
    """

    budget: Budget
    time: TimeLimit = field(default_factory=TimeLimit)
    threads: int | None = None
    autotunes: bool = True
    folder: str | None = None
    read: Callable[[], Reading] = Reading
    autotuning_folder: str | None = None


@dataclass(frozen=True)
class Task:
    """A call to make under a budget.

    Attributes:
        arguments: By keyword. Their names are used to point at anything that cannot be sent.
        substitutes: Objects, by `id`, that another process gets something else in place of.
        wants_place: Whether the function also takes its `Place`, as `place`.
        folder: Where it writes its files. From another machine, they are brought there.
        name: What sets its random numbers apart from another task's, where they cannot follow on.
        is_parallel: Whether other tasks may run meanwhile.
        is_probe: Whether it only asks a question, and so leaves the caller's generators alone.
        is_trial: Whether it stands for code that keras-tuner would run in the caller's process.
        is_timed: Whether it times something, and so needs all the cores and not a share of them.
    """

    function: Callable[..., Any]
    arguments: Mapping[str, Any]
    substitutes: Mapping[int, object] = field(default_factory=dict)
    wants_place: bool = False
    folder: Folder | None = None
    name: str = ""
    is_parallel: bool = False
    is_probe: bool = False
    is_trial: bool = False
    is_timed: bool = False

    @property
    def returns_changes(self) -> bool:
        """Whether what it does to the caller's plain data comes back."""
        return self.is_trial and not (self.is_parallel or self.is_probe)

    def call(self, place: Place) -> Any:
        """Makes the call."""
        return self.function(**self.arguments, **{"place": place} if self.wants_place else {})

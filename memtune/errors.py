"""The errors that memtune raises."""

from typing import Any


class MemtuneError(Exception):
    """The base of every error that memtune raises."""


class BudgetError(MemtuneError):
    """Nothing fits the budget, or the budget cannot be met on this machine."""


class NoPlanError(BudgetError):
    """No way to run a step fits. `estimate` is that of the leanest."""

    def __init__(self, message: str, estimate: Any = None) -> None:
        super().__init__(message)
        self.estimate = estimate


class ArgumentError(MemtuneError, ValueError):
    """An argument has a value that memtune cannot use."""


class UnreportedObjective(ArgumentError):
    """An `Objective` that is named like a deployment cost is no metric of the user's."""

    def __init__(self, names: list[str]) -> None:
        super().__init__(
            f"The trial reported no metric named {names[0]}. For memtune's own figure, give this "
            f'objective as plain text: "{names[0]}".'
        )
        self.names = names


class TimeLimitError(MemtuneError, TimeoutError):
    """A function was stopped at its time limit."""


class DeviceError(MemtuneError):
    """A GPU is visible, but trials cannot use it as asked."""


class ProjectError(MemtuneError):
    """A project directory cannot be read or written."""


class ReloadError(ProjectError, RuntimeError):
    """A project lacks some of an oracle's state. keras-tuner raises a `RuntimeError` for that."""


class MissingFileError(MemtuneError, FileNotFoundError):
    """A trial's model cannot be loaded, because one of its files does not exist."""


class TransferError(MemtuneError):
    """An object cannot be sent from the caller's process to a trial's."""

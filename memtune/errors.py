"""The errors that memtune raises."""


class MemtuneError(Exception):
    """The base of every error that memtune raises."""


class BudgetError(MemtuneError):
    """Nothing fits the budget, or the budget cannot be met on this machine."""


class ArgumentError(MemtuneError, ValueError):
    """An argument has a value that memtune cannot use."""


class TimeLimitError(MemtuneError, TimeoutError):
    """A function was stopped at its time limit."""


class DeviceError(MemtuneError):
    """A GPU is visible, but trials cannot use it as asked."""


class ProjectError(MemtuneError):
    """A project directory cannot be read or written."""


class TransferError(MemtuneError):
    """An object cannot cross from the caller's process to a trial's."""

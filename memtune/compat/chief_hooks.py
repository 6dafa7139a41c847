"""The loop in which keras-tuner's chief waits for its workers."""

import contextlib
import pkgutil
import time
import types
from collections.abc import Callable, Iterator

from memtune.compat.features import Feature
from memtune.core.patching import patched

_CHIEF = "keras_tuner.src.distribute.oracle_chief"
_LONGEST_SLEEP = 1.0

WAITING = Feature(
    "end a chief's search at its time limit",
    (f"{_CHIEF}:time", f"{_CHIEF}:exit_chief"),
    "It ends up to 20 s after its last worker, and never if no worker comes.",
)


class _TimeIsUp(Exception):
    pass


@contextlib.contextmanager
def ending_on_time(oracle: object, is_late: Callable[[], bool]) -> Iterator[None]:
    """Has the chief leave as soon as its workers have, or once it is late and has none."""
    if not WAITING.is_available():
        yield
        return
    chief = pkgutil.resolve_name(_CHIEF)

    def sleep(seconds: float) -> None:
        is_over = is_late() and chief.exit_chief(oracle)
        time.sleep(min(seconds, _LONGEST_SLEEP))  # The last answer may still be on its way.
        if is_over and chief.exit_chief(oracle):
            raise _TimeIsUp

    with contextlib.suppress(_TimeIsUp), patched(chief, "time", types.SimpleNamespace(sleep=sleep)):
        yield

"""The loop in which keras-tuner's chief waits for its workers."""

import contextlib
import time
import types
from collections.abc import Callable, Iterator

from memtune.core.patching import patched

_LONGEST_SLEEP = 1.0


class _TimeIsUp(Exception):
    pass


@contextlib.contextmanager
def ending_on_time(oracle: object, is_late: Callable[[], bool]) -> Iterator[None]:
    """Has the chief leave as soon as its workers have, or once it is late and has none."""
    from keras_tuner.src.distribute import oracle_chief as chief  # It imports gRPC.

    def sleep(seconds: float) -> None:
        is_over = is_late() and chief.exit_chief(oracle)
        time.sleep(min(seconds, _LONGEST_SLEEP))  # The last answer may still be on its way.
        if is_over and chief.exit_chief(oracle):
            raise _TimeIsUp

    with contextlib.suppress(_TimeIsUp), patched(chief, "time", types.SimpleNamespace(sleep=sleep)):
        yield

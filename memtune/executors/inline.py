"""Running each task in the caller's own process, cleaned in between.

Nothing can be killed here. The watchdog only takes note, and the task is stopped the next time
that Keras passes between two batches.
"""

import contextlib
import os
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import keras

from memtune.backends import cleanup
from memtune.backends.base import Backend
from memtune.compat import keras_state
from memtune.core.budget import Budget
from memtune.core.patching import patched
from memtune.executors import diagnosis
from memtune.executors.base import Run
from memtune.executors.diagnosis import Evidence, Outcome, Report
from memtune.meters import host
from memtune.meters.nesting import GpuPeaks
from memtune.process.plain import Failure
from memtune.process.task import Place, Task
from memtune.process.watchdog import Watchdog

_PAUSES = ("on_train_begin", "on_train_batch_end", "on_test_batch_end", "on_predict_batch_end")


class _Stop(BaseException):
    """Unwinds a task that broke a limit. As with Ctrl-C, `except Exception` does not catch it."""


class InlineRunner:
    """Runs tasks one after another in this process. It has the interface of `ProcessRunner`."""

    in_caller = True

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def close(self) -> None:
        """Lets the garbage collector see everything again."""
        cleanup.unfreeze()

    def check(self, task: Task) -> None:
        """Accepts every task, since none has to be sent."""

    def start(self, task: Task, budget: Budget, label: str | None = None) -> Run:
        """Runs one of a search's tasks to its end."""
        self._backend.start_in_caller(budget)
        cleanup.freeze(self._backend)
        run = Run()
        run.outcome = self.run(task, budget)
        return run

    def serve(self) -> None:
        """Has no process to wait for."""
        time.sleep(0.001)

    def run(self, task: Task, budget: Budget) -> Outcome:
        """Runs a task. An exception in it is an outcome and not an error."""
        self._backend.start_in_caller(budget)
        cleanup.clean(self._backend)
        host.reset_high_water()
        peaks = GpuPeaks(self._backend)

        def is_over_cap() -> bool:
            return not budget.fits(gpus=peaks.at_least())

        def stop_if_over() -> None:
            if watchdog.breach or is_over_cap():
                raise _Stop

        value, error, failure = None, None, None
        watchdog = Watchdog(host.HostMeter(os.getpid()), budget)
        try:
            with (
                keras_state.preserved(),
                self._backend.arrays_on_host(),
                _between_batches(stop_if_over),
            ):
                value = task.call(Place(budget))
        except _Stop:
            pass
        except Exception as raised:
            error, failure = raised, Failure.of(raised)
            traceback.clear_frames(raised.__traceback__)  # They hold the model.
        finally:
            usage = watchdog.finish()
        gpu_peaks = peaks.at_least() if is_over_cap() else peaks.exactly()
        evidence = Evidence(Report(value, failure, gpu_peaks if budget.gpus else ()), usage)
        cleanup.clean(self._backend)
        return diagnosis.judge(budget, evidence, error)


@contextlib.contextmanager
def _between_batches(check: Callable[[], None]) -> Iterator[None]:
    """Calls `check` in every `fit`, `evaluate` and `predict`, whoever chose their callbacks."""

    def checking(hook: Callable[..., None]) -> Callable[..., None]:
        def checked(*args: Any, **kwargs: Any) -> None:
            check()
            hook(*args, **kwargs)

        return checked

    owner = keras.callbacks.CallbackList
    with contextlib.ExitStack() as stack:
        for name in _PAUSES:
            stack.enter_context(patched(owner, name, checking(getattr(owner, name))))
        yield

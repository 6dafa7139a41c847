"""Running each task in the caller's own process, cleaned in between.

Nothing can be killed here. The watchdog only takes note, and the task is stopped the next time
that Keras passes between two batches.
"""

import contextlib
import gc
import os
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import keras

from memtune.backends import keras_state
from memtune.backends.base import Backend
from memtune.isolation import verdict
from memtune.isolation.limits import Limits
from memtune.isolation.payload import Task
from memtune.isolation.plain import Failure
from memtune.isolation.run import Place, Run
from memtune.isolation.verdict import Evidence, Outcome, Report
from memtune.isolation.watchdog import Watchdog
from memtune.meters import heap, host
from memtune.meters.nesting import GpuPeaks
from memtune.patching import patched

_PAUSES = ("on_train_begin", "on_train_batch_end", "on_test_batch_end", "on_predict_batch_end")

_is_frozen = False


class _Stop(BaseException):
    """Unwinds a task that broke a limit. As with Ctrl-C, `except Exception` does not catch it."""


class InlineRunner:
    """Runs tasks one after another in this process. It has the interface of `ProcessRunner`."""

    in_caller = True

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def close(self) -> None:
        """Lets the garbage collector see everything again."""
        unfreeze()

    def check(self, task: Task) -> None:
        """Accepts every task, since none has to travel."""

    def start(self, task: Task, limits: Limits, label: str | None = None) -> Run:
        """Runs one of a search's tasks to its end."""
        self._backend.start_in_caller(limits.gpus)
        _freeze(self._backend)
        run = Run()
        run.outcome = self.run(task, limits)
        return run

    def serve(self) -> None:
        """Has no process to wait for."""
        time.sleep(0.001)

    def run(self, task: Task, limits: Limits) -> Outcome:
        """Runs a task. An exception in it is an outcome and not an error."""
        self._backend.start_in_caller(limits.gpus)
        clean(self._backend)
        host.reset_high_water()
        peaks = GpuPeaks(self._backend)

        def is_over_cap() -> bool:
            return verdict.is_over_cap(limits, peaks.at_least())

        def stop_if_over() -> None:
            if watchdog.breach or is_over_cap():
                raise _Stop

        value, error, failure = None, None, None
        watchdog = Watchdog(host.HostMeter(os.getpid()), limits)
        try:
            with (
                keras_state.preserved(),
                self._backend.arrays_on_host(),
                _between_batches(stop_if_over),
            ):
                value = task.call(Place(limits))
        except _Stop:
            pass
        except Exception as raised:
            error, failure = raised, Failure.of(raised)
            traceback.clear_frames(raised.__traceback__)  # They hold the model.
        finally:
            usage = watchdog.finish()
        gpu_peaks = peaks.at_least() if is_over_cap() else peaks.exactly()
        evidence = Evidence(Report(value, failure, gpu_peaks if limits.gpus.cards else ()), usage)
        clean(self._backend)
        return verdict.judge(limits, evidence, error)


def _freeze(backend: Backend) -> None:
    """Keeps the garbage collector off all that exists now, unless the user has done so.

    A trial collects four times, and a walk over all that Keras has imported takes about 0.3 s.
    """
    global _is_frozen
    if not gc.get_freeze_count():
        clean(backend)
        gc.freeze()
        _is_frozen = True


def unfreeze() -> None:
    """Undoes what an inline search has frozen. Its next trial freezes anew."""
    global _is_frozen
    if _is_frozen:
        gc.unfreeze()
        _is_frozen = False


def clean(backend: Backend) -> None:
    """Frees all that a process can without ending, and keeps Keras's settings."""
    keras_state.clear_session()
    backend.drop_caches()
    heap.trim()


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

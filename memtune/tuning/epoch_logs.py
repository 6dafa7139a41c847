"""Hearing of each epoch of a trial, whether it is run by `fit` or by the user's own loop."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import keras_tuner
import numpy as np

from memtune.compat import keras_fit, trial_hooks
from memtune.errors import TransferError
from memtune.process import plain
from memtune.process.channel import Handle


@contextlib.contextmanager
def reporting(tuner: keras_tuner.Tuner, caller: Handle) -> Iterator[None]:
    """Sends the caller each epoch's logs as it ends, so that a trial that is killed loses none."""
    reporter = _Reporter(caller)

    # This comes after the user's callbacks and before the checkpoint, which may be over budget.
    def in_tuner(hook: Any, trial: Any, model: Any, epoch: int, logs: Any = None) -> Any:
        try:
            return hook(trial, model, epoch, logs=logs)
        finally:
            reporter.report(model, epoch, logs)

    with (
        trial_hooks.around_epoch_end(tuner, in_tuner),
        keras_fit.after_epoch(reporter.report),  # For a `fit` without keras-tuner's callbacks.
        trial_hooks.around_execution(tuner, reporter.execute),
    ):
        yield


class _Reporter:
    """An execution is a call of the hypermodel's `fit`, or else one model that is trained."""

    def __init__(self, caller: Handle) -> None:
        self._caller = caller
        self._executions = 0
        self._current: int | None = None
        self._of_model: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._last: tuple[Any, int] | None = None

    def _begin(self) -> int:
        self._executions += 1
        return self._executions - 1

    def execute(self, fit: Any, /, *args: Any, **kwargs: Any) -> Any:
        outer, self._current = self._current, self._begin()
        try:
            results = fit(*args, **kwargs)
        finally:
            self._current = outer
        self._caller.call("end_execution")
        return results

    def report(self, model: Any, epoch: int, logs: Mapping[str, Any] | None) -> None:
        if self._last and self._last[0] is logs and self._last[1] == epoch:  # Both hooks saw it.
            return
        self._last = logs, epoch
        execution = self._current
        if execution is None:
            owner = self if model is None else model
            if owner not in self._of_model:
                self._of_model[owner] = self._begin()
            execution = self._of_model[owner]
        values = {str(name): _as_json(value) for name, value in (logs or {}).items()}
        with contextlib.suppress(TransferError):  # This is a process that the trial has started.
            self._caller.call("end_epoch", execution, int(epoch), values)


def _as_json(value: Any) -> Any:
    if plain.is_tensor(value) or isinstance(value, keras.Variable):
        value = keras.ops.convert_to_numpy(value)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    return value if isinstance(value, bool | int | float | str | None) else str(value)

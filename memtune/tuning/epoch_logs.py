"""Hearing of each epoch of a trial, whether it is run by `fit` or by the user's own loop."""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import keras_tuner
import numpy as np

from memtune.core.patching import patched
from memtune.errors import TransferError
from memtune.process import plain
from memtune.process.channel import Handle


@contextlib.contextmanager
def reporting(tuner: keras_tuner.Tuner, desk: Handle) -> Iterator[None]:
    """Sends the caller each epoch's logs as it ends, so that a trial that is killed loses none."""
    reporter = _Reporter(desk)
    tuners_hook, lists_hook = tuner.on_epoch_end, keras.callbacks.CallbackList.on_epoch_end

    # This comes after the user's callbacks and before the checkpoint, which may be over budget.
    def in_tuner(trial: Any, model: Any, epoch: int, logs: Any = None) -> Any:
        try:
            return tuners_hook(trial, model, epoch, logs=logs)
        finally:
            reporter.report(model, epoch, logs)

    # This serves a `fit` that is not given keras-tuner's callbacks.
    def in_list(callbacks: Any, epoch: int, logs: Any = None) -> None:
        shared: list[Any] = []  # Keras gives its callbacks a copy, which they may add to.
        first = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: shared.append(logs))
        try:
            with patched(callbacks, "callbacks", [first, *callbacks.callbacks]):
                lists_hook(callbacks, epoch, logs)
        finally:
            for seen in shared:
                reporter.report(callbacks.model, epoch, seen)

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(patched(tuner, "on_epoch_end", in_tuner))
        hooks.enter_context(patched(keras.callbacks.CallbackList, "on_epoch_end", in_list))
        if tuner.hypermodel is not None:
            fit = functools.partial(reporter.execute, tuner.hypermodel.fit)
            functools.update_wrapper(fit, tuner.hypermodel.fit)
            hooks.enter_context(patched(tuner.hypermodel, "fit", fit))
        yield


class _Reporter:
    """An execution is a call of the hypermodel's `fit`, or else one model that is trained."""

    def __init__(self, desk: Handle) -> None:
        self._desk = desk
        self._executions = 0
        self._current: int | None = None
        self._of_model: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._last: tuple[Any, int] | None = None

    def _begin(self) -> int:
        self._executions += 1
        return self._executions - 1

    def execute(self, fit: Any, /, *args: Any, **kwargs: Any) -> Any:
        with patched(self, "_current", self._begin()):
            results = fit(*args, **kwargs)
        self._desk.call("end_execution")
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
            self._desk.call("end_epoch", execution, int(epoch), values)


def _as_json(value: Any) -> Any:
    if plain.is_tensor(value) or isinstance(value, keras.Variable):
        value = keras.ops.convert_to_numpy(value)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    return value if isinstance(value, bool | int | float | str | None) else str(value)

"""A trial that ends as soon as its peak is predicted."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import keras_tuner
from keras_tuner.engine.trial import Trial

from memtune import backends
from memtune.compat import keras_fit, tuner_files
from memtune.compat.keras_fit import Call
from memtune.estimation.checks import CUSTOM_LOOP, MemoryChecks
from memtune.estimation.result import Estimate
from memtune.process.channel import Handle
from memtune.process.task import Place
from memtune.trial import reports


class _Previewed(BaseException):
    """Unwinds the user's code. As with Ctrl-C, `except Exception` does not catch it."""


def run(
    tuner: keras_tuner.Tuner,
    trial: Trial,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    caller: Handle,
    place: Place,
) -> bool:
    """Runs a trial until it is about to take its first step. Tells whether it ran to its end."""
    is_known = is_in_fit = False

    def judge(estimate: Estimate) -> Any:
        nonlocal is_known
        is_known = True
        return caller.call("judge", place.budget, estimate)

    def stop_if_known() -> None:
        if is_known:
            raise _Previewed

    def stop_custom_loop() -> None:
        if not is_in_fit:
            judge(Estimate(place.budget.device, reason=CUSTOM_LOOP))
            raise _Previewed

    @contextlib.contextmanager
    def on_fit(call: Call) -> Iterator[None]:
        """Callbacks open files, start loggers and announce an epoch before the first step."""
        nonlocal is_in_fit
        given = keras.tree.flatten(call.given.get("callbacks"))
        savers = [one for one in given if isinstance(one, tuner_files.SAVERS)]
        call.set(callbacks=savers, verbose=0, **_validating_at_once(call.given))
        is_in_fit = True
        try:
            yield
        finally:
            is_in_fit = False

    checks = MemoryChecks(
        backends.current(), place.budget, judge, tuner_files.SAVERS, stop_if_known
    )
    with (
        contextlib.suppress(_Previewed),
        reports.declaring(trial.hyperparameters, caller),
        checks.guarding(),
        keras_fit.listening(on_fit),
        keras_fit.before_weight_update(stop_custom_loop),
        reports.counting_parameters(tuner, caller),
    ):
        tuner.run_trial(trial, *args, **kwargs)
        return True
    return False


def _validating_at_once(given: dict[str, Any]) -> dict[str, Any]:
    """Returns the keywords of `fit` with which its validation step is checked before any training.

    A real trial does not read a dataset's first batch early, since that could change the dataset.
    """
    kwargs = {"validation_freq": 1}
    data = given.get("validation_data")
    if data is None or isinstance(data, tuple | list | dict) or hasattr(data, "shape"):
        return kwargs
    batch = data[0] if isinstance(data, keras.utils.PyDataset) else next(iter(data))
    rows = keras.tree.flatten(batch)[0].shape[0]
    if not isinstance(batch, tuple | list):
        batch = (batch,)
    first = {"validation_data": tuple(batch), "validation_batch_size": rows}
    return {**kwargs, **first, "validation_steps": None}

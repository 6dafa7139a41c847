"""What any run of the user's code tells its `TrialServer` as it goes, and asks of it."""

import contextlib
import time
import weakref
from collections.abc import Iterator
from typing import Any

import keras
import keras_tuner

from memtune.backends.keras_weights import model_bytes
from memtune.compat import keras_fit, trial_hooks, tuner_hooks
from memtune.compat.keras_fit import Call
from memtune.process.channel import Handle

_WAITING_SECONDS = 0.02


@contextlib.contextmanager
def declaring(hp: keras_tuner.HyperParameters, caller: Handle) -> Iterator[None]:
    """Reports each new hyperparameter at once.

    If one whose default is too large went down with its trial, the oracle would never learn of it,
    and every later trial would take the same default.
    """

    def declare() -> None:
        caller.call("declare", hp.get_config())

    try:
        with tuner_hooks.on_declaration(hp, declare):
            yield
    finally:
        declare()


def wait_until(caller: Handle, question: str) -> None:
    """Asks the trial's server one of its questions, such as "may_allocate", until it says yes."""
    while not caller.call(question):
        time.sleep(_WAITING_SECONDS)


@contextlib.contextmanager
def counting_parameters(tuner: keras_tuner.Tuner, caller: Handle) -> Iterator[None]:
    """Reports a model's size as it grows. One without an `Input` gets its weights only in `fit`.

    Unless the hypermodel builds a model, it reports those that are fitted.
    """
    models: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()
    has_built = False

    def count() -> None:
        for model, reported in list(models.items()):
            if model.built and (size := model_bytes(model)) != reported:
                caller.call("count", int(model.count_params()), size)
                models[model] = size

    def after_build(model: object) -> None:
        nonlocal has_built
        if isinstance(model, keras.Model):
            has_built = True
            models.setdefault(model, None)
        count()

    @contextlib.contextmanager
    def on_fit(call: Call) -> Iterator[None]:
        if not has_built:
            models.setdefault(call.model, None)
        count()
        try:
            yield
        finally:
            count()

    with (
        trial_hooks.after_build(tuner, after_build),
        trial_hooks.after_execution(tuner, lambda results: count()),
        keras_fit.listening(on_fit),
    ):
        yield
    count()

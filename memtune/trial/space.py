"""Finding a hypermodel's hyperparameters by building it."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import keras_tuner

from memtune import backends
from memtune.compat import keras_2, trial_hooks, tuner_hooks
from memtune.process.channel import Handle
from memtune.process.task import Place
from memtune.trial import reports


def explore(
    tuner: keras_tuner.Tuner,
    values: dict[str, Any] | None,
    weightless: bool,
    caller: Handle,
    place: Place,
) -> None:
    """Finds hyperparameters: as keras-tuner does, or else by one build with `values`."""

    def build_and_declare(build: Callable[..., Any], hp: keras_tuner.HyperParameters) -> Any:
        with reports.declaring(hp, caller):
            model = build(hp)
        if tuner_hooks.checks_models(tuner):
            keras_2.refuse(model)
            if not isinstance(model, keras.Model):
                raise keras_tuner.errors.FatalTypeError(
                    f"The hypermodel's build must return a keras.Model, and returned {model!r}."
                )
        return model

    with contextlib.ExitStack() as stack:
        stack.enter_context(trial_hooks.around_build(tuner, build_and_declare))
        if weightless:
            tracer = backends.current().tracer(lambda: None, need_values=True)
            stack.enter_context(tracer.deferring())
        if values is None:
            tuner_hooks.explore_space(tuner)
        else:
            hp = tuner.oracle.get_space()
            hp.values.update(values)
            hp.ensure_active_values()
            tuner.hypermodel.build(hp)

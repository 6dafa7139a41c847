"""What runs under the budget: one trial, its preview, or one look at the search space."""

import contextlib
import functools
import os
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import keras_tuner

from memtune import backends
from memtune.compat import keras_2, tuner_hooks
from memtune.compat.tuner_hooks import Trial
from memtune.core.budget import Budget
from memtune.core.patching import patched
from memtune.estimation.checks import CUSTOM_LOOP, MemoryChecks
from memtune.estimation.result import Estimate
from memtune.executors import worker
from memtune.process.channel import Handle, Remote
from memtune.process.task import Place
from memtune.tuning import attributes, epoch_logs, link
from memtune.tuning.oracles.objectives import MemoryObjective

_WAITING_SECONDS = 0.02


def run_trial(
    tuner: keras_tuner.Tuner,
    trial: Trial,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    predict: bool,
    is_parallel: bool,
    desk: Handle,
    place: Place,
) -> None:
    """Runs one trial. Isolating above `run_trial` isolates users' overrides of it too.

    Args:
        in_company: Whether other trials run meanwhile. Their attributes could not all come back.
    """
    if place.folder is not None:
        tuner.directory, tuner.project_name = os.path.split(place.folder)
    room = place.budget if predict else None
    check_results = not isinstance(tuner.oracle.objective, MemoryObjective)
    _return_attributes(tuner, desk, is_parallel)
    with (
        _reporting_writes(trial, tuner.oracle.objective, desk),
        _declaring(trial.hyperparameters, desk),
        epoch_logs.reporting(tuner, desk),
        _predicting(tuner.hypermodel, room, desk),
        _counting_parameters(tuner.hypermodel, desk),
    ):
        tuner_hooks.run_and_report(tuner, trial, args, dict(kwargs), check_results)


class _Previewed(BaseException):
    """Unwinds the user's code. As with Ctrl-C, `except Exception` does not catch it."""


def preview_trial(
    tuner: keras_tuner.Tuner,
    trial: Trial,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    desk: Handle,
    place: Place,
) -> None:
    """Runs a trial until it is about to take its first step."""
    room, is_known = place.budget, False

    def report(estimate: Estimate, refusal: str | None) -> None:
        nonlocal is_known
        is_known = True
        desk.call("foresee", room, estimate)

    def stop_if_known() -> None:
        if is_known:
            raise _Previewed

    def stop_custom_loop(*args: Any, **kwargs: Any) -> None:
        report(Estimate(room.device, reason=CUSTOM_LOOP), None)
        raise _Previewed

    def fit_unheard(model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
        """Callbacks open files and start loggers before the first step."""
        given = keras.tree.flatten(kwargs.pop("callbacks", None))
        savers = [one for one in given if isinstance(one, tuner_hooks.SAVERS)]
        with patched(keras.Optimizer, "apply", apply):
            return fit(model, *args, callbacks=savers, **kwargs)

    checks = MemoryChecks(backends.current(), room, report, tuner_hooks.SAVERS, stop_if_known)
    with (
        contextlib.suppress(_Previewed),
        _declaring(trial.hyperparameters, desk),
        checks.guarding(),
    ):
        fit, apply = keras.Model.fit, keras.Optimizer.apply
        with (
            patched(keras.Model, "fit", functools.wraps(fit)(fit_unheard)),
            patched(keras.Optimizer, "apply", stop_custom_loop),
            _counting_parameters(tuner.hypermodel, desk),
        ):
            tuner.run_trial(trial, *args, **kwargs)


def explore_space(
    tuner: keras_tuner.Tuner, values: dict[str, Any] | None, weightless: bool, desk: Handle
) -> None:
    """Finds hyperparameters: as keras-tuner does, or else by one build with `values`."""
    tracer = backends.current().tracer(lambda: None, need_values=True)
    build = tuner.hypermodel.build

    def build_and_declare(hp: keras_tuner.HyperParameters) -> Any:
        with _declaring(hp, desk):
            model = build(hp)
        if tuner_hooks.checks_models(tuner):
            keras_2.refuse(model)
        return model

    _return_attributes(tuner, desk, is_parallel=False)
    with (
        patched(tuner.hypermodel, "build", build_and_declare),
        tracer.deferring() if weightless else contextlib.nullcontext(),
    ):
        if values is None:
            tuner_hooks.explore_space(tuner)
        else:
            hp = tuner.oracle.get_space()
            hp.values.update(values)
            hp.ensure_active_values()
            tuner.hypermodel.build(hp)


def _return_attributes(tuner: keras_tuner.Tuner, desk: Handle, is_parallel: bool) -> None:
    if isinstance(desk, Remote):  # Inline, this is the caller's own tuner.
        return
    watch = attributes.Watch(tuner)
    if is_parallel:
        worker.afterwards(watch.give_up)
    else:
        worker.afterwards(lambda: desk.call("set_attributes", watch.changes()))


@contextlib.contextmanager
def _reporting_writes(
    trial: Trial, objective: keras_tuner.Objective, desk: Handle
) -> Iterator[None]:
    """Passes on what is written to this process's copy of the trial: metrics at once."""
    if isinstance(desk, Remote):
        yield
        return
    metrics, hp = trial.metrics, trial.hyperparameters
    update = metrics.update

    def update_both(name: str, value: float, step: int = 0) -> Any:
        if name == objective.name and not metrics.exists(name):
            metrics.register(name, objective.direction)
        has_improved = update(name, value, step)
        desk.call("update_metric", name, metrics.get_direction(name), float(value), step)
        return has_improved

    try:
        with patched(metrics, "update", update_both):
            yield
    finally:
        for name in link.send_trial(trial, desk):
            attributes.warn_not_plain(f"trial.{name}")
        if trial.hyperparameters is not hp:
            desk.call("declare", trial.hyperparameters.get_config())


@contextlib.contextmanager
def _declaring(hp: keras_tuner.HyperParameters, desk: Handle) -> Iterator[None]:
    """Reports each new hyperparameter at once.

    If one whose default is too large went down with its trial, the oracle would never learn of it,
    and every later trial would take the same default.
    """

    def declare() -> None:
        desk.call("declare", hp.get_config())

    try:
        with tuner_hooks.on_declaration(hp, declare):
            yield
    finally:
        declare()


@contextlib.contextmanager
def _predicting(
    hypermodel: keras_tuner.HyperModel | None, room: Budget | None, desk: Handle
) -> Iterator[None]:
    if room is None:
        yield
        return

    def wait_for_room() -> None:
        while not desk.call("may_go_on"):
            time.sleep(_WAITING_SECONDS)

    checks = MemoryChecks(
        backends.current(),
        room,
        lambda estimate, refusal: desk.call("foresee", room, estimate),
        tuner_hooks.SAVERS,
        wait_for_room,
    )
    with (
        checks.guarding(),
        _after(hypermodel, "build", lambda model: checks.check_weights()),
        _after(hypermodel, "fit", lambda results: checks.settle()),
    ):
        yield


@contextlib.contextmanager
def _counting_parameters(hypermodel: keras_tuner.HyperModel | None, desk: Handle) -> Iterator[None]:
    """Reports a model's size once it is built. One without an `Input` is built only by `fit`."""
    models: weakref.WeakSet[Any] = weakref.WeakSet()

    def count(result: object = None) -> None:
        if isinstance(result, keras.Model):
            models.add(result)
        for model in [model for model in models if model.built]:
            desk.call("count", int(model.count_params()))
            models.remove(model)

    with _after(hypermodel, "build", count), _after(hypermodel, "fit", count):
        yield
    count()


def _after(
    hypermodel: keras_tuner.HyperModel | None, name: str, notify: Callable[[Any], None]
) -> contextlib.AbstractContextManager[None]:
    """Calls `notify` with the result of each call of one of a hypermodel's methods."""
    if hypermodel is None:
        return contextlib.nullcontext()
    method = getattr(hypermodel, name)

    @functools.wraps(method)
    def call_and_notify(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        notify(result)
        return result

    return patched(hypermodel, name, call_and_notify)

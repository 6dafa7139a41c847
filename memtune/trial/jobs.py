"""What runs under the budget: one trial, its preview, or one look at the search space."""

import contextlib
import functools
import os
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import keras
import keras_tuner
from keras_tuner.engine.trial import Trial

from memtune import backends
from memtune.backends.keras_weights import model_bytes
from memtune.budget.limits import Budget
from memtune.compat import keras_2, keras_fit, trial_hooks, tuner_files, tuner_hooks
from memtune.core.units import MIB, format_mib
from memtune.errors import ArgumentError
from memtune.estimation.checks import CUSTOM_LOOP, MemoryChecks
from memtune.estimation.result import Estimate
from memtune.process.channel import Handle, Remote
from memtune.process.task import Place
from memtune.serialize import returning
from memtune.trial import callback_files, epoch_logs, full_disk
from memtune.trial.recording import Recording, in_trial
from memtune.trial.rescue import Rescue, planning
from memtune.tuning import trial_server
from memtune.tuning.oracles.objectives import MemoryObjective

_WAITING_SECONDS = 0.02


def run_trial(
    tuner: keras_tuner.Tuner,
    trial: Trial,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    predict: bool,
    rescue: Rescue | None,
    epoch_settings: epoch_logs.EpochSettings,
    recording: Recording,
    is_parallel: bool,
    checked_mb: float | None,
    monitor: Handle,
    caller: Handle,
    place: Place,
) -> None:
    """Runs one trial. Isolating above `run_trial` isolates users' overrides of it too.

    Args:
        is_parallel: Whether other trials run meanwhile.
        checked_mb: The size of the model whose deployment costs were found, if any were.
    """
    if place.folder is not None:
        tuner.directory, tuner.project_name = os.path.split(place.folder)
    check_results = not isinstance(tuner.oracle.objective, MemoryObjective)

    with (
        _reporting_writes(trial, tuner.oracle.objective, caller),
        declaring(trial.hyperparameters, caller),
        _counting_parameters(tuner, caller),
        trial_hooks.around_build(tuner, _then(functools.partial(_refuse_larger, checked_mb))),
        _checking(tuner, place.budget, caller, rescue) if predict else nullcontext(),
        full_disk.watching(tuner, trial.trial_id, monitor),
        callback_files.kept_apart(tuner, trial.trial_id, is_parallel, monitor),
        epoch_logs.reporting(tuner, monitor, place.read, epoch_settings),
        in_trial(tuner, trial, recording),
    ):
        tuner_hooks.run_and_report(tuner, trial, args, dict(kwargs), check_results)


def _refuse_larger(checked_mb: float | None, model: object) -> None:
    if checked_mb is None or not isinstance(model, keras.Model):
        return
    if (size := model_bytes(model) / MIB) > checked_mb:
        raise ArgumentError(
            f"This trial built a model of {format_mib(size)}, but its deployment costs are those "
            f"of the {format_mib(checked_mb)} that hypermodel.build(hp) returned by itself. Make "
            "the model depend on hp alone, as get_best_models needs too."
        )


class _Previewed(BaseException):
    """Unwinds the user's code. As with Ctrl-C, `except Exception` does not catch it."""


def preview_trial(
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

    def fit_without_callbacks(fit: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Callbacks open files and start loggers before the first step."""
        nonlocal is_in_fit
        given = keras.tree.flatten(kwargs.pop("callbacks", None))
        savers = [one for one in given if isinstance(one, tuner_files.checkpoint_callbacks())]
        is_in_fit = True
        try:
            return fit(*args, callbacks=savers, **_validating_at_once(kwargs))
        finally:
            is_in_fit = False

    checks = MemoryChecks(
        backends.current(), place.budget, judge, tuner_files.checkpoint_callbacks(), stop_if_known
    )
    with (
        contextlib.suppress(_Previewed),
        declaring(trial.hyperparameters, caller),
        checks.guarding(),
        keras_fit.around_fit(fit_without_callbacks),
        keras_fit.before_weight_update(stop_custom_loop),
        _counting_parameters(tuner, caller),
    ):
        tuner.run_trial(trial, *args, **kwargs)
        return True
    return False


def _validating_at_once(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Changes the keywords of `fit` so that its validation step is checked before any training.

    A real trial does not read a dataset's first batch early, since that could change the dataset.
    """
    kwargs = {**kwargs, "validation_freq": 1}
    data = kwargs.get("validation_data")
    if data is None or isinstance(data, tuple | list | dict) or hasattr(data, "shape"):
        return kwargs
    batch = data[0] if isinstance(data, keras.utils.PyDataset) else next(iter(data))
    rows = keras.tree.flatten(batch)[0].shape[0]
    if not isinstance(batch, tuple | list):
        batch = (batch,)
    first = {"validation_data": tuple(batch), "validation_batch_size": rows}
    return {**kwargs, **first, "validation_steps": None}


def explore_space(
    tuner: keras_tuner.Tuner,
    values: dict[str, Any] | None,
    weightless: bool,
    caller: Handle,
    place: Place,
) -> None:
    """Finds hyperparameters: as keras-tuner does, or else by one build with `values`."""

    def build_and_declare(build: Callable[..., Any], hp: keras_tuner.HyperParameters) -> Any:
        with declaring(hp, caller):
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


@contextlib.contextmanager
def _reporting_writes(
    trial: Trial, objective: keras_tuner.Objective, caller: Handle
) -> Iterator[None]:
    """Passes on what is written to this process's copy of the trial: metrics at once."""
    if isinstance(caller, Remote):
        yield
        return
    metrics, hp = trial.metrics, trial.hyperparameters

    def update_both(update: Callable[..., Any], name: str, value: float, step: int = 0) -> Any:
        if name == objective.name and not metrics.exists(name):
            metrics.register(name, objective.direction)
        has_improved = update(name, value, step)
        caller.call("update_metric", name, metrics.get_direction(name), float(value), step)
        return has_improved

    try:
        with trial_hooks.around_metric_update(trial, update_both):
            yield
    finally:
        for name in trial_server.send_trial(trial, caller):
            warnings.warn(returning.NOT_PLAIN.format(f"trial.{name}"), stacklevel=1)
        if trial.hyperparameters is not hp:
            caller.call("declare", trial.hyperparameters.get_config())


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
def _checking(
    tuner: keras_tuner.Tuner, budget: Budget, caller: Handle, rescue: Rescue | None
) -> Iterator[None]:
    wait_for_memory = functools.partial(wait_until, caller, "may_allocate")
    judge, savers = (
        functools.partial(caller.call, "judge", budget),
        tuner_files.checkpoint_callbacks(),
    )
    checks = MemoryChecks(backends.current(), budget, judge, savers, wait_for_memory)
    with (
        checks.guarding(),
        planning(rescue, budget, checks, caller, wait_for_memory) if rescue else nullcontext(),
        trial_hooks.around_build(tuner, _then(lambda model: checks.check_weights())),
        trial_hooks.around_execution(tuner, _then(lambda results: checks.allocate_weights())),
    ):
        yield


@contextlib.contextmanager
def _counting_parameters(tuner: keras_tuner.Tuner, caller: Handle) -> Iterator[None]:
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

    def fit_and_count(fit: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not has_built:
            models.setdefault(model, None)
        count()
        try:
            return fit(model, *args, **kwargs)
        finally:
            count()

    with (
        trial_hooks.around_build(tuner, _then(after_build)),
        trial_hooks.around_execution(tuner, _then(lambda results: count())),
        keras_fit.around_fit(fit_and_count),
    ):
        yield
    count()


def _then(notify: Callable[[Any], None]) -> trial_hooks.Wrapper:
    """Returns a wrapper that calls `notify` with each result of its method."""

    def call_and_notify(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        notify(result)
        return result

    return call_and_notify

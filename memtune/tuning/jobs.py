"""What runs under the budget: one trial, or one look at the search space."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import keras_tuner

from memtune.backends.base import Handle
from memtune.isolation.channel import Remote
from memtune.patching import patched
from memtune.tuning import attributes, upstream
from memtune.tuning.objectives import MemoryObjective
from memtune.tuning.upstream import Trial


def run_trial(
    tuner: keras_tuner.Tuner,
    trial: Trial,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    desk: Handle,
) -> None:
    """Runs one trial. Isolating above `run_trial` isolates users' overrides of it too."""
    check_results = not isinstance(tuner.oracle.objective, MemoryObjective)
    with (
        _returning_attributes(tuner, desk),
        _declaring(trial.hyperparameters, desk),
        _counting_parameters(tuner.hypermodel, desk),
    ):
        upstream.run_and_report(tuner, trial, args, dict(kwargs), check_results)


def explore_space(tuner: keras_tuner.Tuner, values: dict[str, Any] | None, desk: Handle) -> None:
    """Finds hyperparameters: as keras-tuner does, or else by one build with `values`."""
    build = tuner.hypermodel.build

    def build_and_declare(hp: keras_tuner.HyperParameters) -> Any:
        with _declaring(hp, desk):
            return build(hp)

    with _returning_attributes(tuner, desk), patched(tuner.hypermodel, "build", build_and_declare):
        if values is None:
            upstream.explore_space(tuner)
        else:
            hp = tuner.oracle.get_space()
            hp.values.update(values)
            hp.ensure_active_values()
            tuner.hypermodel.build(hp)


def _returning_attributes(
    tuner: keras_tuner.Tuner, desk: Handle
) -> contextlib.AbstractContextManager[None]:
    if isinstance(desk, Remote):  # Inline, this is the caller's own tuner.
        return contextlib.nullcontext()
    return attributes.watching(tuner, functools.partial(desk.call, "set_attributes"))


@contextlib.contextmanager
def _declaring(hp: keras_tuner.HyperParameters, desk: Handle) -> Iterator[None]:
    """Reports each new hyperparameter at once.

    If one whose default is too large went down with its trial, the oracle would never learn of it,
    and every later trial would take the same default.
    """

    def declare() -> None:
        desk.call("declare", hp.get_config())

    try:
        with upstream.on_declaration(hp, declare):
            yield
    finally:
        declare()


@contextlib.contextmanager
def _counting_parameters(hypermodel: keras_tuner.HyperModel | None, desk: Handle) -> Iterator[None]:
    """Reports a model's size once it is built. One without an `Input` is built only by `fit`."""
    if hypermodel is None:
        yield
        return
    models: weakref.WeakSet[Any] = weakref.WeakSet()

    def count() -> None:
        for model in [model for model in models if model.built]:
            desk.call("count", int(model.count_params()))
            models.remove(model)

    def counting(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def counted(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            if isinstance(result, keras.Model):
                models.add(result)
            count()
            return result

        return counted

    with (
        patched(hypermodel, "build", counting(hypermodel.build)),
        patched(hypermodel, "fit", counting(hypermodel.fit)),
    ):
        yield
    count()

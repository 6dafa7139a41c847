"""Finding what a candidate would cost once deployed, in a run of its own before it trains.

A forward pass in the trial's own process would add to its peak, use up its random numbers, and be
timed with only its share of the cores.
"""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import keras_tuner
from keras_tuner.engine.trial import Trial

from memtune import backends
from memtune.backends.keras_weights import has_all_weights, model_bytes
from memtune.budget.deployment import Deployment
from memtune.compat import keras_fit, keras_steps, trial_hooks
from memtune.compat.keras_fit import Call
from memtune.core.result import TrialResult
from memtune.core.units import MIB, format_mib, to_mib
from memtune.errors import ArgumentError
from memtune.process.channel import Handle
from memtune.process.task import Place
from memtune.tools.examples import Example, blank
from memtune.tools.inference import ForwardPass
from memtune.trial import reports

Costs = dict[str, float | None]

_BUSY = (
    "A latency_ms may be too high, because other programs kept the CPU busy in every attempt to "
    "time it. For figures that can be compared, search while the machine is otherwise idle."
)


def refuse_larger(checked_mb: float | None, model: object) -> None:
    """Raises if a trial has built a larger model than the one whose costs were found."""
    if checked_mb is None or not isinstance(model, keras.Model):
        return
    if (size := model_bytes(model) / MIB) > checked_mb:
        raise ArgumentError(
            f"This trial built a model of {format_mib(size)}, but its deployment costs are those "
            f"of the {format_mib(checked_mb)} that hypermodel.build(hp) returned by itself. Make "
            "the model depend on hp alone, as get_best_models needs too."
        )


def find(
    tuner: keras_tuner.Tuner,
    trial: Trial,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    deployment: Deployment,
    predict: bool,
    caller: Handle,
    place: Place,
) -> Costs:
    """Returns the wanted costs, up to the first that is over its budget."""
    if place.folder is not None:
        tuner.directory, tuner.project_name = os.path.split(place.folder)
    wanted, rows = deployment.wanted, deployment.inference_batch_size
    tracer = backends.current().tracer(lambda: None, need_values=True) if predict else None
    costs: Costs = {}

    def is_due(name: str) -> bool:
        so_far = deployment.with_costs(TrialResult(), costs)
        return name in wanted and not deployment.exceeded(so_far)

    def weigh(model: keras.Model) -> bool:
        """Tells whether a forward pass is needed too."""
        caller.call("count", int(model.count_params()), size := model_bytes(model))
        costs["model_mb"] = to_mib(size)
        return is_due("inference_mb") or is_due("latency_ms")

    def wait_until(question: str) -> Callable[[], None]:
        return functools.partial(reports.wait_until, caller, question)

    def run_forward(model: keras.Model, row: Any) -> Costs:
        forward = ForwardPass(model, row, rows, place.budget, tracer, wait_until("may_allocate"))
        weigh(model)
        if is_due("inference_mb"):
            costs["inference_mb"] = forward.memory_mb(deployment.max_inference_mb)
        if is_due("latency_ms"):
            latency = forward.latency(deployment.max_latency_ms, wait_until("may_time"))
            costs["latency_ms"] = latency.milliseconds
            if latency.was_busy:
                warnings.warn(_BUSY, stacklevel=1)
        return costs

    with (
        reports.declaring(trial.hyperparameters, caller),
        tracer.deferring() if tracer else contextlib.nullcontext(),
    ):
        model: Any = tuner.hypermodel.build(trial.hyperparameters) if tuner.hypermodel else None
        if isinstance(model, keras.Model) and has_all_weights(model) and not weigh(model):
            return costs
        if (row := _declared_row(model)) is None:
            del model
            return run_forward(*_from_trial(tuner, trial, args, kwargs))
        try:
            return run_forward(model, row)
        except Exception:  # It may need the trial's own code first, as to adapt a lookup layer.
            return run_forward(*_from_trial(tuner, trial, args, kwargs))


def _declared_row(model: object) -> Any:
    """Returns one blank example, if the model's `Input`s fix its shape and it is not text."""
    if isinstance(model, keras.Model):
        with contextlib.suppress(ArgumentError):
            [row] = Example(None, None, None).one_row(model, training=False)
            if not any(one.dtype.kind == "O" for one in keras.tree.flatten(row)):
                return row
    return None


class _Found(BaseException):
    """Unwinds the user's code with a model and its inputs, or with nothing."""


def _from_trial(
    tuner: keras_tuner.Tuner, trial: Trial, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[keras.Model, Any]:
    """Runs the trial until its model is given data, and returns that model and one example.

    The model is the one that the hypermodel builds, or else the first that is fitted.
    """
    built: list[keras.Model] = []

    def note(build: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        model = build(*args, **kwargs)
        built[:] = [model] if isinstance(model, keras.Model) else []
        return model

    @contextlib.contextmanager
    def on_fit(call: Call) -> Iterator[None]:
        if not built or call.model is built[0]:
            if isinstance(x := call.given.get("x"), Iterator):
                x, _, _ = keras.utils.unpack_x_y_sample_weight(next(x))
            raise _Found(call.model, x)
        call.set(callbacks=None)
        yield

    def at_call(call: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if built and layer is built[0] and args and (x := _blank_like(args[0])) is not None:
            raise _Found(layer, x)
        return call(layer, *args, **kwargs)

    def give_up() -> None:
        raise _Found

    if kwargs.get("callbacks"):  # keras-tuner would write TensorBoard's logs even before `fit`.
        kwargs = {**kwargs, "callbacks": []}
    found: tuple[Any, ...] = ()
    try:
        with (
            trial_hooks.around_build(tuner, note),
            keras_fit.listening(on_fit),
            keras_steps.around_layers(at_call),
            keras_fit.before_weight_update(give_up),
        ):
            tuner.run_trial(trial, *args, **kwargs)
    except _Found as unwound:
        found = unwound.args
    if not found:
        raise ArgumentError(
            "A deployment budget or objective needs the trial's Keras model and the shape of its "
            "inputs, and memtune found no model that is given data. Give the tuner a hypermodel "
            "whose build returns a model with a keras.Input of a fixed shape, or call model.fit."
        )
    model, x = found
    [row] = Example.parse(None, x, None).one_row(model, training=False)
    return model, row


def _blank_like(inputs: Any) -> Any:
    """Returns one blank example like a batch of tensors, unless some of their sizes are unknown."""
    flat = keras.tree.flatten(inputs)
    if not all(hasattr(one, "shape") and None not in tuple(one.shape)[1:] for one in flat):
        return None
    kind_of = keras.backend.standardize_dtype
    return keras.tree.map_structure(lambda one: blank(one.shape[1:], kind_of(one.dtype)), inputs)

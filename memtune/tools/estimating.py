"""A model's memory, before it is trained."""

import contextlib
import gc
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import keras

from memtune import backends
from memtune.backends.dataflow import Untraceable
from memtune.backends.keras_weights import Weight, has_all_weights, model_bytes, state_of
from memtune.budget.limits import Budget
from memtune.budget.request import BudgetRequest
from memtune.compat import keras_2, keras_xla, versions
from memtune.core.arguments import parse_count, parse_flag
from memtune.core.spelling import spelled
from memtune.core.text import describe_error
from memtune.errors import ArgumentError
from memtune.estimation import forecast
from memtune.estimation.inputs import Inputs
from memtune.estimation.result import Estimate
from memtune.executors.diagnosis import Outcome
from memtune.process.task import Task
from memtune.tools import compiling, examples, fresh_process
from memtune.tools.examples import Example

if TYPE_CHECKING:
    from memtune.tools.hypermodels import Hypermodel, Hyperparameters

Build: TypeAlias = "Callable[[], keras.Model] | keras.Model"
# These can be called, but build no model.
_PARTS = keras.Layer, keras.Loss, keras.Metric


def estimate(
    build: "Build | Hypermodel",
    *,
    batch_size: int,
    hyperparameters: "Hyperparameters | None" = None,
    input_shape: Any = None,
    x: Any = None,
    y: Any = None,
    training: bool = True,
    device: str | None = None,
    method: Literal["estimate", "compile"] = "estimate",
) -> Estimate:
    """Works out a model's peak memory from its traced step, in another process and without weights.

    Example:
        ```python
        result = memtune.estimate(build_model, batch_size=64)
        print(result)  # the breakdown
        result.peak_mb, result.lower_bound_mb
        memtune.estimate(build_model, batch_size=64, device="T4").fits
        memtune.estimate(hypermodel, batch_size=64, hyperparameters={"units": 512})
        ```

    Args:
        build: A function of no arguments that returns a compiled model, such a model, or a
            hypermodel: a `keras_tuner.HyperModel` or a function `build(hp)`.
        hyperparameters: For a hypermodel: a `keras_tuner.HyperParameters`, or a dict of values.
            Those that are left out take their defaults.
        input_shape: One example's shape, or a list or dict of them. Needed only if the model has no
            `Input` of a fixed shape, and there is no `x`.
        x: The data, as for `fit`. It gives the shapes, and Keras's copies of arrays are counted.
        y: The targets. Without them, their shapes follow from the model's outputs and losses.
        training: False for `predict`.
        device: By default, where a trial would run. It may be "cpu", "gpu", or the name of a GPU
            such as "T4" or "A100-40GB". Those are answered even without a GPU.
        method: "compile" asks XLA's compiler for that GPU, which needs JAX's CUDA plugin.

    Returns:
        The estimate. If the step cannot be traced, its `peak_mb` is `None` and it has a `reason`.

    Raises:
        ValueError: If an argument is wrong, or the shapes of the inputs are unknown.
        MemtuneError: If the step cannot be compiled as `method` asks.
        Exception: Whatever `build` raises.
    """
    build = parse_build(build, hyperparameters)
    rows = parse_count("batch_size", batch_size)
    training = parse_flag("training", training)
    example = Example.parse(input_shape, x, y)
    budget = BudgetRequest.parse(device=device).resolve(backends.current())
    compiles = compiling.is_asked_for(method, budget.device)
    copied = Inputs.of_fit((x, y), {}).training_bytes
    inputs = Inputs(copied, saves_weights=training)
    return estimate_sizes(build, [rows], example, inputs, training, budget, compiles)[0]


def parse_build(build: Any, hyperparameters: object) -> Build:
    """Returns a model, or a function of no arguments that builds one.

    Raises:
        ArgumentError: If `build` is neither and is no hypermodel, or `hyperparameters` is wrong.
    """
    # Importing keras-tuner takes seconds, and whoever has a `HyperModel` has imported it.
    keras_tuner = sys.modules.get("keras_tuner")
    if keras_tuner and isinstance(build, keras_tuner.HyperModel):
        build = build.build
    elif not callable(build) or (isinstance(build, _PARTS) and not isinstance(build, keras.Model)):
        raise ArgumentError(
            "build takes a function that returns a compiled model, a model or a hypermodel; "
            f"got {build!r}."
        )
    elif isinstance(build, keras.Model) or not _takes(build, 1):
        if hyperparameters is not None:
            raise ArgumentError(
                "hyperparameters needs a hypermodel as build: a keras_tuner.HyperModel, or a "
                "function build(hp). Pass one of those, or leave hyperparameters out."
            )
        if not (isinstance(build, keras.Model) or _takes(build, 0)):
            raise ArgumentError(
                "build must take no arguments, or only keras-tuner's hp. Pass a function such as "
                "lambda: build(64, 3)."
            )
        return build
    elif hyperparameters is None and _takes(build, 0):
        return build
    from memtune.tools.hypermodels import ChosenModel

    return ChosenModel(build, hyperparameters)


def _takes(function: Callable[..., object], count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    return True


def estimate_sizes(
    build: Build,
    sizes: Sequence[int],
    example: Example,
    inputs: Inputs,
    training: bool,
    budget: Budget,
    compiles: bool,
    probe: Callable[[Task, Budget], Outcome] = fresh_process.probe,
) -> list[Estimate]:
    """Returns an estimate for each batch size, from one build in one fresh process."""
    backend, device = backends.current(), budget.device
    if not backend.can_predict():
        reason = str(backend.why_no_prediction()).rstrip(".")
        return [Estimate(device, reason=reason)] * len(sizes)
    arguments = {"example": example, "inputs": inputs, "training": training, "budget": budget}
    task = Task(_estimate, {"build": build, "sizes": sizes, "compiles": compiles, **arguments})
    outcome = probe(task, budget.without_limits())
    if outcome.result.reason is None:
        estimates: list[Estimate] = outcome.value
        return estimates
    if outcome.error is not None and not outcome.result.is_pruned:
        raise outcome.error
    reason = f"building it did not finish. {outcome.result.message}".rstrip(".")
    return [Estimate(device, reason=reason)] * len(sizes)


def model_for(budget: Budget, build: Build, training: bool, compiles: bool) -> keras.Model:
    """Like `model_from`, and the model is compiled as it would be on the budget's device.

    Raises:
        ArgumentError: If XLA is to be asked about a model that it would not get.
    """
    if not budget.is_absent:
        return model_from(build, training)
    model: keras.Model = keras_xla.build_as_on_a_gpu(lambda: model_from(build, training))
    if compiles and (reason := forecast.why_not_xla(model)):
        raise compiling.refusal(reason)
    return model


def model_from(build: Build, training: bool) -> keras.Model:
    """Builds the model, in the process that is to use it."""
    model = build if isinstance(build, keras.Model) else build()
    keras_2.refuse(model)
    if not isinstance(model, keras.Model):
        raise ArgumentError(f"build must return a keras.Model; it returned {model!r}.")
    if training and not model.compiled:
        raise ArgumentError(
            "The model is not compiled, so its loss and optimizer are unknown. Call model.compile, "
            f"or pass {spelled('training=False')}."
        )
    return model


def _estimate(
    build: Build,
    sizes: Sequence[int],
    example: Example,
    inputs: Inputs,
    training: bool,
    budget: Budget,
    compiles: bool,
) -> list[Estimate]:
    device = budget.device
    gc.disable()  # All that tracing allocates stays, until this process ends in a moment.
    tracer = backends.current().tracer(lambda: None, need_values=False)

    def weights() -> list[Weight]:
        return [one for group in state_of(model, tracer.alive(), training) for one in group]

    def for_size(rows: int) -> Estimate:
        try:
            batch = examples.symbolic(example.one_row(model, training), rows)
            with versions.needed_to(versions.ESTIMATING):
                step = tracer.trace(model, batch, training)
        except ArgumentError:
            raise
        except Exception as error:
            known = forecast.of_weights(weights(), device)
            least = known.least_bytes or None
            size = model_bytes(model) if has_all_weights(model) else None
            return Estimate(
                device, least_bytes=least, reason=_why(error, example), model_bytes=size
            )
        with compiling.naming_failures(device) if compiles else contextlib.nullcontext():
            return forecast.of_step(model, weights(), step, inputs, device, compiles=compiles)

    with tracer.deferring():
        model = model_for(budget, build, training, compiles)
        return list(map(for_size, sizes))


def _why(error: Exception, example: Example) -> str:
    if isinstance(error, Untraceable):
        return str(error)
    reason = f"tracing its step raised {describe_error(error)}"
    if example.y is None and isinstance(error, ValueError):
        reason += ". If the data is to blame, give memtune.estimate arrays as x= and y=, or batches"
    return reason

"""`fit`, `evaluate` and `predict` within a budget, and the plan that they would follow."""

import sys
from typing import TYPE_CHECKING, Any, Literal

import keras
import numpy as np

from memtune import backends
from memtune.backends.dataflow import Untraceable
from memtune.backends.steps import Mode, map_tensors
from memtune.budget import preflight
from memtune.budget.limits import Budget
from memtune.budget.request import BudgetRequest
from memtune.compat import keras_2, keras_tracing
from memtune.compat.keras_fit import Call
from memtune.core.arguments import parse_count, parse_flag
from memtune.errors import ArgumentError, BudgetError, MemtuneError
from memtune.estimation.inputs import Inputs
from memtune.process.task import Task
from memtune.tools import compiling, examples, fresh_process
from memtune.tools.estimating import Build, model_for, parse_build
from memtune.tools.examples import Example
from memtune.training import functions
from memtune.training.plan import Plan
from memtune.training.planner import Planner

if TYPE_CHECKING:
    from memtune.tools.hypermodels import Hypermodel, Hyperparameters

_DOING = {Mode.TRAIN: "Training", Mode.TEST: "Evaluating", Mode.PREDICT: "Predicting"}


def fit(
    model: keras.Model,
    /,
    *args: Any,
    max_gpu_mb: float | str | None = None,
    max_ram_mb: float | str | None = None,
    approximate: bool = False,
    **kwargs: Any,
) -> keras.callbacks.History:
    """Does what `model.fit` does, in less memory if the budget needs that.

    It splits each batch inside one optimizer step, if its rows are shown to be independent, or
    recomputes activations. The budget is planned for, and not enforced.

    Example:
        ```python
        history = memtune.fit(model, x, y, batch_size=256, epochs=5, max_gpu_mb=4096)
        ```

    Args:
        args, kwargs: As for `model.fit`.
        max_gpu_mb, max_ram_mb: For the model, its optimizer and its step, written as for `Tuner`.
            A limit that is in force applies too. Without any, it is the whole GPU or machine.
        approximate: Whether batch statistics may be those of a micro-batch.

    Raises:
        BudgetError: If no plan fits. Nothing has been trained.
        ValueError: If an argument is wrong, or the model cannot follow a plan.
    """
    approximate = parse_flag("approximate", approximate)
    return _call("fit", model, args, kwargs, max_gpu_mb, max_ram_mb, approximate)


def evaluate(
    model: keras.Model,
    /,
    *args: Any,
    max_gpu_mb: float | str | None = None,
    max_ram_mb: float | str | None = None,
    **kwargs: Any,
) -> Any:
    """Does what `model.evaluate` does, in less memory if the budget needs that. See `fit`."""
    return _call("evaluate", model, args, kwargs, max_gpu_mb, max_ram_mb)


def predict(
    model: keras.Model,
    /,
    *args: Any,
    max_gpu_mb: float | str | None = None,
    max_ram_mb: float | str | None = None,
    **kwargs: Any,
) -> Any:
    """Does what `model.predict` does, and gathers the outputs on the host. See `fit`."""
    return _call("predict", model, args, kwargs, max_gpu_mb, max_ram_mb)


def _call(
    name: str,
    model: keras.Model,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    max_gpu_mb: object,
    max_ram_mb: object,
    approximate: bool = False,
) -> Any:
    keras_2.refuse(model)
    if not isinstance(model, keras.Model):
        raise ArgumentError(
            f"{name} takes a keras.Model first, as in memtune.{name}(model, x); got a "
            f"{type(model).__name__}."
        )

    def announce(mode: Mode, plan: Plan) -> None:
        if plan.summary and kwargs.get("verbose", "auto") != 0:
            print(f"memtune: {_DOING[mode]} with {plan.summary}.", file=sys.stderr)

    backend = backends.current()
    asked = BudgetRequest.parse(max_gpu_mb=max_gpu_mb, max_ram_mb=max_ram_mb)
    budget = asked.resolve(backend, in_this_process=True)
    preflight.say_if_ram_is_limited(asked, budget)
    method = getattr(type(model), name)
    call = Call(name, model, args, kwargs, is_keras_own=method is getattr(keras.Model, name))
    with functions.planned(backend, functions.Request(budget, approximate, on_plan=announce), call):
        return method(model, *call.args, **call.kwargs)


def plan(
    build: "Build | Hypermodel",
    *,
    batch_size: int,
    max_gpu_mb: float | str | None = None,
    max_ram_mb: float | str | None = None,
    approximate: bool = False,
    hyperparameters: "Hyperparameters | None" = None,
    input_shape: Any = None,
    x: Any = None,
    y: Any = None,
    training: bool = True,
    device: str | None = None,
    method: Literal["estimate", "compile"] = "estimate",
) -> Plan:
    """Returns how `fit` would run a model within a budget. It works in another process.

    Example:
        ```python
        print(memtune.plan(build_model, batch_size=256, max_gpu_mb=4096))
        ```

    Args:
        build, batch_size, hyperparameters, input_shape, x, y, training: As for `estimate`.
        device, method: As for `estimate` too. With "compile", the planned step is compiled.
        max_gpu_mb, max_ram_mb, approximate: As for `fit`. A GPU that is named needs no budget.

    Raises:
        BudgetError: If no plan fits.
        MemtuneError: If the model's memory cannot be predicted.
        ValueError: If an argument is wrong, or the shapes of the inputs are unknown.
        Exception: Whatever `build` raises.
    """
    arguments = {
        "build": parse_build(build, hyperparameters),
        "rows": parse_count("batch_size", batch_size),
        "example": Example.parse(input_shape, x, y),
        "training": parse_flag("training", training),
        "approximate": parse_flag("approximate", approximate),
    }
    request = BudgetRequest.parse(max_gpu_mb=max_gpu_mb, max_ram_mb=max_ram_mb, device=device)
    budget = request.resolve(backends.current(), in_this_process=True)
    compiles = compiling.is_asked_for(method, budget.device)
    preflight.require_size(budget)
    preflight.say_if_ram_is_limited(request, budget)
    task = Task(_plan, {**arguments, "budget": budget, "compiles": compiles})
    outcome = fresh_process.probe(task, budget.without_limits())
    if outcome.result.is_pruned:
        raise BudgetError(f"The model is too large to be built here. {outcome.result.message}")
    if outcome.result.reason is not None:
        raise outcome.error or MemtuneError(outcome.result.message)
    found: Plan = outcome.value
    return found


def _plan(budget: Budget, compiles: bool, **arguments: Any) -> Plan:
    with backends.current().steps().freeing_at_once():
        planner = planner_for(budget, compiles=compiles, **arguments)
        if not compiles:
            return planner.choose()[1]
        with compiling.naming_failures(budget.device):
            return planner.choose_by_compiling()


def planner_for(
    budget: Budget,
    build: Build,
    rows: int,
    example: Example,
    training: bool,
    approximate: bool = False,
    compiles: bool = False,
) -> Planner:
    """Builds a model in this process, and makes up a batch to plan its step for."""
    steps, model = backends.current().steps(), model_for(budget, build, training, compiles)
    if reason := functions.why_not(steps, model):
        raise ArgumentError(f"memtune cannot run this model in less memory, because {reason}.")
    row = example.one_row(model, training)
    keras_tracing.build_for(model, examples.symbolic(row, rows), training)
    noise = np.random.default_rng(0)

    def fill(array: Any) -> Any:
        """Checking a recomputation needs rows that differ, and there is at most one real one."""
        array = np.repeat(array, min(rows, 4), axis=0)
        if array.dtype.kind in "OSU":
            return keras.ops.convert_to_tensor(array.tolist(), "string")
        shape = array[1:].shape
        array[1:] = noise.random(shape) if array.dtype.kind == "f" else noise.integers(0, 2, shape)
        return keras.ops.convert_to_tensor(array)

    mode, sample = Mode.TRAIN if training else Mode.PREDICT, map_tensors(fill, row)
    try:
        return Planner(steps, model, mode, sample, budget, Inputs(), approximate, rows)
    except Untraceable as reason:
        raise MemtuneError(f"There is no plan for this model, because {reason}.") from None

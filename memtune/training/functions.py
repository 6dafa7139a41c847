"""Calling a model's `fit`, `evaluate` or `predict` so that each of its steps follows a plan.

Keras's loop stays as it is, with its data and its callbacks. Only the function that it calls for
each batch is replaced, so the plan is made from the real first batch.
"""

import contextlib
import dataclasses
import inspect
import math
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from memtune.backends.base import Backend
from memtune.backends.dataflow import Untraceable
from memtune.backends.keras_weights import optimizer_state
from memtune.backends.steps import Mode, Steps, map_tensors
from memtune.compat import keras_steps
from memtune.core.budget import Budget
from memtune.core.text import describe_error
from memtune.errors import ArgumentError, BudgetError, MemtuneError
from memtune.estimation.inputs import Inputs
from memtune.process import oom
from memtune.training.plan import AIM, LEANER, Plan
from memtune.training.planner import Planner, Way
from memtune.training.streaming import Arrays

_MOST_RETRIES = 3
_STREAMED_FROM = 0.02  # Of the budget.
_MUCH_LARGER = 1.1


def _warn_of_no_plan(reason: str) -> None:
    warnings.warn(
        f"memtune cannot predict this model's memory, because {reason}. It runs as it would "
        "without memtune, and may not fit the budget.",
        stacklevel=2,
    )


@dataclass(frozen=True)
class Request:
    """What is asked of the plans of one call.

    Attributes:
        aim: The share of the budget that a plan should take at most.
        most: The share beyond which even the leanest plan is not tried.
        retries: Whether a first step that runs out of GPU memory is repeated with a leaner plan.
        savers: See `Inputs.of_fit`.
        on_plan: Is told of each plan before it runs.
        on_no_plan: Is told, as a clause, why a step runs without one.
    """

    budget: Budget
    approximate: bool = False
    aim: float = AIM
    most: float = 1.0
    retries: bool = True
    savers: tuple[type, ...] = ()
    on_plan: Callable[[Mode, Plan], None] = lambda mode, plan: None
    on_no_plan: Callable[[str], None] = _warn_of_no_plan


def why_not(steps: Steps, model: Any) -> str | None:
    """Says, as a clause, why a model cannot follow a plan."""
    if getattr(model, "steps_per_execution", 1) > 1:
        return "it is compiled with steps_per_execution above 1"
    return steps.why_not(model)


def call(
    backend: Backend,
    request: Request,
    method: Callable[..., Any],
    model: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Returns `method(model, *args, **kwargs)`, where that is `fit`, `evaluate` or `predict`.

    Raises:
        ArgumentError: If the model cannot follow a plan.
        NoPlanError: If no plan fits. Nothing has been trained.
    """
    steps = backend.steps()
    if isinstance(model.test_function, _Function):  # This is validation, or a callback's call.
        return method(model, *args, **kwargs)
    if reason := why_not(steps, model):
        raise ArgumentError(
            f"memtune cannot run this model in less memory, because {reason}. Change that, or "
            f"call model.{method.__name__} itself."
        )
    arrays, inputs = Arrays(), Inputs()
    if method.__name__ == "fit":
        inputs = Inputs.of_fit(args, kwargs, request.savers)
    if streamed := _streamed(backend, request.budget, arrays, method, args, kwargs):
        args, kwargs = (), streamed
        inputs = dataclasses.replace(inputs, training_bytes=0, validation_bytes=0)
    with contextlib.ExitStack() as stack:
        stack.enter_context(backend.arrays_on_host())
        stack.enter_context(steps.outputs_on_host())
        for mode in Mode:
            own = inputs if mode is Mode.TRAIN else Inputs()
            function = _Function(steps, model, mode, request, own, arrays)
            stack.enter_context(keras_steps.replacing_function(model, mode, function))
        return method(model, *args, **kwargs)


def _streamed(
    backend: Backend,
    budget: Budget,
    arrays: Arrays,
    method: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> dict[str, Any] | None:
    """Returns the arguments with their arrays streamed, if Keras's copies of those would matter."""
    if not (backend.array_copies and budget.ram_bytes):
        return None
    names = list(inspect.signature(getattr(keras.Model, method.__name__)).parameters)[1:]
    if getattr(method, "__module__", "").partition(".")[0] != "keras" or len(args) > len(names):
        return None  # A subclass's own method may read the data.
    given = dict(zip(names, args, strict=False))
    leaves = keras.tree.flatten([given, kwargs])
    size = sum(one.nbytes for one in leaves if isinstance(one, np.ndarray))
    if given.keys() & kwargs.keys() or size < _STREAMED_FROM * budget.ram_bytes:
        return None
    replaced = arrays.replace_in(given | kwargs)
    return replaced if replaced.get("x") is not (given | kwargs).get("x") else None


class _Function:
    """Takes the place of `train_function`, `test_function` or `predict_function`.

    Attributes:
        plain: Keras's own, once there is one.
        is_planned: Tells a trial's `MemoryChecks` not to judge the plain step.
    """

    is_planned = True

    def __init__(
        self, steps: Steps, model: Any, mode: Mode, request: Request, inputs: Inputs, arrays: Arrays
    ) -> None:
        self.plain = getattr(model, f"{mode}_function")
        self._steps, self._model, self._mode = steps, model, mode
        self._request, self._inputs, self._arrays = request, inputs, arrays
        self._planned_size = 0.0
        self._function: Any = None
        self._split_step: Callable[[Any], Any] | None = None

    def __call__(self, *args: Any) -> Any:
        steps = self._steps
        batch = self._arrays.look_up(steps.next_batch(args))
        # Sequences may get longer from one batch to the next.
        if (size := _size_of(batch)) > _MUCH_LARGER * self._planned_size:
            is_first, self._planned_size = not self._planned_size, size
            return steps.take_over(
                self._model, self._mode, args, lambda: self._start(batch, is_first)
            )
        if self._split_step or self._mode is Mode.PREDICT:
            return steps.take_over(self._model, self._mode, args, lambda: self._run(batch))
        return steps.pass_on(self._function, args, batch)

    def _run(self, batch: Any) -> Any:
        if self._split_step:
            return self._split_step(batch)
        result = self._steps.call(self._model, self._mode, self._function, batch)
        return map_tensors(self._steps.to_host, result) if self._mode is Mode.PREDICT else result

    def _start(self, batch: Any, is_first: bool) -> Any:
        """Plans for a batch, and runs it."""
        request, model = self._request, self._model
        try:
            planner = Planner(
                self._steps,
                model,
                self._mode,
                batch,
                request.budget,
                self._inputs,
                request.approximate,
            )
        except Exception as error:
            if isinstance(error, MemtuneError):
                raise
            is_known = isinstance(error, Untraceable)
            reason = str(error) if is_known else f"tracing its step raised {describe_error(error)}"
            planner = None
        if planner is None:
            self._function = self._function or self._plain()
            result = self._run(batch)  # If the model itself is at fault, this says so.
            self._planned_size = math.inf
            request.on_no_plan(reason)
            return result
        # Once training has begun, the leanest plan is better than an error.
        way, plan = planner.choose(request.aim, request.most if is_first else math.inf)
        retries = _MOST_RETRIES if request.retries and request.budget.gpus else 0
        restore = _saving_state(self._steps, model) if retries else None
        while True:
            request.on_plan(self._mode, plan)
            self._follow(planner, way)
            try:
                return self._run(batch)
            except Exception as error:
                if not (restore and oom.diagnose(oom.symptoms_of(error), "")):
                    raise
                traceback.clear_frames(error.__traceback__)  # They hold the step's tensors.
                restore()
                way, plan = self._leaner(planner, plan, error, retries)
                retries -= 1

    def _leaner(
        self, planner: Planner, plan: Plan, error: Exception, retries: int
    ) -> tuple[Way, Plan]:
        share = self._request.budget.share_used(model=plan.estimate.peak_bytes)
        way, leaner = planner.choose(LEANER * share, math.inf)
        if not retries or (leaner.estimate.peak_bytes or 0) >= (plan.estimate.peak_bytes or 0):
            tried = f"with {plan.summary}" if plan.summary else "and no leaner plan is possible"
            facts = f"The first step ran out of GPU memory, {tried}. The model is as it was."
            remedy = "Free the GPU, lower max_gpu_mb, or use a smaller model or batch."
            raise BudgetError(" ".join([facts, *leaner.notes, remedy])) from error
        return way, leaner

    def _plain(self) -> Any:
        self.plain = self.plain or keras_steps.make_function(self._model, self._mode)
        return self.plain

    def _follow(self, planner: Planner, way: Way) -> None:
        steps, model, mode = self._steps, self._model, self._mode
        self._split_step = None
        if way.rows:
            self._split_step = planner.split_step(
                way, lambda batch: steps.call(model, mode, self._plain(), batch)
            )
        elif way.segments:
            step = planner.recomputer(way).wrap(model.train_step)
            self._function = keras_steps.make_function(model, mode, step)
        else:
            self._function = self._plain()


def _size_of(batch: Any) -> int:
    shapes = (getattr(one, "shape", ()) for one in keras.tree.flatten(batch))
    return sum(math.prod(size or 1 for size in shape) for shape in shapes)


def _saving_state(steps: Steps, model: Any) -> Callable[[], None]:
    """Returns a function that puts the model's state back, from copies in host memory.

    A step that fails may have updated some variables, and on JAX has given their memory away.
    """
    variables = [*model.variables, *model.metrics_variables, *optimizer_state(model)]
    values = [np.array(keras.ops.convert_to_numpy(one)) for one in variables]
    random_state = steps.random_state()

    def restore() -> None:
        steps.set_random_state(random_state)
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)

    return restore

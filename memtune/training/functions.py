"""Calling a model's `fit`, `evaluate` or `predict` so that each of its steps follows a plan.

Keras's loop stays as it is, with its data and its callbacks. Only the function that it calls for
each batch is replaced, so the plan is made from the real first batch.
"""

import contextlib
import dataclasses
import functools
import math
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from memtune.backends.base import Backend
from memtune.backends.dataflow import Untraceable
from memtune.backends.steps import Mode, Steps, map_tensors
from memtune.budget.limits import AIM, LEANER, Budget
from memtune.compat import keras_copying, keras_steps, versions
from memtune.compat.keras_fit import Call
from memtune.core.text import describe_error
from memtune.errors import ArgumentError, BudgetError, MemtuneError, NoPlanError
from memtune.estimation.inputs import Inputs
from memtune.process import oom
from memtune.training.independence import NotIndependent
from memtune.training.plan import Plan
from memtune.training.planner import Planner
from memtune.training.streaming import Arrays
from memtune.training.undoing import saving_state
from memtune.training.way import Way

_MOST_RETRIES = 3
_STREAMED_FROM = 0.02  # Of the budget.
_MUCH_LARGER = 1.1
# Where the budget is enforced, a plan that is over it by less than a usual error is tried.
_MOST_IF_ENFORCED = 1.15
_METHODS = {Mode.TRAIN: "fit", Mode.TEST: "evaluate", Mode.PREDICT: "predict"}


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
        retries: Whether a first step that runs out of GPU memory is repeated with a leaner plan.
        savers: See `Inputs.of_fit`.
        on_plan: Is told of each plan before it runs.
        on_no_plan: Is told, as a clause, why a step runs without one.
    """

    budget: Budget
    approximate: bool = False
    aim: float = AIM
    retries: bool = True
    savers: tuple[type, ...] = ()
    on_plan: Callable[[Mode, Plan], None] = lambda mode, plan: None
    on_no_plan: Callable[[str], None] = _warn_of_no_plan


def why_not(steps: Steps, model: Any) -> str | None:
    """Says, as a clause, why a model cannot follow a plan."""
    if getattr(model, "steps_per_execution", 1) > 1:
        return "it is compiled with steps_per_execution above 1"
    return steps.why_not(model)


@contextlib.contextmanager
def planned(backend: Backend, request: Request, call: Call) -> Iterator[None]:
    """Has a call that is made in the block follow a plan. Its arguments may change first.

    Raises:
        ArgumentError: If the model cannot follow a plan.
        NoPlanError: If no plan fits. Nothing has been trained.
    """
    steps, model = backend.steps(), call.model
    if keras_steps.has_replaced_functions(model):  # This is validation, or a callback's call.
        yield
        return
    if reason := why_not(steps, model):
        raise ArgumentError(
            f"memtune cannot run this model in less memory, because {reason}. Change that, or "
            f"call model.{call.name} itself."
        )
    arrays, inputs = Arrays(), Inputs()
    if call.name == "fit":
        inputs = Inputs.of_fit(call.args, call.kwargs, request.savers)
    if backend.array_copies and (streamed := _streamed(request.budget, arrays, call)):
        call.args, call.kwargs = (), streamed
        inputs = dataclasses.replace(inputs, training_bytes=0, validation_bytes=0)
    with versions.needed_to(versions.PLANNING), contextlib.ExitStack() as stack:
        stack.enter_context(backend.arrays_on_host())
        stack.enter_context(steps.outputs_on_host())
        stack.enter_context(steps.freeing_at_once())
        for mode in Mode:
            own = inputs if mode is Mode.TRAIN else Inputs()
            function = _Function(steps, model, mode, request, own, arrays)
            function.may_refuse = call.name == _METHODS[mode]
            stack.enter_context(keras_steps.replacing_function(model, mode, function))
        yield


def _streamed(budget: Budget, arrays: Arrays, call: Call) -> dict[str, Any] | None:
    """Returns the arguments with their arrays streamed, if Keras's copies of those would matter."""
    given = call.given
    # A subclass's own method may read the data, and Keras explains arguments that make no sense.
    is_keras_own = call.is_keras_own and len(given) == len(call.args) + len(call.kwargs)
    size = sum(one.nbytes for one in keras.tree.flatten(given) if isinstance(one, np.ndarray))
    if not (is_keras_own and budget.ram_bytes) or size < _STREAMED_FROM * budget.ram_bytes:
        return None
    replaced = arrays.replace_in(given)
    return replaced if replaced.get("x") is not given.get("x") else None


@dataclass(frozen=True)
class _Step:
    """How batches run that have at most so many numbers, in all and in a row.

    Attributes:
        function: Takes a batch if `is_split`, and is otherwise called as Keras's own is.
    """

    sizes: tuple[float, float]
    function: Any
    is_split: bool = False

    def covers(self, sizes: tuple[float, float]) -> bool:
        return all(new <= _MUCH_LARGER * old for new, old in zip(sizes, self.sizes, strict=True))


class _Function:
    """Takes the place of `train_function`, `test_function` or `predict_function`.

    Attributes:
        plain: Keras's own, once there is one.
        may_refuse: False once any work has been done. The leanest plan is then better than none.
    """

    def __init__(
        self, steps: Steps, model: Any, mode: Mode, request: Request, inputs: Inputs, arrays: Arrays
    ) -> None:
        self.plain = getattr(model, f"{mode}_function")
        self.may_refuse = False
        self._steps, self._model, self._mode = steps, model, mode
        self._request, self._inputs, self._arrays = request, inputs, arrays
        self._planned: list[_Step] = []
        self._trainable: list[bool] = []

    def reset(self) -> None:
        """Forgets the plans, which were for the model as it was compiled before."""
        self.plain, self._planned = None, []

    def __call__(self, *args: Any) -> Any:
        steps = self._steps
        batch = self._arrays.look_up(steps.next_batch(args))
        # A compiled step stays as it was traced. An eager one follows a callback's changes at once.
        if steps.is_eager and (trainable := _trainable_in(self._model)) != self._trainable:
            self._planned, self._trainable = [], trainable
        sizes = _sizes_of(batch)  # Sequences may get longer from one batch to the next.
        step = next((one for one in self._planned if one.covers(sizes)), None)
        if step and not step.is_split and self._mode is not Mode.PREDICT:
            return steps.pass_on(step.function, args, batch)
        run = functools.partial(self._run, step) if step else self._start
        return steps.take_over(self._model, self._mode, args, lambda: run(batch))

    def _run(self, step: _Step, batch: Any) -> Any:
        if step.is_split:
            try:
                return step.function(batch)
            except NotIndependent:  # The model has changed, or differs for a batch of this size.
                if step not in self._planned:
                    raise
            earlier, self._planned = self._planned, []
            try:
                return self._start(batch)
            finally:
                self._planned += earlier
        result = self._steps.call(self._model, self._mode, step.function, batch)
        return map_tensors(self._steps.to_host, result) if self._mode is Mode.PREDICT else result

    def _start(self, batch: Any) -> Any:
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
            versions.refuse_if_missing(versions.PLANNING, error)
            is_known = isinstance(error, Untraceable)
            reason = str(error) if is_known else f"tracing its step raised {describe_error(error)}"
            planner = None
        if planner is None:
            self._planned.append(step := _Step((math.inf, math.inf), self._plain()))
            result = self._run(step, batch)  # If the model itself is at fault, this says so.
            request.on_no_plan(reason)
            return result
        way, plan = self._choose(planner)
        retries = _MOST_RETRIES if request.retries and request.budget.gpus else 0
        restore = saving_state(self._steps, model) if retries else None
        while True:
            request.on_plan(self._mode, plan)
            step = _Step(_sizes_of(batch), self._function_for(planner, way), bool(way.rows))
            try:
                result = self._run(step, batch)
            except Exception as error:
                if not (restore and oom.diagnose(oom.symptoms_of(error), "")):
                    raise
                traceback.clear_frames(error.__traceback__)  # They hold the step's tensors.
                restore()
                way, plan = self._leaner(planner, plan, error, retries)
                retries -= 1
            else:
                self._planned.append(step)
                return result

    def _choose(self, planner: Planner) -> tuple[Way, Plan]:
        may_refuse, self.may_refuse = self.may_refuse, False
        most = _MOST_IF_ENFORCED if self._request.budget.is_enforced else 1.0
        try:
            return planner.choose(self._request.aim, most)
        except NoPlanError as error:
            if may_refuse:
                raise
            warnings.warn(f"{error} Work has begun, so it goes on over budget.", stacklevel=2)
            return planner.choose(self._request.aim, math.inf)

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

    def _function_for(self, planner: Planner, way: Way) -> Any:
        steps, model, mode = self._steps, self._model, self._mode
        if way.rows:
            return planner.split_step(way, lambda one: steps.call(model, mode, self._plain(), one))
        if way.segments:
            step = planner.recomputer(way).wrap(model.train_step)
            return keras_steps.make_function(model, mode, step)
        return self._plain()


def _trainable_in(model: Any) -> list[bool]:
    return [one.trainable for one in (*keras_copying.all_layers(model), *model.weights)]


def _sizes_of(batch: Any) -> tuple[float, float]:
    """Returns how many numbers there are in a batch, and in one of its rows."""
    shapes = [tuple(getattr(one, "shape", ())) for one in keras.tree.flatten(batch)]
    known = [[size or 1 for size in shape] for shape in shapes]
    return sum(map(math.prod, known)), sum(math.prod(shape[1:]) for shape in known)

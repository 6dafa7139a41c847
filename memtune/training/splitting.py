"""Running a step on micro-batches, so that the optimizer and the metrics see one whole batch.

`OnePass` computes the loss of each micro-batch, and weights it by its share of the rows. That is
right only for a loss that averages over rows. `WholeLoss` gathers the outputs first, computes the
loss of the whole batch, and then runs each micro-batch again to pass that loss's gradient back. It
is right for any loss, and costs one more forward pass.

The loop is in Python, since a compiler or an executor would be free to overlap its turns.
"""

import abc
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from memtune.backends.scopes import RecordingScope
from memtune.backends.steps import Mode, Steps, Tensors, map_tensors, rows_of
from memtune.compat import keras_steps
from memtune.training.parts import Parts
from memtune.training.recomputing import Recomputer

Updates = dict[int, Any]
"""The values that a compiled function has assigned, by the `id` of their variables."""


def micro_batches(batch: Any, rows: int) -> Iterator[tuple[slice, float]]:
    """Yields each micro-batch's rows, and its share of the batch."""
    whole = rows_of(batch)
    for start in range(0, whole, rows):
        yield slice(start, start + rows), min(rows, whole - start) / whole


def take(structure: Any, rows: slice) -> Any:
    """Returns some rows of each tensor."""
    return map_tensors(lambda one: one[rows], structure)


def added_losses() -> Tensors:
    """Returns each loss that a layer has added inside the open scope, as a scalar."""
    losses = keras_steps.open_scope().losses
    return [keras.ops.sum(keras.ops.cast(one, keras.config.floatx())) for one in losses]


class SplitStep(abc.ABC):
    """Takes a batch, changes the model as its `train_step` or `test_step` would, and returns logs.

    Args:
        rows: The size of a micro-batch.
        is_kept: See `Steps.compile`.
    """

    def __init__(
        self, steps: Steps, model: Any, mode: Mode, rows: int, recomputer: Recomputer, is_kept: bool
    ) -> None:
        self._steps, self._model, self._rows, self._recomputer = steps, model, rows, recomputer
        self._is_training, self._is_kept = mode is Mode.TRAIN, is_kept
        self._weights = list(model.trainable_weights) if self._is_training else []
        self._update = steps.updater(model, self._weights, is_kept) if self._is_training else None
        self._of_metrics = set(map(id, model.metrics_variables))
        self._variables: dict[int, Any] = {}
        self._compiled: dict[tuple[str, int], Callable[..., Any]] = {}
        self._gradients: Tensors = []
        self._averages: Updates = {}

    def __call__(self, batch: Any) -> Any:
        if self._steps.is_eager and self._is_training:  # A callback may have frozen a layer.
            self._weights[:] = self._model.trainable_weights
        self._gradients, self._averages = [None] * len(self._weights), {}
        try:
            logs = self._run(*keras.utils.unpack_x_y_sample_weight(batch))
            for key, value in self._averages.items():
                self._variables[key].assign(value)
            if self._update and self._weights:
                self._update(self._gradients)
        finally:
            self._gradients, self._averages = [], {}
        return logs

    @abc.abstractmethod
    def _run(self, x: Any, y: Any, weight: Any) -> Any:
        """Passes all gradients and updates of a batch to `_collect`, and returns its logs."""

    def _call(self, method: Callable[..., Any], x: Any, *args: Any) -> Any:
        """Keras weights an output's loss by its rows only if their number is known in the trace."""
        key = method.__name__, rows_of(x)
        if key not in self._compiled:
            self._compiled[key] = self._steps.compile(self._model, method, self._is_kept)
        return self._compiled[key](x, *args)

    def _updates_in(self, scope: RecordingScope) -> Updates:
        self._variables.update(scope.assigned)
        return {key: scope.get_current_value(one) for key, one in scope.assigned.items()}

    def _differentiate(
        self, objective: Callable[[Tensors], tuple[Any, Any]], inputs: Tensors
    ) -> tuple[Tensors, Updates, Tensors, Any]:
        """Runs a function that returns a scalar and more.

        Returns:
            The weights' gradients, the updates, the gradients of `inputs`, and the rest.
        """

        def function(values: Tensors, inputs: Tensors) -> tuple[Any, tuple[Updates, Any]]:
            with RecordingScope(zip(self._weights, values, strict=True)) as scope:
                target, rest = objective(inputs)
            return target, (self._updates_in(scope), rest)

        if not self._weights:
            with self._steps.without_gradients():
                updates, rest = function([], inputs)[1]
            return [], updates, [], rest
        with self._recomputer.applied():
            of_weights, of_inputs, more = self._steps.gradients(function, self._weights, inputs)
        return of_weights, more[0], of_inputs, more[1]

    def _loss_and_logs(self, x: Any, y: Any, outputs: Any, weight: Any) -> tuple[Any, Any]:
        model = self._model
        loss = keras_steps.compute_loss(model, x, y, outputs, weight, self._is_training)
        if self._is_training:
            loss, outputs = model.optimizer.scale_loss(loss), self._steps.after_gradients(outputs)
        return loss, model.compute_metrics(x, y, outputs, sample_weight=weight)

    def _collect(self, gradients: Tensors, updates: Updates, share: float) -> None:
        """Seeds and metrics go on from one micro-batch to the next. Other state updates once."""
        for place in range(len(gradients)):
            total, gradient, gradients[place] = self._gradients[place], gradients[place], None
            if gradient is not None:
                self._gradients[place] = (
                    gradient if total is None else self._steps.add(total, gradient)
                )
        for key, value in updates.items():
            variable = self._variables[key]
            if key in self._of_metrics or keras_steps.is_seed(variable):
                variable.assign(value)
            elif keras.backend.is_float_dtype(variable.dtype):
                self._averages[key] = self._averages.get(key, 0) + share * value
            else:
                self._averages[key] = value


class OnePass(SplitStep):
    """See the module."""

    def _run(self, x: Any, y: Any, weight: Any) -> Any:
        for rows, share in micro_batches(x, self._rows):
            gradients, updates, _, logs = self._call(
                self._step, *take((x, y, weight), rows), _as_tensor(share)
            )
            self._collect(gradients, updates, share)
        return logs

    def _step(self, x: Any, y: Any, weight: Any, share: Any) -> Any:
        def objective(_: Tensors) -> tuple[Any, Any]:
            outputs = keras_steps.call(self._model, x, self._is_training)
            loss, logs = self._loss_and_logs(x, y, outputs, weight)
            return loss * keras.ops.cast(share, loss.dtype), logs

        return self._differentiate(objective, [])


class WholeLoss(SplitStep):
    """See the module. The losses that layers add are averaged over the micro-batches."""

    _outputs: Parts

    def _run(self, x: Any, y: Any, weight: Any) -> Any:
        at_start = self._steps.random_state()
        old_seeds: Updates = {}
        floats, others, added = self._gather(x, old_seeds)
        gradients, updates, upstream, logs = self._call(
            self._whole_loss, x, y, weight, floats, others, added
        )
        self._collect(gradients, updates, 1.0)
        if not self._weights:
            return logs
        of_outputs, of_added = upstream[: len(floats)], upstream[len(floats) :]
        del floats, others, upstream
        at_end, new_seeds = self._steps.random_state(), self._seeds(old_seeds)
        self._set_seeds(old_seeds, at_start)
        for rows, share in micro_batches(x, self._rows):
            shares = [None if one is None else one * share for one in of_added]
            gradients, updates, _, _ = self._call(
                self._pass_back, take(x, rows), [*take(of_outputs, rows), *shares]
            )
            self._collect(gradients, updates, share)
        self._set_seeds(new_seeds, at_end)
        return logs

    def _gather(self, x: Any, old_seeds: Updates) -> tuple[Tensors, Tensors, Tensors]:
        """Returns the parts of the whole batch's outputs, and the losses that layers add."""
        outputs, added = [], []
        for rows, share in micro_batches(x, self._rows):
            floats, others, losses, updates = self._call(self._forward, take(x, rows))
            outputs.append((floats, others))
            added.append([share * one for one in losses])
            if self._weights:  # The second pass will make the other updates.
                seeds = [key for key in updates if keras_steps.is_seed(self._variables[key])]
                updates = {key: updates[key] for key in seeds}
                old_seeds |= self._seeds(updates.keys() - old_seeds.keys())
            self._collect([], updates, share)
        floats, others = map_tensors(lambda *rows: keras.ops.concatenate(rows), *outputs)
        return floats, others, [sum(terms) for terms in zip(*added, strict=True)]

    def _seeds(self, keys: Any) -> Updates:
        return {
            key: self._steps.copy(keras_steps.stored_value(self._variables[key])) for key in keys
        }

    def _set_seeds(self, seeds: Updates, random_state: Any) -> None:
        self._collect([], seeds, 1.0)
        self._steps.set_random_state(random_state)

    def _call_model(self, x: Any) -> tuple[Tensors, Tensors, Tensors]:
        self._outputs = Parts(self._steps, keras_steps.call(self._model, x, self._is_training))
        return *self._outputs.release(), added_losses()

    def _forward(self, x: Any) -> tuple[Tensors, Tensors, Tensors, Updates]:
        with self._steps.without_gradients(), RecordingScope() as scope:
            results = self._call_model(x)
        return *results, self._updates_in(scope)

    def _whole_loss(
        self, x: Any, y: Any, weight: Any, floats: Tensors, others: Tensors, added: Tensors
    ) -> Any:
        def objective(inputs: Tensors) -> tuple[Any, Any]:
            keras_steps.set_losses(self._model, inputs[len(floats) :])
            outputs = self._outputs.join(inputs[: len(floats)], others)
            return self._loss_and_logs(x, y, outputs, weight)

        return self._differentiate(objective, [*floats, *added])

    def _pass_back(self, x: Any, upstream: Tensors) -> Any:
        def objective(_: Tensors) -> tuple[Any, None]:
            floats, _, added = self._call_model(x)
            pairs = zip([*floats, *added], upstream, strict=True)
            products = (one * gradient for one, gradient in pairs if gradient is not None)
            return sum(keras.ops.cast(keras.ops.sum(one), "float32") for one in products), None

        return self._differentiate(objective, [])


def _as_tensor(share: float) -> Any:
    """A Python number would make TensorFlow trace the function anew."""
    return keras.ops.convert_to_tensor(np.array(share, keras.config.floatx()))

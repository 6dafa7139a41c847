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
from memtune.backends.steps import Mode, Steps, Tensors, is_float, map_tensors, rows_of
from memtune.compat import keras_steps
from memtune.training.independence import Independence, added_losses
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


class SplitStep(abc.ABC):
    """Takes a batch, changes the model as its `train_step` or `test_step` would, and returns logs.

    Args:
        rows: The size of a micro-batch.
        independence: Is asked whether each batch may be split.
    """

    def __init__(
        self,
        steps: Steps,
        model: Any,
        mode: Mode,
        rows: int,
        recomputer: Recomputer,
        independence: Independence,
    ) -> None:
        self._steps, self._model, self._rows, self._recomputer = steps, model, rows, recomputer
        self._is_training, self._independence = mode is Mode.TRAIN, independence
        self._weights = list(model.trainable_weights) if self._is_training else []
        self._update = steps.updater(model, self._weights) if self._is_training else None
        self._of_metrics = set(map(id, model.metrics_variables))
        self._variables: dict[int, Any] = {}
        self._compiled: dict[tuple[str, int], Callable[..., Any]] = {}
        self._gradients: Tensors = []
        self._new_state: Updates = {}
        self._unchecked: Any = None

    def __call__(self, batch: Any) -> Any:
        """Raises `NotIndependent`, having changed nothing, if this batch may not be split."""
        self._gradients, self._unchecked = [None] * len(self._weights), batch
        try:
            logs = self._run(*keras.utils.unpack_x_y_sample_weight(batch))
            for key, value in self._new_state.items():
                self._variables[key].assign(value)
            if self._update and self._weights:
                self._update(self._gradients)
            if self._of_metrics & self._new_state.keys():  # Layers have updated these.
                results = self._model.get_metrics_result()
                logs = {name: results.get(name, value) for name, value in logs.items()}
        finally:
            self._gradients, self._new_state, self._unchecked = [], {}, None
        return logs

    @abc.abstractmethod
    def _run(self, x: Any, y: Any, weight: Any) -> Any:
        """Passes all gradients and updates of a batch to `_collect`, and returns its logs."""

    def _call(self, method: Callable[..., Any], x: Any, *args: Any) -> Any:
        """Keras weights an output's loss by its rows only if their number is known in the trace."""
        key = method.__name__, rows_of(x)
        if key not in self._compiled:
            self._compiled[key] = self._steps.compile(self._model, method)
        batch, self._unchecked = self._unchecked, None
        if batch is None:
            return self._compiled[key](x, *args)
        with self._independence.still_holding(batch, self._rows, isinstance(self, WholeLoss)):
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
        """Seeds and compiled metrics go on from one micro-batch to the next. The rest waits."""
        for place in range(len(gradients)):
            total, gradient, gradients[place] = self._gradients[place], gradients[place], None
            if gradient is not None:
                self._gradients[place] = (
                    gradient if total is None else self._steps.add(total, gradient)
                )
        for key, value in updates.items():
            variable, fact = self._variables[key], self._independence.state.get(key)
            if keras_steps.is_seed(variable) or (key in self._of_metrics and fact is None):
                variable.assign(value)
            elif not is_float(variable) or (fact and fact.is_constant):
                self._new_state[key] = value
            elif fact and fact.added_to:
                old = self._steps.read(keras_steps.stored_value(variable))
                self._new_state[key] = self._new_state.get(key, old) + (value - old)
            else:
                self._new_state[key] = self._new_state.get(key, 0) + share * value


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

"""Deciding whether a model's step may run in micro-batches.

It may if, for each batch size that will run, its forward pass is shown to do only this:

- Each row of each output depends on that row of the inputs alone.
- Each loss that a layer adds is an average over rows.
- Each variable that it assigns to is a seed, or gets such an average, or has a sum over the rows
  added to it.

`rows` shows that from traces. What it cannot show is not split.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from memtune.backends.keras_weights import layer_paths
from memtune.backends.programs import Node, Unreadable
from memtune.backends.scopes import RecordingScope
from memtune.backends.steps import Mode, Steps, Tensors, as_symbolic, map_tensors, rows_of
from memtune.compat import keras_steps, versions
from memtune.core.text import describe_error
from memtune.training import averages
from memtune.training.parts import Parts
from memtune.training.rows import Comparison, Fact, Kind, new_for_one_row
from memtune.training.undoing import python_states, undone

_REFERENCE_ROWS = 2  # With one row, an axis could not be told from broadcasting.
_NO_ROWS = "its tensors do not all have the same number of rows"


class NotIndependent(Exception):
    """A batch may not be split. The message is a clause that says why."""


@dataclass(frozen=True)
class _Trace:
    """A forward pass.

    Attributes:
        state: For each variable that is assigned to, by `id`: it, its old value and its new one.
        structure: How to put outputs together.
    """

    outputs: list[Node]
    losses: list[Node]
    state: dict[int, tuple[Any, Node | None, Node]]
    effects: list[tuple[int, str]]
    structure: Parts
    dtypes: list[str]

    @property
    def results(self) -> list[Node]:
        return [*self.outputs, *self.losses, *(new for _, _, new in self.state.values())]

    @property
    def outline(self) -> object:
        return self.dtypes, len(self.losses), list(self.state)


class Independence:
    """What is shown of one of a model's steps, as the model is now, for batches like one.

    Args:
        training: Whether layers behave as in training.

    Attributes:
        state: What the forward pass assigns to each variable but the seeds, by `id`.
        has_batch_statistics: Whether it keeps state that depends on the rows.
    """

    def __init__(self, steps: Steps, model: Any, mode: Mode, batch: Any, training: bool) -> None:
        self._steps, self._model, self._mode, self._training = steps, model, mode, training
        self._calls: set[object] = set()
        self.has_batch_statistics = False
        self._start_over(batch)

    def _start_over(self, batch: Any) -> None:
        self._row = map_tensors(lambda one: one[:1], batch) if _has_rows(batch) else None
        self._traced: _Trace | None = None
        self._shown = {_REFERENCE_ROWS}
        self.state: dict[int, Fact] = {}

    def require(self, whole: int, part: int | None = None) -> None:
        """Shows it for a batch of so many rows, and for its micro-batches.

        Raises:
            NotIndependent: If it cannot be shown.
        """
        for rows in [max(whole, _REFERENCE_ROWS + 1), part, part and whole % part]:
            if rows and rows not in self._shown:
                self._compare(rows)
                self._shown.add(rows)

    @contextlib.contextmanager
    def still_holding(self, batch: Any, part: int, has_whole_loss: bool) -> Iterator[None]:
        """Covers a step's first micro-batch, which must change no variable.

        If the layers' Python code does anything new there, as after a callback has set one of
        their attributes, all is shown again.

        Raises:
            NotIndependent: If this batch may not be split, as the model is now.
        """
        if not _has_rows(batch):
            raise NotIndependent(_NO_ROWS)
        if rows_of(batch) <= part:
            yield
            return
        self.require(rows_of(batch), part)
        random_state = self._steps.random_state()
        with self._steps.listing_calls() as calls:
            yield
        try:
            if self._calls and not calls <= self._calls:
                self._start_over(batch)
                self.require(rows_of(batch), part)
                if self.needs_whole_loss() and not has_whole_loss:
                    raise NotIndependent("its loss is no longer an average over rows")
        except NotIndependent:
            self._steps.set_random_state(random_state)
            raise
        self._calls |= calls

    def effects(self) -> list[tuple[str, str]]:
        """Returns what layers do outside Keras's variables, as their paths and predicates."""
        paths = layer_paths(self._model)
        with contextlib.suppress(NotIndependent):
            return [(paths.get(layer, ""), what) for layer, what in self._reference().effects]
        return []

    def needs_whole_loss(self) -> bool:
        """Tells whether the loss or a metric is anything but a known average over rows.

        Raises:
            NotIndependent: If they need more of the forward pass than its outputs.
        """
        if self._mode is Mode.PREDICT:
            return False
        model, is_average = self._model, averages.has_metrics_of_rows(self._model)
        rows = np.zeros(_REFERENCE_ROWS, "int32")
        batch = map_tensors(lambda one: keras.ops.take(one, rows, axis=0), self._row)

        def note_loss(loss: Any, y_true: Any, y_pred: Any) -> None:
            nonlocal is_average
            is_average &= averages.is_average_over_rows(loss, y_true, y_pred)

        def compute(batch: Any, parts: Tensors) -> Any:
            x, y, weight = keras.utils.unpack_x_y_sample_weight(batch)
            floats = sum(map(keras.backend.is_float_dtype, trace.dtypes))
            outputs = trace.structure.join(parts[:floats], parts[floats:])
            with RecordingScope(), keras_steps.before_losses(note_loss):
                keras_steps.set_losses(model, [keras.ops.zeros(()) for _ in trace.losses])
                loss = keras_steps.compute_loss(model, x, y, outputs, weight, self._training)
                return loss, model.compute_metrics(x, y, outputs, sample_weight=weight)

        # A tensor that a layer has kept from the trace cannot be used outside it.
        with self._tracing("its loss cannot be computed from the outputs alone, since that"):
            trace = self._trace(_REFERENCE_ROWS)
            shapes = (one.shape for one in trace.outputs)
            parts = list(map(keras.ops.ones, shapes, trace.dtypes))
            compute(batch, parts)
        if not is_average and trace.state.keys() - set(map(id, model.metrics_variables)):
            raise NotIndependent("its loss could read a variable before the layers have updated it")
        return not is_average

    def _reference(self) -> _Trace:
        if self._row is None:
            raise NotIndependent(_NO_ROWS)
        if self._traced is None:
            with self._tracing(f"on {_REFERENCE_ROWS} rows, it"):
                self._traced = self._trace(_REFERENCE_ROWS)
        return self._traced

    def _compare(self, rows: int) -> None:
        reference = self._reference()
        with self._tracing(f"on {rows} row{'s' * (rows > 1)}, it"):
            trace = self._trace(rows)
        for layer, what in [*trace.effects, *reference.effects]:
            self.has_batch_statistics |= "state" in what
            raise self._blame(layer, what)
        shapes = [(rows, *one.shape[1:]) for one in reference.outputs]
        if trace.outline != reference.outline:
            raise NotIndependent(f"the model runs differently for a batch of {rows}")
        if rows > 1:
            self._judge(Comparison(rows, _REFERENCE_ROWS), trace, reference)
        elif node := new_for_one_row(trace.results, reference.results):
            raise self._blame(node.layer, f"runs differently for a single row ({node.name})")
        if shapes != [one.shape for one in trace.outputs]:
            raise NotIndependent(f"for a batch of {rows}, an output does not have as many rows")

    def _judge(self, comparison: Comparison, trace: _Trace, reference: _Trace) -> None:
        def refuse(fact: Fact, otherwise: str) -> NotIndependent:
            is_mixed = fact.kind is Kind.MIXED
            return self._blame(*fact.problem) if is_mixed else NotIndependent(otherwise)

        for key, (variable, old, new) in trace.state.items():
            fact = comparison.fact(new, reference.state[key][2])
            if variable.trainable:  # Its gradient would be taken at another value.
                raise NotIndependent(f"a layer assigns to the weight {variable.path}")
            if self._mode is Mode.PREDICT or not (fact.is_mean or (old and fact.added_to is old)):
                self.has_batch_statistics = True
                raise NotIndependent(f"{variable.path} would get another value")
            self.state[key] = fact
            self.has_batch_statistics |= not fact.is_constant
        for fact in map(comparison.fact, trace.outputs, reference.outputs):
            if fact != Fact(Kind.ROWS):
                raise refuse(fact, "an output does not have one row for each row of the inputs")
        for fact in map(comparison.fact, trace.losses, reference.losses):
            if not (fact.is_mean or self._mode is Mode.PREDICT):
                raise refuse(fact, "a layer adds a loss that is not an average over rows")

    def _blame(self, layer: int, what: str) -> NotIndependent:
        path = layer_paths(self._model).get(layer)
        return NotIndependent(f"the layer {path} {what}" if path else f"the model {what}")

    @contextlib.contextmanager
    def _tracing(self, subject: str) -> Iterator[None]:
        try:
            with undone(self._steps, self._model), self._steps.tracing(self._model):
                yield
        except Unreadable as error:
            raise self._blame(*error.args) from None
        except Exception as error:
            versions.refuse_if_missing(versions.PLANNING, error)
            raise NotIndependent(f"{subject} raises {describe_error(error)}") from error

    def _trace(self, rows: int) -> _Trace:
        steps, model = self._steps, self._model
        x = as_symbolic(keras.utils.unpack_x_y_sample_weight(self._row)[0], rows)
        given = [one for one in keras.tree.flatten(x) if one is not None]
        every = [*model.variables, *model.metrics_variables, *keras_steps.global_seeds()]
        variables = list({id(one): one for one in every}.values())
        found: list[Any] = []

        def forward(tensors: Tensors, values: Tensors) -> Tensors:
            inputs = iter(tensors)
            leaves = [None if one is None else next(inputs) for one in keras.tree.flatten(x)]
            batch = keras.tree.pack_sequence_as(x, leaves)
            with RecordingScope(zip(variables, values, strict=True)) as scope:
                outputs = keras_steps.call(model, batch, self._training)
                losses = added_losses()
                if self._mode is Mode.PREDICT and averages.is_overridden(model, "predict_step"):
                    outputs = steps.run_once(model, self._mode, model.predict_step, (batch,))
            structure = Parts(steps, outputs)
            parts = [one for group in structure.release() for one in group]
            dtypes = [keras.backend.standardize_dtype(one.dtype) for one in parts]
            assigned = [one for one in scope.assigned.values() if not keras_steps.is_seed(one)]
            found[:] = structure, dtypes, assigned
            return [*parts, *map(scope.get_current_value, assigned), *losses]

        before = python_states()
        program = steps.trace(model, forward, given, variables)
        if python_states() != before:
            program.effects.append((0, "draws from Python's or NumPy's generator"))
        structure, dtypes, assigned = found
        results = iter(program.results)
        old = dict(zip(map(id, variables), program.variables, strict=True))
        outputs = [next(results) for _ in dtypes]
        state = {id(one): (one, old.get(id(one)), next(results)) for one in assigned}
        return _Trace(outputs, list(results), state, program.effects, structure, dtypes)


def _has_rows(batch: Any) -> bool:
    sizes = {tuple(one.shape[:1]) for one in keras.tree.flatten(batch) if one is not None}
    return len(sizes) == 1 and sizes != {()}


def added_losses() -> Tensors:
    """Returns each loss that a layer has added inside the open scope, as a scalar."""
    losses = keras_steps.open_scope().losses
    return [keras.ops.sum(keras.ops.cast(one, keras.config.floatx())) for one in losses]

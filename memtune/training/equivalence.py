"""Checking a way to run a step against the plain step, on a few rows."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from memtune.backends.scopes import RecordingScope
from memtune.backends.steps import Mode, Steps, is_float, map_tensors, rows_of
from memtune.compat import keras_copying, keras_steps
from memtune.training import averages
from memtune.training.noise import FixedNoise
from memtune.training.splitting import added_losses, micro_batches, take
from memtune.training.undoing import Effects, as_floats, read, undone

# As shares of a tensor's size. Sums in another order differ by much less, and a layer that mixes
# rows by much more. A GPU multiplies float32 with 10 bits, and chooses kernels by the batch size.
_TOLERANCE, _ON_GPU, _WITH_16_BITS = 1e-3, 1e-2, 6e-2
# A gradient that should be zero, as a bias's before a normalisation, holds only rounding errors.
_SHARE_OF_ALL = 0.01
_RAISED = 0.5


def varied_rows(batch: Any, rows: int) -> Any:
    """Returns the first rows of a batch, changed so that no two are alike.

    Equal rows, or rows without padding, would hide a layer or a loss that mixes them.
    """
    noise = np.random.default_rng(0)
    places = np.arange(rows) % rows_of(batch)

    def vary(tensor: Any) -> Any:
        if keras.backend.standardize_dtype(tensor.dtype) == "string":
            return keras.ops.take(tensor, places, axis=0)
        array = read(tensor[:rows])[places]
        if is_float(tensor):  # Zeros stay, since they may be padding.
            array = (array * noise.uniform(0.5, 1, array.shape)).astype(array.dtype)
        if array.ndim > 1:
            array[-1, (array.shape[1] + 1) // 2 :] = 0
        return keras.ops.convert_to_tensor(array, keras.backend.standardize_dtype(tensor.dtype))

    x, *rest = batch if isinstance(batch, tuple | list) else (batch,)
    return map_tensors(vary, x), *map_tensors(lambda one: keras.ops.take(one, places, axis=0), rest)


class Check:
    """Compares other ways to run one of a model's steps with the plain one.

    Args:
        batch: A few rows.

    Attributes:
        has_other_state: Whether a way has given another value to a layer's variable, as splitting
            does to batch statistics.
    """

    def __init__(self, steps: Steps, model: Any, mode: Mode, batch: Any, on_gpu: bool) -> None:
        self._steps, self._model, self._mode, self._batch = steps, model, mode, batch
        layers = list(keras_copying.all_layers(model))
        self._variances = {
            id(one.moving_mean): one.moving_variance
            for one in layers
            if isinstance(one, keras.layers.BatchNormalization) and one.built
        }
        kinds = {layer.compute_dtype for layer in layers}
        self._is_coarse = bool(kinds & {"float16", "bfloat16"})
        self._tolerance = _WITH_16_BITS if self._is_coarse else _ON_GPU if on_gpu else _TOLERANCE
        self.has_other_state = False
        self._plain = self._observe(self._plain_step)

    def _plain_step(self, batch: Any) -> Any:
        step = getattr(self._model, f"{self._mode}_step")
        return self._steps.run_once(self._model, self._mode, step, batch)

    def _conditions(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _observe(self, step: Callable[[Any], Any]) -> Effects:
        effects = Effects()
        with undone(self._steps, self._model, effects), self._conditions():
            effects.results = map_tensors(read, step(self._batch))
        return effects

    def updates(self, variable: Any) -> bool:
        """Tells whether the plain step has assigned to a variable."""
        return id(variable) in self._plain.changes

    def difference(self, make_step: Callable[[], Callable[[Any], Any]]) -> str | None:
        """Says, as a clause, how another way differs. Returns `None` if it does not.

        Args:
            make_step: Is called for each run, since a step may keep what it has traced.
        """
        if self._plain.uses_python_random:
            return "its step would draw more often from Python's or NumPy's generator"
        return self._compare(self._plain, self._observe(make_step()))

    def _compare(self, plain: Effects, other: Effects) -> str | None:
        if self._any_differ(plain.other_state, other.other_state):
            self.has_other_state = True
            return "it gives another value to state that is not a Keras variable"
        of_metrics = set(map(id, self._model.metrics_variables))
        for key in sorted(plain.changes | other.changes, key=of_metrics.__contains__):
            variable = (plain.changes.get(key) or other.changes[key])[0]
            # With 16 bits, rounding may change which class wins, and so an accuracy.
            if self._may_differ(variable) or (key in of_metrics and self._is_coarse):
                continue
            first, second = (one.changes.get(key, (None, None))[1] for one in (plain, other))
            if self._differ(first, second, 1e-3 * self._scale_of(variable)):
                self.has_other_state |= key not in of_metrics
                name = "the loss or a metric" if key in of_metrics else variable.path
                return f"it gives {name} another value"
        first, second = (_comparable(one.results, self._is_coarse) for one in (plain, other))
        if self._any_differ(first, second):
            return "it gives other results"
        whole = float(np.hypot.reduce([0.0, *map(_norm, plain.gradients)]))
        if self._any_differ(plain.gradients, other.gradients, _SHARE_OF_ALL * whole):
            return "it gives other gradients"
        return None

    def _scale_of(self, variable: Any) -> float:
        """The mean of normalised values holds only rounding errors, so their spread counts too."""
        variance = self._variances.get(id(variable))
        spread = 0.0 if variance is None else _norm(np.sqrt(as_floats(read(variance))))
        return _norm(read(variable)) + spread

    def _may_differ(self, variable: Any) -> bool:
        return False

    def _any_differ(self, plain: list[Any], other: list[Any], least: float = 0.0) -> bool:
        pairs = zip(plain, other, strict=False)
        return len(plain) != len(other) or any(self._differ(*pair, least) for pair in pairs)

    def _differ(self, plain: Any, other: Any, least: float) -> bool:
        if plain is None or other is None:
            return _norm(plain) + _norm(other) > self._tolerance * least
        if plain.shape != other.shape or plain.dtype.kind in "OSU":
            return not np.array_equal(plain, other)
        error = _norm(as_floats(plain) - as_floats(other))
        return not error <= self._tolerance * (_norm(plain) + least)  # NaN proves nothing.


class SplitCheck(Check):
    """The check for micro-batches, of one row fewer than its batch. Those draw other numbers.

    Attributes:
        averages_rows: Whether each loss and metric is known to be an average over rows.
    """

    def __init__(self, steps: Steps, model: Any, mode: Mode, batch: Any, on_gpu: bool) -> None:
        self.averages_rows, self._adds_losses = averages.has_metrics_of_rows(model), False
        self._noise = FixedNoise(rows_of(batch))
        self._rank = self._noise.ranks[0]
        with (
            keras_steps.before_losses(self._note_loss),
            keras_steps.before_added_losses(lambda: setattr(self, "_adds_losses", True)),
        ):
            super().__init__(steps, model, mode, batch, on_gpu)

    def _note_loss(self, loss: Any, y_true: Any, y_pred: Any) -> None:
        self.averages_rows &= averages.is_average_over_rows(loss, y_pred)

    @contextlib.contextmanager
    def _conditions(self) -> Iterator[None]:
        """A callback may raise a factor from zero, and only then would its term be seen."""
        for one in self._model.non_trainable_weights:
            if is_float(one) and set(one.shape) <= {1} and abs(read(one)).max() < _RAISED:
                one.assign(np.full(one.shape, _RAISED))
        with self._noise.applied(self._rank):
            yield

    def _may_differ(self, variable: Any) -> bool:
        return keras_steps.is_seed(variable)

    def difference(self, make_step: Callable[[], Callable[[Any], Any]]) -> str | None:
        if self._plain.uses_backend_random:
            return "its step would draw other numbers from PyTorch's own generator"
        found = self._difference_of_added_losses() or super().difference(make_step)
        first, *others = self._noise.ranks
        while others and not found:
            self._rank = others.pop()
            found = self._compare(self._observe(self._plain_step), self._observe(make_step()))
        self._rank = first
        return found

    def _difference_of_added_losses(self) -> str | None:
        """Each is compared alone, since a sum over a few rows may be lost in the whole loss."""
        if not self._adds_losses or self._mode is Mode.PREDICT:
            return None

        def forward(x: Any) -> Any:
            with self._steps.without_gradients(), RecordingScope():
                keras_steps.call(self._model, x, self._mode is Mode.TRAIN)
                return added_losses()

        def losses(x: Any) -> Any:
            run = self._steps.compile(self._model, forward, is_kept=False)
            with undone(self._steps, self._model), self._conditions():
                return np.array(list(map(read, run(x))))

        x = keras.utils.unpack_x_y_sample_weight(self._batch)[0]
        whole, parts = losses(x), micro_batches(x, rows_of(x) - 1)
        if not whole.all():
            return "a loss that a layer adds could change, and it is zero on the rows of the check"
        average = np.sum([share * losses(take(x, rows)) for rows, share in parts], axis=0)
        if self._any_differ(list(whole), list(average)):
            return "a loss that a layer adds, which is not an average over rows, would change"
        return None


def _norm(array: Any) -> float:
    return 0.0 if array is None else float(np.linalg.norm(as_floats(array).ravel()))


def _comparable(results: Any, only_loss: bool) -> list[Any]:
    if only_loss and isinstance(results, dict) and "loss" in results:
        return [results["loss"]]
    return list(keras.tree.flatten(results))

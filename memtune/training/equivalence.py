"""Checking a step that recomputes activations against the plain step, on a few rows.

Both run the same operations on the same shapes, and so round alike. The check finds a layer that
does something else in its second run, or passes a tensor on by other means than its result.
"""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from memtune.backends.steps import Mode, Steps, is_float, map_tensors, rows_of
from memtune.compat import keras_copying
from memtune.training.undoing import Effects, as_floats, read, undone

# As shares of a tensor's size. A compiler may fuse the two steps differently.
_TOLERANCE, _ON_GPU, _WITH_16_BITS = 1e-3, 1e-2, 6e-2
# A gradient that should be zero, as a bias's before a normalisation, holds only rounding errors.
_SHARE_OF_ALL = 0.01


def varied_rows(batch: Any, rows: int) -> Any:
    """Returns the first rows of a batch, changed so that no two are alike.

    Rows without padding would hide a mask that gets lost.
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
    """Compares other training steps of a model with its own, on a batch of a few rows."""

    def __init__(self, steps: Steps, model: Any, batch: Any, on_gpu: bool) -> None:
        self._steps, self._model, self._batch = steps, model, batch
        layers = list(keras_copying.all_layers(model))
        self._variances = {
            id(one.moving_mean): one.moving_variance
            for one in layers
            if isinstance(one, keras.layers.BatchNormalization) and one.built
        }
        kinds = {layer.compute_dtype for layer in layers}
        self._is_coarse = bool(kinds & {"float16", "bfloat16"})
        self._tolerance = _WITH_16_BITS if self._is_coarse else _ON_GPU if on_gpu else _TOLERANCE
        self._plain = self._observe(model.train_step)

    def _observe(self, step: Callable[..., Any]) -> Effects:
        steps, model, effects = self._steps, self._model, Effects()
        with undone(steps, model, effects):
            effects.results = map_tensors(
                read, steps.run_once(model, Mode.TRAIN, step, self._batch)
            )
        return effects

    def difference(self, step: Callable[..., Any]) -> str | None:
        """Says, as a clause, how another `train_step` differs. Returns `None` if it does not."""
        if self._plain.uses_python_random:
            return "its step would draw more often from Python's or NumPy's generator"
        plain, other = self._plain, self._observe(step)
        if self._any_differ(plain.other_state, other.other_state):
            return "it gives another value to state that is not a Keras variable"
        of_metrics = set(map(id, self._model.metrics_variables))
        for key in sorted(plain.changes | other.changes, key=of_metrics.__contains__):
            variable = (plain.changes.get(key) or other.changes[key])[0]
            # With 16 bits, rounding may change which class wins, and so an accuracy.
            if key in of_metrics and self._is_coarse:
                continue
            first, second = (one.changes.get(key, (None, None))[1] for one in (plain, other))
            if self._differ(first, second, 1e-3 * self._scale_of(variable)):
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


def _norm(array: Any) -> float:
    return 0.0 if array is None else float(np.linalg.norm(as_floats(array).ravel()))


def _comparable(results: Any, only_loss: bool) -> list[Any]:
    if only_loss and isinstance(results, dict) and "loss" in results:
        return [results["loss"]]
    return list(keras.tree.flatten(results))

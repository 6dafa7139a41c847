"""Checking a way to run a step against the plain step, on a few rows, and leaving no trace."""

import contextlib
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from memtune.backends.keras_weights import optimizers_of
from memtune.backends.steps import Mode, Steps, Tensors, is_float, map_tensors, rows_of
from memtune.compat import keras_copying, keras_steps

# As shares of a tensor's size. Sums in another order differ by much less, and a layer that mixes
# rows by much more. A GPU multiplies float32 with 10 bits, and chooses kernels by the batch size.
_TOLERANCE, _ON_GPU, _WITH_16_BITS = 1e-3, 1e-2, 6e-2
# A gradient that should be zero, as a bias's before a normalisation, holds only rounding errors.
_SHARE_OF_ALL = 0.01


@dataclass
class Effects:
    """What one step has computed.

    Attributes:
        results: Its logs or outputs.
        changes: Each variable that it has assigned to, by `id`, and what it has added.
        other_state: See `Steps.undoing_own_state`.
        uses_python_random: Whether it has drawn from Python's or NumPy's global generator.
    """

    gradients: list[Any] = field(default_factory=list)
    results: Any = None
    changes: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    other_state: list[Any] = field(default_factory=list)
    uses_python_random: bool = False


@contextlib.contextmanager
def undone(steps: Steps, model: Any, effects: Effects | None = None) -> Iterator[None]:
    """Runs a block with optimizers that change nothing, and then undoes what it has changed."""
    old: dict[int, tuple[Any, Any]] = {}
    states, backend_state = _python_states(), steps.random_state()

    def remember(variable: Any) -> None:
        if id(variable) not in old and keras_steps.open_scope() is None:
            old[id(variable)] = variable, _read(variable)

    def record(gradients: Tensors) -> None:
        if effects is not None:
            effects.gradients += [None if one is None else _read(one) for one in gradients]

    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # The real step will warn.
        stack.callback(lambda: [variable.assign(value) for variable, value in old.values()])
        stack.callback(steps.set_random_state, backend_state)
        stack.callback(random.setstate, states[0])
        stack.callback(np.random.set_state, states[1])
        read_other_state = stack.enter_context(steps.undoing_own_state(model))
        stack.enter_context(keras_copying.before_assignment(remember))
        for optimizer in optimizers_of(model):
            stack.enter_context(steps.recording_gradients(optimizer, record))
        model.reset_metrics()
        yield
        if effects is not None:
            of_metrics = set(map(id, model.metrics_variables))
            for key, (variable, value) in old.items():
                change = _as_floats(_read(variable)) - _as_floats(value) * (key not in of_metrics)
                effects.changes[key] = variable, change
            effects.other_state = list(map(_read, read_other_state()))
            effects.uses_python_random = repr(_python_states()) != repr(states)


def _python_states() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state()


def _read(value: Any) -> Any:
    return np.array(keras.ops.convert_to_numpy(keras.ops.convert_to_tensor(value)))


def _as_floats(array: Any) -> Any:
    return np.asarray(array, np.float64 if array.dtype.itemsize > 4 else np.float32)


def varied_rows(batch: Any, rows: int) -> Any:
    """Returns the first rows of a batch, changed so that no two are alike.

    Equal rows, or rows without padding, would hide a layer or a loss that mixes them.
    """
    noise = np.random.default_rng(0)
    places = np.arange(rows) % rows_of(batch)

    def vary(tensor: Any) -> Any:
        if keras.backend.standardize_dtype(tensor.dtype) == "string":
            return keras.ops.take(tensor, places, axis=0)
        array = _read(tensor[:rows])[places]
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
        has_fixed_noise: Whether random layers are held fixed, as micro-batches draw other numbers.

    Attributes:
        averages_rows: Whether each loss and metric is one of Keras's own that is known to be an
            average over rows. A mask makes it an average over tokens, of which rows have more or
            fewer, and no sample of rows can show what the user's own function does with others.
        has_other_state: Whether a way has given another value to a layer's variable, as splitting
            does to batch statistics.
    """

    def __init__(
        self, steps: Steps, model: Any, mode: Mode, batch: Any, has_fixed_noise: bool, on_gpu: bool
    ) -> None:
        self._steps, self._model, self._batch = steps, model, batch
        self._has_fixed_noise = has_fixed_noise
        kinds = {layer.compute_dtype for layer in keras_copying.all_layers(model)}
        self._is_coarse = bool(kinds & {"float16", "bfloat16"})
        self._tolerance = _WITH_16_BITS if self._is_coarse else _ON_GPU if on_gpu else _TOLERANCE
        self.averages_rows, self.has_other_state = _has_only_keras_metrics(model), False
        step = getattr(model, f"{mode}_step")
        with keras_steps.before_losses(self._note_loss):
            self._plain = self._observe(lambda one: steps.run_once(model, mode, step, one))

    def _note_loss(self, loss: Any, y_true: Any, y_pred: Any) -> None:
        self.averages_rows &= (
            _is_of_keras(loss)
            and loss.reduction in ("sum_over_batch_size", "mean")
            and not keras_steps.ignores_a_class(loss)
            and all(keras_steps.mask_of(one) is None for one in keras.tree.flatten(y_pred))
        )

    def _observe(self, step: Callable[[Any], Any]) -> Effects:
        effects = Effects()
        with (
            undone(self._steps, self._model, effects),
            keras_steps.same_noise_in_every_row() if self._has_fixed_noise else nullcontext(),
        ):
            effects.results = map_tensors(_read, step(self._batch))
        return effects

    def updates(self, variable: Any) -> bool:
        """Tells whether the plain step has assigned to a variable."""
        return id(variable) in self._plain.changes

    def difference(self, step: Callable[[Any], Any], repeats_calls: bool) -> str | None:
        """Says, as a clause, how another way differs. Returns `None` if it does not.

        Args:
            repeats_calls: Whether that way calls layers twice on the same rows.
        """
        plain, other = self._plain, self._observe(step)
        if repeats_calls and plain.uses_python_random and other.uses_python_random:
            return "its step draws from Python's or NumPy's generator, and would draw twice"
        of_metrics = set(map(id, self._model.metrics_variables))
        for key in sorted(plain.changes | other.changes, key=of_metrics.__contains__):
            variable = (plain.changes.get(key) or other.changes[key])[0]
            is_exempt = self._has_fixed_noise and keras_steps.is_seed(variable)
            # With 16 bits, rounding may change which class wins, and so an accuracy.
            if is_exempt or (key in of_metrics and self._is_coarse):
                continue
            first, second = (one.changes.get(key, (None, None))[1] for one in (plain, other))
            if self._differ(first, second, 1e-3 * _norm(_read(variable))):
                self.has_other_state |= key not in of_metrics
                return f"it gives {variable.path} another value"
        first, second = (_comparable(one.results, self._is_coarse) for one in (plain, other))
        if self._any_differ(first, second):
            return "it gives other results"
        if self._any_differ(plain.other_state, other.other_state):
            return "it gives another value to state that is not a Keras variable"
        whole = float(np.hypot.reduce([0.0, *map(_norm, plain.gradients)]))
        if self._any_differ(plain.gradients, other.gradients, _SHARE_OF_ALL * whole):
            return "it gives other gradients"
        return None

    def _any_differ(self, plain: list[Any], other: list[Any], least: float = 0.0) -> bool:
        pairs = zip(plain, other, strict=False)
        return len(plain) != len(other) or any(self._differ(*pair, least) for pair in pairs)

    def _differ(self, plain: Any, other: Any, least: float) -> bool:
        if plain is None or other is None:
            return _norm(plain) + _norm(other) > self._tolerance * least
        if plain.shape != other.shape or plain.dtype.kind in "OSU":
            return not np.array_equal(plain, other)
        error = _norm(_as_floats(plain) - _as_floats(other))
        return not error <= self._tolerance * (_norm(plain) + least)  # NaN proves nothing.


def _norm(array: Any) -> float:
    return 0.0 if array is None else float(np.linalg.norm(_as_floats(array).ravel()))


def _comparable(results: Any, only_loss: bool) -> list[Any]:
    if only_loss and isinstance(results, dict) and "loss" in results:
        return [results["loss"]]
    return list(keras.tree.flatten(results))


def _is_of_keras(value: Any) -> bool:
    """Tells whether a loss or metric is Keras's own, and no wrapper of the user's function."""
    inner = [one for one in vars(value).values() if callable(one) and hasattr(one, "__module__")]
    return all(str(one.__module__).startswith("keras.") for one in (type(value), *inner))


def _has_only_keras_metrics(model: Any) -> bool:
    metrics = [each for one in model.metrics for each in (one, *getattr(one, "metrics", ()))]
    overrides = (is_overridden(model, name) for name in ("compute_loss", "compute_metrics"))
    return all(map(_is_of_keras, metrics)) and not any(overrides)


def is_overridden(model: Any, method: str) -> bool:
    """Tells whether a model has a method of its own in place of Keras's."""
    return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)

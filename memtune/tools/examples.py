"""A batch for a model, from as little as the user has said about its data."""

import types
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import keras
import numpy as np

from memtune.compat import keras_inputs
from memtune.core.arguments import is_whole
from memtune.core.spelling import spelled
from memtune.errors import ArgumentError


@dataclass(frozen=True)
class Example:
    """The arguments `input_shape`, `x` and `y`, with arrays cut down to one row."""

    input_shape: Any
    x: Any
    y: Any

    @classmethod
    def parse(cls, input_shape: Any, x: Any, y: Any) -> Self:
        """Checks the arguments, without starting the backend.

        Raises:
            ArgumentError: Naming the argument and what it takes.
        """
        if input_shape is not None and x is not None:
            raise ArgumentError("input_shape and x both describe the inputs. Pass only one.")
        if input_shape is not None:
            _map_shapes(tuple, input_shape)
        if isinstance(x, types.GeneratorType):
            raise ArgumentError(
                "x is a generator, and reading it would use it up. Pass one of its batches, "
                "as x and y."
            )
        return cls(input_shape, *keras.tree.map_structure(_first_row, (x, y)))

    def one_row(self, model: keras.Model, training: bool) -> tuple[Any, ...]:
        """Returns `(x,)`, `(x, y)` or `(x, y, sample_weight)`: arrays of one row each.

        Raises:
            ArgumentError: If neither the arguments nor the model tell the inputs' shapes.
        """
        x = self._blank_inputs(model) if self.x is None else self.x
        x, y, weight = keras.utils.unpack_x_y_sample_weight(_first_batch(x, self.y))
        if training and y is None and model.loss:
            y = _blank_targets(model, symbolic(x, 1))
        batch = (
            keras.utils.pack_x_y_sample_weight(x, y, weight) if training and y is not None else (x,)
        )
        row: tuple[Any, ...] = keras.tree.map_structure(_first_row, batch)
        return row

    def _blank_inputs(self, model: keras.Model) -> Any:
        declared = _declared_inputs(model)
        if self.input_shape is not None:
            blanks = _map_shapes(lambda shape: np.zeros((1, *shape), "float32"), self.input_shape)
            if (
                len(keras.tree.flatten(blanks)) != len(keras.tree.flatten(declared))
                or declared is None
            ):
                return blanks
            kinds = [one.dtype for one in keras.tree.flatten(declared)]
            typed = map(blank, (one.shape[1:] for one in keras.tree.flatten(blanks)), kinds)
            return keras.tree.pack_sequence_as(blanks, list(typed))
        shapes = [tuple(one.shape[1:]) for one in keras.tree.flatten(declared) if one is not None]
        if not shapes or any(None in shape for shape in shapes):
            what = (
                f"has inputs of shape {', '.join(map(str, shapes))}" if shapes else "has no Input"
            )
            raise ArgumentError(
                f"The model {what}, so the size of a batch is unknown. Pass "
                f"{spelled('input_shape=')}, without the batch's own dimension, or in Python some "
                "data as x=."
            )
        return keras.tree.map_structure(lambda one: blank(one.shape[1:], one.dtype), declared)


def symbolic(arrays: Any, rows: int) -> Any:
    """Returns `KerasTensor`s like the arrays, with that many rows."""

    def like(array: Any) -> Any:
        if array is None:
            return None
        kind = "string" if array.dtype.kind in "OSU" else str(array.dtype)
        return keras.KerasTensor((rows, *array.shape[1:]), kind)

    return keras.tree.map_structure(like, arrays)


def _first_batch(x: Any, y: Any) -> Any:
    """Returns the data as NumPy arrays of the types that `fit` would make of it."""
    leaves = [one for one in keras.tree.flatten((x, y)) if one is not None]
    if all(isinstance(one, np.ndarray) for one in leaves):  # Keras's own way fails on text.

        def cast(one: Any) -> Any:
            is_float = one is not None and one.dtype.kind == "f"
            return one.astype(keras.config.floatx()) if is_float else one

        return keras.tree.map_structure(cast, (x, y))
    return keras_inputs.first_batch(x, y)


def _first_row(value: Any) -> Any:
    return value[:1] if getattr(value, "shape", None) else value


def _declared_inputs(model: keras.Model) -> Any:
    try:
        inputs = model.inputs
    except (AttributeError, ValueError):
        return None
    if isinstance(model, keras.Sequential):
        return inputs[0] if len(inputs) == 1 else inputs
    return model.input


def blank(shape: Any, dtype: str) -> Any:
    """Returns a batch of one example that is all zeros, or empty text."""
    return np.full((1, *shape), "", object) if dtype == "string" else np.zeros((1, *shape), dtype)


def _map_shapes(function: Any, shapes: Any) -> Any:
    if isinstance(shapes, list | tuple) and all(is_whole(size) and size > 0 for size in shapes):
        return function(shapes)
    if isinstance(shapes, Mapping):
        return {name: _map_shapes(function, shape) for name, shape in shapes.items()}
    if isinstance(shapes, list | tuple) and all(isinstance(one, list | tuple) for one in shapes):
        return [_map_shapes(function, shape) for shape in shapes]
    raise ArgumentError(
        "input_shape takes one example's shape, without the batch's own dimension, such as "
        f"(224, 224, 3), or a list or dict of shapes; got {shapes!r}."
    )


def _blank_targets(model: keras.Model, inputs: Any) -> Any:
    """Returns targets that suit the outputs: class numbers for a sparse loss, else their like."""
    outputs = model(inputs)
    flat = keras.tree.flatten(outputs)
    losses = model.loss
    if isinstance(losses, Mapping):
        names = sorted(outputs) if isinstance(outputs, Mapping) else model.output_names
        losses = [losses.get(name) for name in names]
    if not isinstance(losses, list | tuple) or len(losses) != len(flat):
        losses = [losses] * len(flat)

    def target(output: Any, loss: Any) -> Any:
        name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
        if "sparse" in name.lower():
            return blank(output.shape[1:-1], "int32")
        return blank(output.shape[1:], keras.config.floatx())

    return keras.tree.pack_sequence_as(outputs, list(map(target, flat, losses)))

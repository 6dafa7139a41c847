"""Keras variables as far as memory goes, whatever the back end and with or without values."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import keras
from keras.src.utils.dtype_utils import dtype_size


class Weight(NamedTuple):
    """A variable.

    Attributes:
        key: The variable's `id`.
        is_drawn: Whether it starts from random numbers, which take copies of it to make.
    """

    key: int
    path: str
    shape: tuple[int, ...]
    size: int
    is_drawn: bool

    @classmethod
    def of(cls, variable: Any, initializer: object = None) -> Self:
        """Describes a variable."""
        shape = tuple(variable.shape)
        stored_as = variable._dtype  # noqa: SLF001 - inside a layer, `dtype` is what it computes in
        item_bytes = 1 if stored_as == "string" else max(1, dtype_size(stored_as) // 8)
        is_drawn = type(initializer).__module__.endswith("initializers.random_initializers")
        return cls(id(variable), variable.path, shape, math.prod(shape) * item_bytes, is_drawn)


def outer_layers(model: Any) -> Iterator[Any]:
    """Yields the layers that a user would name: a model's own, and those of the models in it."""
    for layer in model.layers:
        yield from outer_layers(layer) if isinstance(layer, keras.Model) else [layer]


def optimizer_state(model: Any) -> list[Any]:
    """Returns the variables of all of a model's optimizers: a GAN keeps several."""
    held = keras.tree.flatten([one for name, one in vars(model).items() if name[0] != "_"])
    optimizers = (one for one in held if isinstance(one, keras.Optimizer))
    return list({id(one): one for each in optimizers for one in each.variables}.values())

"""The sizes of a model's variables, on any backend, whether or not they have values yet."""

import collections
import contextlib
import gc
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import keras
import numpy as np

from memtune.compat import keras_copying, keras_state, keras_steps, keras_tracing


class Copies(NamedTuple):
    """How many temporary copies of a variable some work takes."""

    certain: int = 0
    likely: int = 0


class Weight(NamedTuple):
    """A variable.

    Attributes:
        key: The variable's `id`.
        creation: What it takes to make its first values.
    """

    key: int
    path: str
    shape: tuple[int, ...]
    size: int
    creation: Copies

    @classmethod
    def of(cls, variable: Any, creation: Copies = Copies()) -> Self:  # noqa: B008 - immutable
        """Describes a variable."""
        shape = tuple(variable.shape)
        size = math.prod(shape) * item_bytes(keras_tracing.stored_dtype(variable))
        return cls(id(variable), variable.path, shape, size, creation)


def item_bytes(dtype: str) -> int:
    """Returns the size of one element of a type. Text counts as one byte."""
    return 1 if dtype == "string" else np.dtype(dtype).itemsize


def model_bytes(model: Any) -> int:
    """Returns the size of a model's weights at their dtypes. Keras lists a shared one once."""
    return sum(Weight.of(one).size for one in model.weights)


def has_all_weights(model: Any) -> bool:
    """Tells whether every layer is built. A subclass's `build` may say so too soon."""
    return all(layer.built for layer in (model, *keras_copying.all_layers(model)))


def outer_layers(model: Any) -> Iterator[Any]:
    """Yields the layers that a user would name: a model's own, and those of the models in it."""
    for layer in model.layers:
        yield from outer_layers(layer) if isinstance(layer, keras.Model) else [layer]


def layer_paths(model: Any) -> dict[int, str]:
    """Returns the path of each layer in a model, at any depth, such as "encoder/dense", by `id`."""
    paths: dict[int, str] = {}

    def add_inside(layer: Any, prefix: str) -> None:
        for inner in keras_steps.sublayers(layer):
            if id(inner) not in paths and inner is not model:
                paths[id(inner)] = prefix + inner.name
                add_inside(inner, f"{prefix}{inner.name}/")

    add_inside(model, "")
    return paths


def naming_from_the_start() -> contextlib.AbstractContextManager[None]:
    """Has Keras number new layers as in a program's first model: `dense`, `dense_1` and so on.

    Keras counts on from every model that the user has built, so one more `build()` would get names
    that the user has never seen. The names of layers that exist in this process stay taken.
    """
    counts: dict[str, int] = collections.defaultdict(int)
    for one in gc.get_objects():
        if issubclass(type(one), keras.Layer):
            stem, number = re.split(r"_(?=\d+$)|$", getattr(one, "name", ""), maxsplit=1)
            counts[stem] = max(counts[stem], int(number or 0) + 1)
    return keras_state.numbering_layers_from(counts)


def optimizers_of(model: Any) -> list[Any]:
    """Returns all of a model's optimizers: a GAN keeps several."""
    held = keras.tree.flatten([one for name, one in vars(model).items() if name[0] != "_"])
    return list({id(one): one for one in held if isinstance(one, keras.Optimizer)}.values())


def optimizer_state(model: Any) -> list[Any]:
    """Returns their variables."""
    return list({id(one): one for each in optimizers_of(model) for one in each.variables}.values())


def state_of(
    model: Any, created: Iterable[Weight], training: bool
) -> tuple[list[Weight], list[Weight]]:
    """Returns a model's weights and its optimizers' state, as `created` knows them."""
    known = {one.key: one for one in created}
    groups = model.weights, optimizer_state(model) if training else []
    weights, slots = ([known.get(id(one)) or Weight.of(one) for one in group] for group in groups)
    return weights, slots

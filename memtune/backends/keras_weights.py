"""Keras variables as far as memory goes, whatever the backend and with or without values."""

import collections
import contextlib
import gc
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import keras
from keras.src.backend.common import global_state
from keras.src.utils.dtype_utils import dtype_size

_NAME_COUNTS = "object_name_uids"


class Copies(NamedTuple):
    """How many passing copies of a variable some work takes."""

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
        stored_as = variable._dtype  # noqa: SLF001 - inside a layer, `dtype` is what it computes in
        size = math.prod(shape) * item_bytes(stored_as)
        return cls(id(variable), variable.path, shape, size, creation)


def item_bytes(dtype: str) -> int:
    """Returns the size of one element of a type. Text counts as one byte."""
    size: int = 1 if dtype == "string" else max(1, dtype_size(dtype) // 8)
    return size


def outer_layers(model: Any) -> Iterator[Any]:
    """Yields the layers that a user would name: a model's own, and those of the models in it."""
    for layer in model.layers:
        yield from outer_layers(layer) if isinstance(layer, keras.Model) else [layer]


@contextlib.contextmanager
def naming_from_the_start() -> Iterator[None]:
    """Has Keras number new layers as in a program's first model: `dense`, `dense_1` and so on.

    Keras counts on from every model that the user has built, so one more `build()` would get names
    that the user has never seen. The names of layers that exist in this process stay taken.
    """
    counts: dict[str, int] = collections.defaultdict(int)
    for one in gc.get_objects():
        if issubclass(type(one), keras.Layer):
            stem, number = re.split(r"_(?=\d+$)|$", getattr(one, "name", ""), maxsplit=1)
            counts[stem] = max(counts[stem], int(number or 0) + 1)
    before = global_state.get_global_attribute(_NAME_COUNTS)
    global_state.set_global_attribute(_NAME_COUNTS, counts)
    try:
        yield
    finally:
        global_state.set_global_attribute(_NAME_COUNTS, before)


def _optimizer_state(model: Any) -> list[Any]:
    """Returns the variables of all of a model's optimizers: a GAN keeps several."""
    held = keras.tree.flatten([one for name, one in vars(model).items() if name[0] != "_"])
    optimizers = (one for one in held if isinstance(one, keras.Optimizer))
    return list({id(one): one for each in optimizers for one in each.variables}.values())


def state_of(
    model: Any, created: Iterable[Weight], training: bool
) -> tuple[list[Weight], list[Weight]]:
    """Returns a model's weights and its optimizers' state, as `created` knows them."""
    known = {one.key: one for one in created}
    groups = model.weights, _optimizer_state(model) if training else []
    weights, slots = ([known.get(id(one)) or Weight.of(one) for one in group] for group in groups)
    return weights, slots

"""Taking a structure of tensors apart, so that it can pass through a gradient or a compiler."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import keras

from memtune.backends.keras_weights import item_bytes
from memtune.backends.steps import Changed, Steps, Tensors


class Layout:
    """Where the tensors of a structure are, with their masks, and what else is in it.

    Attributes:
        outline: The structure, with zeros for its leaves.
        leaves: The names of each one's tensors, or else the leaf itself.
        key: Is equal for two structures that differ only in their tensors' values and shapes.
    """

    def __init__(self, steps: Steps, outline: Any, leaves: list[tuple[list[str], Any]]) -> None:
        self._steps, self.outline, self.leaves = steps, outline, leaves
        named = [names or _name(leaf) for names, leaf in leaves]
        self.key = repr((outline, named))

    @classmethod
    def split(cls, steps: Steps, structure: Any) -> tuple[Self, Tensors]:
        """Returns a structure's layout and its tensors.

        Raises:
            Changed: If it holds anything that a compiled function could not be given anew.
        """
        leaves: list[tuple[list[str], Any]] = []
        tensors: Tensors = []
        for leaf in keras.tree.flatten(structure):
            parts = steps.to_parts(leaf) if steps.is_dense(leaf) else {}
            parts = {"value": leaf} if isinstance(leaf, keras.KerasTensor) else parts
            leaves.append((list(parts), None if parts else leaf))
            tensors += parts.values()
        return cls(steps, keras.tree.map_structure(lambda _: 0, structure), leaves), tensors

    @classmethod
    def of_list(cls, steps: Steps, layouts: Sequence[Self]) -> Self:
        """Returns the layout of a list of structures."""
        leaves = [leaf for one in layouts for leaf in one.leaves]
        return cls(steps, [one.outline for one in layouts], leaves)

    @property
    def masks(self) -> list[bool]:
        """Whether each leaf has one."""
        return ["mask" in names for names, _ in self.leaves]

    def join(self, tensors: Tensors) -> Any:
        """Returns the structure with these tensors in it."""
        source = iter(tensors)
        leaves = [
            self._steps.from_parts({name: next(source) for name in names}) if names else leaf
            for names, leaf in self.leaves
        ]
        return keras.tree.pack_sequence_as(self.outline, leaves)


def _name(leaf: Any) -> object:
    if leaf is None or isinstance(leaf, bool | int | float | str):
        return leaf
    if isinstance(leaf, keras.Layer | keras.Variable):
        return f"object {id(leaf)}"
    raise Changed(f"a {type(leaf).__name__} is passed from one of its layers to another")


class Example(NamedTuple):
    """A structure's layout, and a `KerasTensor` like each of its tensors."""

    layout: Layout
    tensors: Tensors

    @classmethod
    def of(cls, steps: Steps, structure: Any) -> Self:
        """Describes a structure. See `Layout.split`."""
        layout, tensors = Layout.split(steps, structure)
        return cls(layout, list(map(like, tensors)))

    @classmethod
    def of_list(cls, steps: Steps, examples: Sequence[Self]) -> Self:
        """Describes a list of structures."""
        layout = Layout.of_list(steps, [one.layout for one in examples])
        return cls(layout, [tensor for one in examples for tensor in one.tensors])

    @property
    def size(self) -> int:
        """The bytes of its tensors."""
        return sum(map(size_of, self.tensors))


def like(tensor: Any) -> Any:
    """Returns a `KerasTensor` of the same shape and type."""
    return keras.KerasTensor(tuple(tensor.shape), keras.backend.standardize_dtype(tensor.dtype))


def size_of(tensor: Any) -> int:
    """Returns a tensor's bytes. An axis of unknown size counts as one."""
    count: int = math.prod(1 if size is None else size for size in tensor.shape)
    return count * item_bytes(keras.backend.standardize_dtype(tensor.dtype))

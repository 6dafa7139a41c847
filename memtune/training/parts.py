"""Taking a structure of tensors apart, so that it can pass through a gradient or a compiler."""

from typing import Any

import keras

from memtune.backends.steps import Steps, is_float


class Parts:
    """The tensors in a structure, with their masks, and how to put others in their places.

    Attributes:
        floats: The tensors that can have gradients.
        others: The rest.
    """

    def __init__(self, steps: Steps, structure: Any) -> None:
        self.floats: list[Any] = []
        self.others: list[Any] = []
        self._steps = steps
        self._shape = keras.tree.map_structure(lambda _: 0, structure)
        self._leaves = list(map(self._take, keras.tree.flatten(structure)))

    def _take(self, leaf: Any) -> tuple[dict[str, bool] | None, Any]:
        if not self._steps.is_dense(leaf):
            return None, leaf
        parts = self._steps.to_parts(leaf)
        for part in parts.values():
            (self.floats if is_float(part) else self.others).append(part)
        return {name: is_float(part) for name, part in parts.items()}, None

    def release(self) -> tuple[list[Any], list[Any]]:
        """Returns `floats` and `others`, and stops holding them."""
        held, self.floats, self.others = (self.floats, self.others), [], []
        return held

    def join(self, floats: list[Any], others: list[Any]) -> Any:
        """Returns the structure with these tensors in it."""
        sources = {True: iter(floats), False: iter(others)}
        leaves = [
            self._steps.from_parts({name: next(sources[kind]) for name, kind in names.items()})
            if names
            else leaf
            for names, leaf in self._leaves
        ]
        return keras.tree.pack_sequence_as(self._shape, leaves)

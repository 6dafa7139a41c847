"""The gradients of one step, which wait until the backward pass has ended.

Until then the step has changed nothing, so it can be given up or repeated. And an optimizer may
need all of them first, for `global_clipnorm`, for loss scaling, or for a weight that is shared.
"""

from typing import Any

from memtune.backends.steps import Steps, is_sparse
from memtune.training.store import Block, Store, pieces

_DENSE_AT_ONCE = 2**22


class Gradients:
    """Adds up each weight's gradient, in a store or else on the device. A sparse one stays."""

    def __init__(self, steps: Steps, store: Store | None) -> None:
        self._steps, self._store = steps, store
        self._tensors: dict[int, Any] = {}
        self._blocks: dict[int, Block] = {}

    def add(self, weight: Any, gradient: Any) -> None:
        """Adds to a weight's gradient."""
        steps, key = self._steps, id(weight)
        if gradient is None:
            return
        if self._store is None or is_sparse(gradient):
            total = self._tensors.get(key)
            self._tensors[key] = gradient if total is None else steps.add(total, gradient)
        elif key in self._blocks:
            self._blocks[key].add(steps.to_array(gradient))
        else:
            self._blocks[key] = self._store.put(steps.to_array(gradient))
        if (block := self._blocks.get(key)) and key in self._tensors:
            sparse = self._tensors.pop(key)
            for rows in pieces(block.shape, block.size, _DENSE_AT_ONCE):
                block.add(steps.to_array(self._rows_of(sparse, rows)), rows)

    def _rows_of(self, gradient: Any, rows: range | None) -> Any:
        return self._steps.read_rows(gradient, rows) if rows else gradient

    def has(self, weight: Any) -> bool:
        """Tells whether a weight has a gradient."""
        return id(weight) in self._tensors or id(weight) in self._blocks

    def tensor(self, weight: Any, rows: range | None = None) -> Any:
        """Returns some rows of a gradient, or `None` if there is none."""
        if block := self._blocks.get(id(weight)):
            return block.tensor(self._steps, rows)
        return self._rows_of(self._tensors[id(weight)], rows) if self.has(weight) else None

    def array(self, weight: Any, rows: range | None, is_dense: bool) -> Any:
        """Returns them in host memory. Of a sparse one, only its values, unless `is_dense`."""
        if block := self._blocks.get(id(weight)):
            return block.array(rows)
        gradient = self.tensor(weight, rows)
        is_values = is_sparse(gradient) and not is_dense
        return self._steps.to_array(gradient.values if is_values else gradient)

    def drop(self, weight: Any) -> None:
        """Lets a gradient go."""
        self._tensors.pop(id(weight), None)
        self._blocks.pop(id(weight), None)

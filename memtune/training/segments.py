"""Choosing the parts of a model whose activations are recomputed."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras

from memtune.backends.keras_weights import item_bytes, layer_paths
from memtune.compat import keras_steps

# A large layer is opened if segments inside it cover this share of its activations.
_LEAST_COVERED = 0.7
# A segment must save more than its outputs, which are kept.
_LEAST_GAIN = 1.1


@dataclass(frozen=True, eq=False)
class Segment:
    """Some consecutive calls in a model's graph, or every call of one layer.

    Attributes:
        owner: The model that has the graph, or else the layer.
        calls: The places of the calls in the graph; `None` for a layer.
        paths: Those of the layers that it calls.
        saved_bytes: The activations that a plain step keeps of it for the backward pass.
        output_bytes: What later layers need of it, which stays.
    """

    owner: Any
    calls: range | None
    paths: tuple[str, ...]
    saved_bytes: int
    output_bytes: int


class Segmenter:
    """Divides one model into segments.

    Args:
        saved: The activations that are kept of each layer and those in it, by path.
        outputs: The size of each layer's output, by path, for where its shape is not declared.
        rows: The size of the batch that those are for.
    """

    def __init__(
        self, model: Any, saved: Mapping[str, int], outputs: Mapping[str, int], rows: int
    ) -> None:
        self._model, self._saved, self._outputs, self._rows = model, saved, outputs, rows
        self._paths = layer_paths(model)

    def divide(self, most_bytes: float) -> list[Segment]:
        """Returns segments that each hold at most so much, as far as the layers allow."""
        found = self._inside(self._model, most_bytes, seen={id(self._model)})
        return [one for one in found if one.saved_bytes > _LEAST_GAIN * one.output_bytes]

    def _inside(self, layer: Any, most: float, seen: set[int]) -> Iterator[Segment]:
        if graph := keras_steps.graph_of(layer):
            yield from self._in_graph(layer, graph, most, seen)
            return
        for inner in keras_steps.sublayers(layer):
            if id(inner) not in seen:
                path = self._paths[id(inner)]
                sizes = self._saved.get(path, 0), self._outputs.get(path, 0)
                yield from self._opened(inner, most, seen) or [
                    Segment(inner, None, (path,), *sizes)
                ]

    def _opened(self, layer: Any, most: float, seen: set[int]) -> list[Segment]:
        """Returns the segments inside a layer that is too large for one, if they are of use."""
        saved = self._saved_by(layer)
        is_loop = isinstance(layer, keras.layers.RNN | keras.layers.Wrapper)
        if saved <= most or is_loop or id(layer) in seen:
            return []
        inner = list(self._inside(layer, most, seen | {id(layer)}))
        return inner if sum(one.saved_bytes for one in inner) >= _LEAST_COVERED * saved else []

    def _saved_by(self, operation: Any) -> int:
        return self._saved.get(self._paths.get(id(operation), "/"), 0)

    def _in_graph(self, model: Any, graph: Any, most: float, seen: set[int]) -> Iterator[Segment]:
        nodes = keras_steps.nodes_of(graph)
        counts = collections.Counter(id(node.operation) for node in nodes)
        sizes = [self._saved_by(one.operation) // counts[id(one.operation)] for one in nodes]
        last_uses = last_use_of_each(graph, nodes)
        start = 0
        while start < len(nodes):
            if inner := self._opened(nodes[start].operation, most, seen):
                share = 1 / counts[id(nodes[start].operation)]
                yield from (
                    dataclasses.replace(one, saved_bytes=int(share * one.saved_bytes))
                    for one in inner
                )
                start += 1
                continue
            ends = _possible_ends(sizes, start, most)
            kept = {end: self._kept(nodes[start:end], end, last_uses) for end in reversed(ends)}
            end = min(kept, key=kept.__getitem__)
            layers = (id(node.operation) for node in nodes[start:end])
            paths = tuple(self._paths[one] for one in layers if one in self._paths)
            yield Segment(model, range(start, end), paths, sum(sizes[start:end]), kept[end])
            start = end

    def _kept(self, nodes: Sequence[Any], end: int, last_uses: Mapping[int, int]) -> int:
        """Returns the size of those outputs of some calls that a later call needs."""
        return sum(
            self._size_of(tensor, node.operation)
            for node in nodes
            for tensor in node.outputs
            if last_uses.get(id(tensor), -1) >= end
        )

    def _size_of(self, tensor: Any, operation: Any) -> int:
        if None in tensor.shape[1:]:
            return self._outputs.get(self._paths.get(id(operation), "/"), 0)
        count: int = math.prod(self._rows if one is None else one for one in tensor.shape)
        return count * item_bytes(tensor.dtype)


def _possible_ends(sizes: Sequence[int], start: int, most: float) -> list[int]:
    """Returns where a segment may end so that it is between half full and full."""
    totals = {start + 1: sizes[start]}
    for index in range(start + 1, len(sizes)):
        if totals[index] + sizes[index] > most:
            break
        totals[index + 1] = totals[index] + sizes[index]
    return [end for end, total in totals.items() if total >= totals[max(totals)] / 2]


def last_use_of_each(graph: Any, nodes: Sequence[Any]) -> dict[int, int]:
    """Returns the place of the last call that reads each tensor, by `id`. Outputs come last."""
    uses = {id(one): place for place, node in enumerate(nodes) for one in node.input_tensors}
    return uses | dict.fromkeys(map(id, graph.outputs), len(nodes))

"""Running a part of a Functional model's graph."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import keras

from memtune.backends.steps import Tensors
from memtune.compat import keras_steps


class Graph:
    """A `keras.Function`'s calls in order. Its tensors go by the `id` of their `KerasTensor`s.

    Args:
        wrap: What Keras applies to each operation before it calls it.
    """

    def __init__(self, function: Any, wrap: Callable[[Any], Any]) -> None:
        self.function, self._wrap = function, wrap
        self.nodes = keras_steps.nodes_of(function)
        self.outputs = list(map(id, function.outputs))
        self._last_uses = {
            id(one): place for place, node in enumerate(self.nodes) for one in node.input_tensors
        } | dict.fromkeys(self.outputs, len(self.nodes))

    def start(self, inputs: Any) -> dict[int, Any]:
        """Returns the tensors that there are before the first call."""
        return dict(zip(map(id, self.function.inputs), keras.tree.flatten(inputs), strict=False))

    def inputs_of(self, places: range) -> list[int]:
        """Returns the tensors that some calls need from earlier ones."""
        read = (id(one) for place in places for one in self.nodes[place].input_tensors)
        made = set(self._made(places))
        return [key for key in dict.fromkeys(read) if key not in made]

    def outputs_of(self, places: range) -> list[int]:
        """Returns the tensors that later calls need from them."""
        return [key for key in self._made(places) if self._last_uses.get(key, -1) >= places.stop]

    def _made(self, places: range) -> Iterable[int]:
        return (id(one) for place in places for one in self.nodes[place].outputs)

    def run(self, places: range, tensors: dict[int, Any]) -> None:
        """Makes some calls. Unlike Keras, it drops each tensor once no call needs it."""
        for place in places:
            keras_steps.run_node(self.nodes[place], tensors, self._wrap)
            self.drop(range(place, place + 1), tensors)

    def drop(self, places: range, tensors: dict[int, Any]) -> None:
        """Drops the tensors that were last needed by some calls."""
        for key in self.inputs_of(places):
            if self._last_uses[key] < places.stop:
                tensors.pop(key, None)

    def part(self, places: range, keys: list[int], results: list[int]) -> Callable[[Any], Tensors]:
        """Returns some calls as a function, from a list of some tensors to a list of others."""

        def run(inputs: Tensors) -> Tensors:
            tensors = dict(zip(keys, inputs, strict=True))
            self.run(places, tensors)
            return [tensors[key] for key in results]

        return run


def dropping_outputs() -> AbstractContextManager[None]:
    """Has every graph run by `Graph.run`."""

    def run(function: Any, inputs: Any, wrap: Callable[[Any], Any]) -> Tensors:
        graph = Graph(function, wrap)
        graph.run(range(len(graph.nodes)), tensors := graph.start(inputs))
        return [tensors[key] for key in graph.outputs]

    return keras_steps.around_graphs(run)

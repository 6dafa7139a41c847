"""Running a model so that some segments keep no activations, and run again in the backward pass.

The second pass sees the variables as the first did, so dropout draws the same masks. What it
assigns to them is dropped, so batch statistics update once.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from memtune.backends.scopes import RecordingScope, current_value
from memtune.backends.steps import Steps, Tensors, is_float
from memtune.compat import keras_steps
from memtune.training.parts import Parts
from memtune.training.segments import Segment, last_use_of_each


class Recomputer:
    """Applies some segments to the calls of a model."""

    def __init__(self, steps: Steps, model: Any, segments: Sequence[Segment]) -> None:
        self._steps, self._model = steps, model
        self._layers = {id(one.owner) for one in segments if one.calls is None}
        self._graphs: dict[int, dict[int, Segment]] = collections.defaultdict(dict)
        for one in segments:
            if one.calls is not None:
                self._graphs[id(keras_steps.graph_of(one.owner))][one.calls.start] = one
        # Keras tells a layer's losses by their `id`, which no other tensor may get meanwhile.
        self._losses: list[Any] = []
        self._is_inside = False

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Covers a forward and a backward pass."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._losses.clear)
            if self._graphs:
                stack.enter_context(keras_steps.around_graphs(self._run_graph))
            if self._layers:
                stack.enter_context(keras_steps.around_layers(self._call_layer))
            yield

    def wrap(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a `train_step` that is the same but for its memory."""

        def train_step(*args: Any) -> Any:
            with self.applied():
                return step(*args)

        return train_step

    def _call_layer(
        self, call: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if id(layer) not in self._layers or self._is_inside:
            return call(layer, *args, **kwargs)
        return self._recompute(
            layer, [layer], lambda one: call(layer, *one[0], **one[1]), (args, kwargs)
        )

    def _run_graph(self, graph: Any, inputs: Any, wrap: Callable[[Any], Any]) -> Tensors | None:
        if id(graph) not in self._graphs or self._is_inside:
            return None
        nodes, segments = keras_steps.nodes_of(graph), self._graphs[id(graph)]
        last_uses = last_use_of_each(graph, nodes)

        def run(calls: range, tensors: dict[int, Any]) -> None:
            for place in calls:
                keras_steps.run_node(nodes[place], tensors, wrap)
                for key in map(id, nodes[place].input_tensors):
                    if last_uses[key] == place:
                        tensors.pop(key, None)

        def recompute(segment: Segment, calls: range) -> None:
            read = {id(one): None for place in calls for one in nodes[place].input_tensors}
            taken = [key for key in read if key in tensors]
            made = (id(one) for place in calls for one in nodes[place].outputs)
            kept = [key for key in made if last_uses.get(key, -1) >= calls.stop]

            def run_segment(values: Tensors) -> Tensors:
                inner = dict(zip(taken, values, strict=True))
                run(calls, inner)
                return [inner[key] for key in kept]

            called = [nodes[place].operation for place in calls]
            inputs = [tensors[key] for key in taken]
            outputs = self._recompute(segment.owner, called, run_segment, inputs)
            tensors.update(zip(kept, outputs, strict=True))

        tensors = dict(zip(map(id, graph.inputs), keras.tree.flatten(inputs), strict=False))
        place = 0
        while place < len(nodes):
            if (segment := segments.get(place)) and segment.calls:
                recompute(segment, segment.calls)
                place = segment.calls.stop
            else:
                run(range(place, place + 1), tensors)
                place += 1
        outputs = [tensors[id(one)] for one in graph.outputs]
        tensors.clear()
        return outputs

    def _recompute(
        self, owner: Any, called: list[Any], function: Callable[[Any], Any], inputs: Any
    ) -> Any:
        """Returns `function(inputs)`, which calls some layers. The losses become `owner`'s."""
        steps, outer = self._steps, keras_steps.open_scope()
        # Variables are read once, for both passes. TensorFlow's graph optimizer has been seen to
        # let an update overtake a second read.
        variables = {id(one): one for layer in called for one in getattr(layer, "variables", ())}
        values = {key: steps.read(current_value(one, outer)) for key, one in variables.items()}
        trained = [key for key, one in variables.items() if one.trainable and is_float(one)]
        given = Parts(steps, inputs)
        floats, others = given.release()
        as_first_time = keras_steps.call_context()
        results: list[Parts] = []
        assigned: list[Any] = []

        def run(tensors: Tensors) -> tuple[Tensors, Tensors]:
            now = values | dict(zip(trained, tensors, strict=False))
            with (
                as_first_time() if results else contextlib.nullcontext(),
                RecordingScope((variables[key], value) for key, value in now.items()) as scope,
                self._inside(),
            ):
                outputs = function(given.join(tensors[len(trained) :], others))
            self._losses += scope.losses
            parts = Parts(steps, (outputs, list(scope.losses)))
            if not results:
                results.append(parts)
                assigned.extend(scope.assigned.values())
            with_gradients, without = parts.release()
            return with_gradients, [*map(scope.get_current_value, assigned), *without]

        sources = [*map(values.__getitem__, trained), *floats]
        with_gradients, without = steps.recompute(self._model, run, sources)
        for variable, value in zip(assigned, without, strict=False):
            old = values.get(id(variable), current_value(variable, outer))
            variables[id(variable)], values[id(variable)] = variable, steps.copy(old)
            variable.assign(value)
        outputs, losses = results[0].join(with_gradients, without[len(assigned) :])
        keras.Layer.add_loss(owner, losses)
        return outputs

    @contextlib.contextmanager
    def _inside(self) -> Iterator[None]:
        """A layer that is shared with a segment of its own is not recomputed twice."""
        self._is_inside = True
        try:
            yield
        finally:
            self._is_inside = False

"""Finding out from one trace which calls a forward pass makes, and what each one does.

Nothing is computed. The calls form a tree: a layer calls other layers or runs a graph, a graph has
nodes, and a node calls a layer or an operation.
"""

import collections
import contextlib
import enum
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras

from memtune.backends.keras_weights import layer_paths, optimizer_state
from memtune.backends.programs import Node, Program, Rule, Unreadable, in_order
from memtune.backends.scopes import RecordingScope
from memtune.backends.steps import Changed, Mode, Steps, Tensors, is_float
from memtune.compat import keras_copying, keras_steps, versions
from memtune.core.text import describe_error
from memtune.training import undoing
from memtune.training.graphs import Graph
from memtune.training.layout import Example, Layout, like, size_of
from memtune.training.sizes import Size, of_nodes


class Kind(enum.Enum):
    """What is called."""

    STEP = enum.auto()
    LAYER = enum.auto()
    GRAPH = enum.auto()
    NODE = enum.auto()
    LOSS = enum.auto()


@dataclass(eq=False)
class Call:
    """One call. Its sizes, variables and flags cover the calls inside it too.

    Attributes:
        number, end: The calls inside it have the numbers between these.
        operation: The layer, the `Graph`, or a node's operation.
        place: Its own among those of its parent.
        context: Lets a later block see what the call saw, such as `training`.
        held: The tensors that a node reads or a graph returns, by key.
        computed_inputs: How many of its inputs are floats, and not the batch itself.
        live_bytes: For a node, the tensors that its graph holds before it.
        own_saved: The part of `size.saved` that is of no call inside it.
        effect: What it does that may not be done twice, as a sentence's subject and predicate.
        is_last: Whether the model returns its outputs and does nothing more.
    """

    kind: Kind
    number: int
    operation: Any
    parent: "Call | None"
    context: Callable[[], AbstractContextManager[None]]
    inputs: Example | None = None
    children: list["Call"] = field(default_factory=list)
    end: int = 0
    place: int = 0
    held: dict[int, Example] = field(default_factory=dict)
    computed_inputs: int = 0
    live_bytes: int = 0
    output_bytes: int = 0
    size: Size = field(default_factory=Size)
    own_saved: int = 0
    variables: dict[int, Any] = field(default_factory=dict)
    own_variables: dict[int, Any] = field(default_factory=dict)
    assigned: set[int] = field(default_factory=set)
    effect: str | None = None
    is_last: bool = False

    def ancestors(self) -> Iterator["Call"]:
        """Yields it, and the calls around it."""
        call: Call | None = self
        while call:
            yield call
            call = call.parent


class Entry(NamedTuple):
    """A call of a layer that a step makes itself, with its `args` and `kwargs`."""

    layer: Any
    inputs: Example


class Survey:
    """The calls of one step.

    Args:
        batch: As `KerasTensor`s.
        entries: Those of a step of the model's own. Keras's calls the model, and then the loss.

    Attributes:
        calls: By number. The first is the step.
        loss: The call of the loss, in Keras's own training or test step.
        outputs: Those of the model.
        overwrites: Whether any layer writes to its inputs.

    Raises:
        Changed: If the step cannot be traced, or cannot run in stages.
    """

    def __init__(
        self, steps: Steps, model: Any, mode: Mode, batch: Any, entries: Sequence[Entry] | None
    ) -> None:
        self.steps, self.model, self.mode, self.batch = steps, model, mode, batch
        self.is_own, self.paths = entries is not None, layer_paths(model)
        self._entries, self._thread = entries or (), threading.get_ident()
        self._add_up(keras_steps.with_global_seeds(self._trace_and_find_effects))

    def name(self, number: int) -> str:
        """Names the layer of a label, for a message."""
        calls = (one for one in self.calls if number == id(one))
        around = (id(one.operation) for call in calls for one in call.ancestors())
        path = next(filter(None, map(self.paths.get, (number, *around))), None)
        return f"the layer {path}" if path else "the model"

    # Tracing.

    def _trace_and_find_effects(self) -> Program:
        steps, model = self.steps, self.model
        with _explaining_failures(steps, model):
            generators, before = undoing.generator_states(model), _numbers_of(model)
            program = self._trace()
            if not steps.is_eager and (between := _numbers_of(model)) != before:
                program = self._trace()  # What is set only once does no harm.
                for (layer, name), value in _numbers_of(model).items():
                    if between.get((layer, name), value) != value:
                        program.effects.append((0, f"changes the attribute {name} of {layer.name}"))
            if undoing.generator_states(model) != generators:
                program.effects.append((0, "draws from Python's or NumPy's generator"))
            for call, settings in self._settings.items():
                if changed := dict(settings.items() - undoing.settings_of(call.operation).items()):
                    program.effects.append(
                        (id(call), f"has its {min(changed)} changed after a call")
                    )
        return program

    def _trace(self) -> Program:
        steps, model = self.steps, self.model
        given = [one for one in keras.tree.flatten(self.batch) if one is not None]
        if self.is_own:
            given = [tensor for entry in self._entries for tensor in entry.inputs.tensors]
        small = [one for one in optimizer_state(model) if not one.shape]
        every = [*model.variables, *model.metrics_variables, *small, *keras_steps.global_seeds()]
        self._variables = list({id(one): one for one in every}.values())

        def run(tensors: Tensors, values: Tensors) -> Tensors:
            self.calls = [Call(Kind.STEP, 0, None, None, keras_steps.call_context())]
            self._current, self.overwrites = self.calls[0], False
            self.loss: Call | None = None
            self._ends: dict[Call, tuple[object, Any]] = {}
            self._results: Tensors = []
            self._settings: dict[Call, dict[str, Any]] = {}
            self._given = set(map(id, tensors))
            with (
                _Scope(zip(self._variables, values, strict=True), self._note) as self._scope,
                keras_steps.noting_losses() as self._losses,
                keras_steps.around_layers(self._call_layer),
                keras_steps.around_graphs(self._run_graph),
            ):
                (self._run_entries if self.is_own else self._run_model)(iter(tensors))
            self.calls[0].end = len(self.calls)
            return [*self._results, *(loss for _, loss in self._losses)]

        try:
            return steps.trace(model, run, given, self._variables)
        finally:
            self._ends, self._results, self._losses = {}, [], []
            vars(self).pop("_scope", None)

    def _run_entries(self, tensors: Iterator[Any]) -> None:
        for layer, (layout, likes) in self._entries:
            args, kwargs = layout.join([next(tensors) for _ in likes])
            self._results += Layout.split(self.steps, layer(*args, **kwargs))[1]

    def _run_model(self, tensors: Iterator[Any]) -> None:
        steps, model, is_training = self.steps, self.model, self.mode is Mode.TRAIN
        leaves = [None if one is None else next(tensors) for one in keras.tree.flatten(self.batch)]
        x, y, weight = keras.utils.unpack_x_y_sample_weight(
            keras.tree.pack_sequence_as(self.batch, leaves)
        )
        outputs = keras_steps.call(model, x, is_training)
        self.outputs, end = Example.of(steps, outputs), self._state_with(outputs)
        self._results += Layout.split(steps, outputs)[1]
        for call, state in self._ends.items():
            call.is_last = state[0] == end[0]
        if self.mode is Mode.PREDICT:
            return
        added = [loss for _, loss in self._losses]
        penalties = [keras.ops.zeros(()) for _ in regularized(model)]
        with self._calling(Kind.LOSS, None, (x, y, weight, outputs, added)) as self.loss:
            try:
                with keras_steps.with_penalties(model, penalties):
                    loss = keras_steps.compute_loss(model, x, y, outputs, weight, is_training)
                self._results.append(model.optimizer.scale_loss(loss) if is_training else loss)
            except Exception:
                if not steps.is_eager:
                    raise
                # Python code may read the outputs' values. The loss runs only once in any case.
                self.loss.own_variables = {id(one): one for one in self._variables}
            with contextlib.suppress(Exception):  # This only finds the variables that they use.
                model.compute_metrics(x, y, outputs, sample_weight=weight)

    def _note(self, variable: Any, is_assigned: bool = False) -> None:
        self._current.own_variables[id(variable)] = variable
        if is_assigned:
            self._current.assigned.add(id(variable))

    @contextlib.contextmanager
    def _calling(self, kind: Kind, operation: Any, inputs: Any) -> Iterator[Call]:
        parent, (layout, tensors) = self._current, Layout.split(self.steps, inputs)
        call = Call(kind, len(self.calls), operation, parent, keras_steps.call_context())
        call.inputs = Example(layout, list(map(like, tensors)))
        writes = list(map(self.steps.version, tensors))
        self.calls.append(call)
        call.computed_inputs = sum(is_float(one) and id(one) not in self._given for one in tensors)
        call.place = len(parent.children)
        parent.children.append(call)
        self._current = call
        try:
            with self.steps.label(id(call)):
                yield call
        finally:
            self._current, call.end = parent, len(self.calls)
        self.overwrites |= writes != list(map(self.steps.version, tensors))

    def _state_with(self, outputs: Any) -> tuple[object, Any]:
        """Returns what is equal at two times if nothing has happened between them."""
        tensors = Layout.split(self.steps, outputs)[1]
        counts = len(self.calls), len(self._losses), self._scope.assignments
        return (counts, [(id(one), self.steps.version(one)) for one in tensors]), tensors

    def _call_layer(self, run: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread or not is_followed(
            self._current, self.steps, args, kwargs
        ):
            return run(layer, *args, **kwargs)
        with self._calling(Kind.LAYER, layer, (args, kwargs)) as call:
            outputs = run(layer, *args, **kwargs)
        self._settings[call] = undoing.settings_of(layer)
        if _is_plain(self.steps, outputs):
            call.output_bytes = Example.of(self.steps, outputs).size
            self._ends[call] = self._state_with(outputs)
        else:
            call.effect = f"{self.name(id(call))} returns something other than tensors"
        return outputs

    def _run_graph(self, function: Any, inputs: Any, wrap: Callable[[Any], Any]) -> Tensors | None:
        if threading.get_ident() != self._thread:
            return None
        graph = Graph(function, wrap)
        tensors, sizes = graph.start(inputs), dict[int, int]()
        with self._calling(Kind.GRAPH, graph, inputs) as whole:
            for place, node in enumerate(graph.nodes):
                places = range(place, place + 1)
                for key in tensors.keys() - sizes.keys():
                    sizes[key] = Example.of(self.steps, tensors[key]).size
                read = {key: tensors[key] for key in graph.inputs_of(places)}
                with self._calling(Kind.NODE, node.operation, list(read.values())) as call:
                    call.held = {key: Example.of(self.steps, one) for key, one in read.items()}
                    call.live_bytes = sum(map(sizes.__getitem__, tensors))
                    graph.run(places, tensors)
        outputs = [tensors[key] for key in graph.outputs]
        whole.held = {key: Example.of(self.steps, tensors[key]) for key in graph.outputs}
        whole.output_bytes = Example.of(self.steps, outputs).size
        self._ends[whole] = self._state_with(outputs)
        return outputs

    # Reading the trace.

    def _add_up(self, program: Program) -> None:
        by_label = collections.defaultdict(list)
        for call in self.calls:
            by_label[id(call)].append(call)
            by_label[id(call.operation)].append(call)
        variables = dict(zip(program.variables, self._variables, strict=True))
        trained = {node for node, one in variables.items() if self.is_trained(one)}
        if self.is_own:  # A gradient may pass through these, as a generator's does.
            trained |= {one for one in program.inputs if one.is_float}
        nodes = in_order(program.results)
        callers: dict[Node, Call] = {}
        for node in reversed(nodes):  # One without a label is of a call that reads it.
            callers[node] = next(
                iter(by_label.get(node.layer, ())), callers.get(node, self.calls[0])
            )
            callers.update(dict.fromkeys(node.inputs, callers[node]))
        for node, size in of_nodes(nodes, trained, functools.partial(self._element_bytes, callers)):
            callers[node].size += size
        for node in nodes:  # One of PyTorch's own modules reads its weights without Keras.
            for one in filter(variables.__contains__, node.inputs):
                callers[node].own_variables[id(variables[one])] = variables[one]
        self._require_only_inputs(nodes, callers)
        for label, what in program.effects:
            if label not in by_label and not self.steps.is_eager:
                raise Changed(f"the model {what}")
            for call in by_label.get(label, self.calls):
                call.effect = f"{self.name(label)} {what}"
        for call in reversed(self.calls):
            self._finish(call)

    def _element_bytes(self, callers: dict[Node, Call], node: Node) -> int:
        layers = (one for one in callers[node].ancestors() if one.kind is Kind.LAYER)
        call = next(layers, self.calls[0])
        kind = getattr(call.operation, "compute_dtype", "float32")
        size = {"float16": 2, "bfloat16": 2, "float64": 8}.get(kind, 4) if node.is_float else 1
        is_loop = isinstance(call.operation, keras.layers.RNN) and not call.operation.unroll
        if is_loop and call.inputs and self.mode is Mode.TRAIN and not self.steps.is_eager:
            shape = call.inputs.tensors[0].shape
            is_of_a_turn = node.shape[:1] == shape[:1] and len(node.shape) < len(shape)
            size *= max(1, (shape[1] or 0) // 2) if is_of_a_turn else 1  # A trace has two turns.
        return size

    def _finish(self, call: Call) -> None:
        call.own_saved = call.size.saved
        call.variables = dict(call.own_variables)
        for key in call.assigned:
            if (variable := call.own_variables[key]).trainable:
                raise Changed(f"a layer assigns to the weight {variable.path}")
        own = [size_of(one) for one in call.own_variables.values() if self.is_trained(one)]
        call.size += Size(gradients=sum(own), largest_gradient=max(own, default=0))
        for child in call.children:
            call.size += child.size
            call.variables |= child.variables
            call.assigned |= child.assigned
            call.effect = call.effect or child.effect

    def is_trained(self, variable: Any) -> bool:
        """Tells whether the step takes a variable's gradient."""
        return self.mode is Mode.TRAIN and id(variable) in self._trainable

    @functools.cached_property
    def _trainable(self) -> set[int]:
        return {id(one) for one in self.model.trainable_weights if is_float(one)}

    def _require_only_inputs(self, nodes: list[Node], callers: dict[Node, Call]) -> None:
        """A tensor that one layer keeps for another would get no gradient in another stage."""
        of_batch: set[Node] = set()
        taken: dict[Call, set[Node]] = collections.defaultdict(set)
        for node in nodes:
            sources = [one for one in node.inputs if one in of_batch]
            if sources or node.rule is Rule.BATCH:
                of_batch.add(node)
            for source in (one for one in sources if one.is_float and one.rule is not Rule.BATCH):
                for call in callers[node].ancestors():
                    if call.number <= callers[source].number < call.end:
                        break
                    taken[call].add(source)
        for call, found in taken.items():
            if call.parent and len(found) > call.computed_inputs:
                who = "its loss" if call.kind is Kind.LOSS else self.name(id(call))
                raise Changed(f"{who} reads a tensor that a layer has kept")


def is_followed(around: Call, steps: Steps, *arguments: Any) -> bool:
    """Tells whether a layer's call is one of a survey, and not a part of the one around it."""
    loops = (keras.layers.RNN, keras.layers.TimeDistributed)
    is_in_loop = around.kind is Kind.LAYER and isinstance(around.operation, loops)
    return not is_in_loop and _is_plain(steps, arguments)


def _is_plain(steps: Steps, structure: Any) -> bool:
    try:
        Layout.split(steps, structure)
    except Changed:
        return False
    return True


class _Scope(RecordingScope):
    def __init__(self, values: Any, note: Callable[..., None]) -> None:
        super().__init__(values, note)
        self.assignments, self._note = 0, note

    def add_update(self, update: tuple[Any, Any]) -> None:
        super().add_update(update)
        self.assignments += 1
        self._note(update[0], is_assigned=True)


@contextlib.contextmanager
def _explaining_failures(steps: Steps, model: Any) -> Iterator[None]:
    """Covers a trace, and turns its errors into `Changed`."""
    try:
        with undoing.tracing(steps, model):
            yield
    except Unreadable as error:
        raise Changed(f"a layer {error.args[-1]}") from None
    except Changed:
        raise
    except Exception as error:
        versions.refuse_if_missing(versions.PLANNING, error)
        raise Changed(f"tracing it raises {describe_error(error)}") from error


def regularized(model: Any) -> Tensors:
    """Returns the weights whose regularizers are a part of the loss."""
    return [one for one in model.trainable_weights if one.regularizer is not None]


def _numbers_of(model: Any) -> dict[tuple[Any, str], Any]:
    """Returns the numbers that the user's own layers hold."""
    return {
        (layer, name): value
        for layer in keras_copying.all_layers(model)
        if not type(layer).__module__.startswith("keras.")
        for name, value in undoing.settings_of(layer).items()
        if type(value) in (int, float)
    }

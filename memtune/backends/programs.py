"""A traced forward pass in the same terms for every backend: how each tensor is computed.

Each backend's `programs.py` knows its own operations, and says of each one by which `Rule` it
works and along which axes. `training.rows` works out from that whether rows stay apart.
"""

import collections
import enum
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from memtune.compat import keras_steps


class Rule(enum.Enum):
    """How a tensor comes from its inputs."""

    BATCH = enum.auto()  # It is one of the model's inputs.
    VARIABLE = enum.auto()  # It is the same throughout a step, and may change between steps.
    SEED = enum.auto()
    LITERAL = enum.auto()  # Its value is a part of the program.
    RESHAPE = enum.auto()
    REPEAT = enum.auto()  # It holds whole copies of its inputs, or is one of some equal parts.
    DRAW = enum.auto()  # It holds independent random numbers.
    ADD = enum.auto()
    LINEAR = enum.auto()  # Any other function that is linear in all of its floats together.
    PRODUCT = enum.auto()  # Elementwise, or of matrices.
    DIVIDE = enum.auto()
    SUM = enum.auto()
    MEAN = enum.auto()
    OTHER = enum.auto()  # Any other that treats all places alike, except along `Node.along`.
    UNKNOWN = enum.auto()
    GRADIENT = enum.auto()  # It stands for the loss's gradient with respect to its input.
    MATCH = enum.auto()  # Its inputs are pairs that must depend on the rows in the same way.


def rules_from(**names: str) -> dict[str, Rule]:
    """Returns the rule of each operation, from a list of operations for each rule's name."""
    return {name: Rule[rule.upper()] for rule, listed in names.items() for name in listed.split()}


@dataclass(eq=False, slots=True)
class Node:
    """One tensor.

    Attributes:
        name: That of the operation that makes it.
        inputs: Those that only give the shape of the result are left out.
        along: For each of the first inputs, the axes along which the operation combines or moves
            elements. An axis that it removes or resizes need not be listed.
        settings: Whatever else its value depends on, in a form that can be compared.
        layer: The innermost `Steps.label`, which is the `id` of a layer or of one call.
        compute: Returns its value from the inputs' values, if that is possible.
    """

    name: str
    rule: Rule
    shape: tuple[int | None, ...] = ()
    is_float: bool = True
    inputs: Sequence["Node"] = ()
    along: Sequence[Collection[int]] = ()
    settings: object = None
    layer: int = 0
    compute: Callable[..., Any] | None = None

    def value(self) -> Any:
        """Computes a tensor that depends on no data.

        Raises:
            LookupError: If it does.
        """
        if self.compute is None:
            raise LookupError(self.name)
        return self.compute(*(one.value() for one in self.inputs))

    def read_as(self, name: str, rule: Rule, *others: "Node") -> "Node":
        """Returns a tensor that stands for this one, and is of whichever layer reads it."""
        return Node(name, rule, self.shape, self.is_float, (self, *others))

    def then(self, name: str, rule: Rule, *others: "Node") -> "Node":
        """Returns a tensor of the same shape that is made from this one and some others."""
        return Node(name, rule, self.shape, self.is_float, (self, *others), layer=self.layer)


class Program(NamedTuple):
    """A traced function.

    Attributes:
        inputs, variables: The nodes of what it was given.
        effects: What it does that is kept outside Keras's variables, as the `id` of the layer and
            a predicate, such as "draws from TensorFlow's own generator".
    """

    inputs: list[Node]
    variables: list[Node]
    results: list[Node]
    effects: list[tuple[int, str]]


class Unreadable(Exception):
    """A function cannot be traced. The arguments are as for one of `Program.effects`."""


def literal(value: Any, shape: Sequence[Any] = (), is_float: bool = False, layer: int = 0) -> Node:
    """Returns the node of a known value."""
    return Node("", Rule.LITERAL, tuple(shape), is_float, layer=layer, compute=lambda: value)


def of_variable(variable: Any) -> Node:
    """Returns the node of one of Keras's variables."""
    rule = Rule.SEED if keras_steps.is_seed(variable) else Rule.VARIABLE
    return Node("", rule, tuple(variable.shape), "float" in str(variable.dtype))


def with_sources(nodes: Iterable[Node]) -> list[Node]:
    """Returns some tensors, and all that they are computed from."""
    found, seen = list(nodes), set[Node]()
    for node in found:
        found += [one for one in node.inputs if one not in seen]
        seen.update(node.inputs)
    return found


def in_order(results: Sequence[Node]) -> list[Node]:
    """Returns some tensors and all that they are computed from, each after its inputs."""
    readers = collections.Counter(one for node in set(with_sources(results)) for one in node.inputs)
    found = [one for one in dict.fromkeys(results) if not readers[one]]
    for node in found:
        for one in node.inputs:
            readers[one] -= 1
            found += [one] * (not readers[one])
    return found[::-1]


def _provided(nodes: Sequence[Node], name: str, pairs: Sequence[tuple[Node, Node]]) -> list[Node]:
    match = Node(name, Rule.MATCH, is_float=False, inputs=[one for pair in pairs for one in pair])
    match.layer = next((one.layer for one in nodes), 0)
    return [one.then(name, Rule.LINEAR, match) for one in nodes]


def loop(
    start: Sequence[Node], turn: Callable[[list[Node]], tuple[list[Node], Node]]
) -> list[Node]:
    """Returns the results of a loop. If its second turn changes nothing, no later one will.

    Args:
        turn: Takes what a turn starts with. It returns what the turn ends with, and what decides
            how many turns there are.
    """
    first, _ = turn([one.read_as("a loop", Rule.LINEAR) for one in start])
    second, condition = turn([one.then("a loop", Rule.LINEAR) for one in first])
    pairs = [*zip(start, start, strict=True), *zip(first, second, strict=True)]
    return _provided(second, "a loop", [*pairs, (condition, Node("", Rule.VARIABLE))])


def choice(condition: Node, branches: Sequence[Sequence[Node]], layer: int) -> list[Node]:
    """Returns the results of whichever branch a scalar chooses."""
    options = zip(*branches, strict=True)
    joined = [first.then("a condition", Rule.LINEAR, *rest, condition) for first, *rest in options]
    for node in joined:
        node.layer = layer
    return joined


def gradient_of(node: Node) -> Node:
    """Returns what the backward pass gives to the function that has made a tensor."""
    return node.read_as("a custom gradient", Rule.GRADIENT)


def with_custom_gradient(
    outputs: Sequence[Node], inputs: Sequence[Node], gradients: Sequence[Node | None]
) -> list[Node]:
    """Returns a function's outputs, which keep rows apart only if its own gradients do."""
    found = zip(inputs, gradients, strict=False)
    pairs = [(gradient_of(one), own) for one, own in found if own and one.is_float]
    return _provided(outputs, "a custom gradient", pairs)


def scope_name(number: int) -> str:
    """Returns the name of the name scope that stands for a label."""
    return f"layer_id_{number}"


def layer_in(name: str, otherwise: int) -> int:
    """Returns the innermost label in the name of an operation."""
    return int([otherwise, *re.findall(r"layer_id_(\d+)", name)][-1])

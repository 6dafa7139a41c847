"""Working out how each tensor of a forward pass depends on the rows of its batch.

The pass is traced for two batch sizes, and the two programs are followed side by side. The axis
that differs between them is a tensor's batch axis, and a number that differs is the batch's size.
From there each operation's rule says what its result is. No data is used and no tolerance, so the
answer holds for any batch, any weights and any precision. The tokens of a sequence can take the
place of rows.
"""

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from memtune.backends.programs import Node, Rule, with_sources


class Kind(enum.Enum):
    """What a tensor is."""

    LITERAL = enum.auto()  # A known value that is the same for any batch.
    CONSTANT = enum.auto()  # The same in every micro-batch of a step, as a weight is.
    SEED = enum.auto()
    ROWS = enum.auto()  # Each element depends on one row, and not on that row's place.
    SIZE = enum.auto()  # A known value that depends on the batch's size.
    TOTAL = enum.auto()  # An average over the rows, times a power of the batch's size.
    MIXED = enum.auto()  # Anything else.


class Fact(NamedTuple):
    """What is known of a tensor.

    Attributes:
        axis: The batch axis of `ROWS`.
        run: How many elements in a row along that axis belong to one row. A reshape makes it more
            than one.
        power: That of the batch's size in a `SIZE` or a `TOTAL`: 0 for a mean, and 1 for a sum.
        added_to: The variable that a sum has been added to.
        problem: For `MIXED`, the `id` of the layer at fault and a predicate that says what it does.
    """

    kind: Kind
    axis: int = 0
    run: int = 1
    power: int | None = 0
    added_to: Node | None = None
    problem: tuple[int, str] = (0, "")

    @property
    def is_constant(self) -> bool:
        """Whether each micro-batch has the whole batch's value."""
        return self.kind in (Kind.LITERAL, Kind.CONSTANT)

    @property
    def is_mean(self) -> bool:
        """Whether the whole batch's value is the weighted average of the micro-batches'."""
        return self.is_constant or self == Fact(Kind.TOTAL)


_COMBINES = "combines rows"
_USES_SIZE = "computes with the batch's size or with a row's place in it"
_SOURCES = {Rule.VARIABLE: Kind.CONSTANT, Rule.SEED: Kind.SEED}
_REDUCTIONS = {Rule.MEAN: 0, Rule.SUM: 1, Rule.PRODUCT: 1}
# Products are not among these, since JAX multiplies matrices without their axes of one.
_COMPUTING = (Rule.DIVIDE, Rule.MEAN, Rule.OTHER, Rule.SUM, Rule.UNKNOWN)
_LINEAR = (Rule.RESHAPE, Rule.REPEAT, Rule.ADD, Rule.LINEAR, Rule.SUM, Rule.MEAN)


class Comparison:
    """Follows two traces of one function, for batches of two different sizes."""

    def __init__(self, rows: int, other_rows: int) -> None:
        self._rows, self._other_rows = rows, other_rows
        self._facts: dict[tuple[Node, Node], Fact] = {}

    def fact(self, node: Node, other: Node) -> Fact:
        """Returns what a tensor is, given the same one of the other trace."""
        facts, waiting = self._facts, [(node, other)]
        while waiting:  # A deep model would be too much for recursion.
            first, second = pair = waiting.pop()
            if pair in facts:
                continue
            if _operation(first) != _operation(second):
                facts[pair] = _mixed(first, "runs differently for a batch of another size")
                continue
            inputs = list(zip(first.inputs, second.inputs, strict=True))
            if unknown := [one for one in inputs if one not in facts]:
                waiting += [pair, *unknown]
            else:
                facts[pair] = self._apply(first, second, [facts[one] for one in inputs])
        return facts[node, other]

    def _apply(self, node: Node, other: Node, inputs: list[Fact]) -> Fact:
        kinds = {one.kind for one in inputs}
        if Kind.MIXED in kinds:
            return next(one for one in inputs if one.kind is Kind.MIXED)
        if node.rule is Rule.BATCH:  # One that is the same for any batch is given whole.
            axes = [axis for axis, size in enumerate(node.shape) if size != other.shape[axis]]
            return Fact(Kind.ROWS, axes[0]) if axes else Fact(Kind.CONSTANT)
        if node.rule in _SOURCES:
            return Fact(_SOURCES[node.rule])
        if node.rule is Rule.MATCH:
            return _match(node, inputs)
        if node.rule is Rule.GRADIENT:
            return Fact(Kind.TOTAL, power=1) if inputs[0].is_constant else inputs[0]
        if node.rule is Rule.UNKNOWN and Kind.ROWS in kinds:
            return _mixed(node, "uses an operation that memtune does not know")
        if None in node.shape and kinds - {Kind.LITERAL, Kind.CONSTANT, Kind.SEED}:
            return _mixed(node, "makes a tensor whose shape is not known in advance")
        if Kind.ROWS in kinds or node.rule is Rule.DRAW or node.shape != other.shape:
            return self._with_rows(node, other, inputs)
        if node.rule is Rule.LITERAL or (Kind.SIZE in kinds and kinds <= {Kind.LITERAL, Kind.SIZE}):
            return self._by_value(node, other)
        if kinds & {Kind.SIZE, Kind.TOTAL}:
            return _with_totals(node, inputs)
        if Kind.SEED in kinds:
            return Fact(Kind.SEED)
        is_known = node.compute is not None and Kind.CONSTANT not in kinds
        return Fact(Kind.LITERAL if is_known else Kind.CONSTANT)

    def _with_rows(self, node: Node, other: Node, inputs: list[Fact]) -> Fact:
        kinds = {one.kind for one in inputs}
        if Kind.SIZE in kinds or Kind.TOTAL in kinds:
            return _mixed(node, _COMBINES if Kind.TOTAL in kinds else _USES_SIZE)
        if (Kind.SEED in kinds) != (node.rule is Rule.DRAW):
            return _mixed(node, "draws numbers that are not from a SeedGenerator")
        rows = [pair for pair in zip(node.inputs, inputs, strict=True) if pair[1].kind is Kind.ROWS]
        for source, fact, along in zip(node.inputs, inputs, node.along, strict=False):
            if fact.kind is Kind.ROWS and {fact.axis, fact.axis - len(source.shape)} & {*along}:
                return _mixed(node, _COMBINES)
        # If each row has several elements along the axis, they must be in the same places.
        layouts = {(_size(source, fact.axis) // self._rows, fact.run) for source, fact in rows}
        if node.rule is Rule.REPEAT:  # Its result has whole copies, however many.
            layouts = {(0, run) for _, run in layouts}
        axes = [axis for axis, size in enumerate(node.shape) if size != other.shape[axis]]
        if not axes and node.rule is Rule.DRAW:
            return _mixed(node, "draws numbers that all rows share")
        if not axes and node.rule in _REDUCTIONS and node.is_float and len(layouts) == 1:
            return Fact(Kind.TOTAL, power=_REDUCTIONS[node.rule])
        if len(axes) != 1 or len(layouts) > 1:
            return _mixed(node, _COMBINES)
        [axis] = axes
        count, rest = divmod(_size(node, axis), self._rows)
        if rest or not count or _size(other, axis) != count * self._other_rows:
            return _mixed(node, _COMBINES)
        if not rows:
            is_alike = node.rule in (Rule.REPEAT, Rule.DRAW) or _is_uniform(node, other, axis)
            return Fact(Kind.ROWS, axis, count) if is_alike else _mixed(node, _USES_SIZE)
        [(old_count, run)], (source, fact) = layouts, rows[0]
        if node.rule is Rule.RESHAPE:
            run, rest = divmod(run * _stride(source, fact.axis), _stride(node, axis))
        elif node.rule is not Rule.REPEAT:
            rest = count - old_count
        return _mixed(node, _COMBINES) if rest or count % run else Fact(Kind.ROWS, axis, run)

    def _by_value(self, node: Node, other: Node) -> Fact:
        try:
            first, second = _value(node), _value(other)
        except LookupError:
            return _mixed(node, _USES_SIZE)
        if np.array_equal(first, second, equal_nan=first.dtype.kind == "f"):
            return Fact(Kind.LITERAL)
        for power in (1, -1) if first.dtype.kind in "fiu" else ():
            scaled = first * (self._other_rows / self._rows) ** power
            if np.allclose(scaled, second, rtol=1e-6, atol=0):
                return Fact(Kind.SIZE, power=power)
        return Fact(Kind.SIZE, power=None)


def new_for_one_row(results: Sequence[Node], of_more_rows: Sequence[Node]) -> Node | None:
    """Returns an operation that only a batch of one row gets, as after a bare `squeeze`.

    Libraries leave out and rearrange copies along an axis of one, so that trace cannot be followed
    beside another. But it must compute nothing else, and on tensors of no other rank.
    """

    def computations(nodes: Sequence[Node]) -> dict[object, Node]:
        found = (one for one in with_sources(nodes) if one.rule in _COMPUTING or any(one.along))
        return {(one.layer, one.name, len(one.shape)): one for one in found}

    usual = computations(of_more_rows)
    return next((one for key, one in computations(results).items() if key not in usual), None)


def _with_totals(node: Node, inputs: Sequence[Fact]) -> Fact:
    """Sums and means over the rows stay what they are under linear functions alone."""
    pairs = list(zip(node.inputs, inputs, strict=True))
    if node.rule in _LINEAR:  # Whole numbers are axes, places and conditions.
        inputs = [fact for source, fact in pairs if source.is_float or not fact.is_constant]
    powers = [one.power for one in inputs if one.power is not None]
    totals = [place for place, one in enumerate(inputs) if one.kind is Kind.TOTAL]
    is_plain = not any(one.kind is Kind.SEED or one.added_to for one in inputs)
    if is_plain and node.is_float and len(powers) == len(inputs):
        if node.rule is Rule.PRODUCT and len(totals) <= 1:
            return Fact(Kind.TOTAL, power=sum(powers))
        if node.rule is Rule.DIVIDE and totals in ([], [0]):
            return Fact(Kind.TOTAL, power=powers[0] - powers[1])
        if node.rule in _LINEAR and len(set(powers)) == 1:
            return Fact(Kind.TOTAL, power=powers[0])
        variables = [one for one in node.inputs if one.rule is Rule.VARIABLE]
        if node.rule is Rule.ADD and variables and sorted(powers) == [0, 1]:
            return Fact(Kind.TOTAL, power=1, added_to=variables[0])
    return _mixed(node, _COMBINES if totals else _USES_SIZE)


def _match(node: Node, inputs: Sequence[Fact]) -> Fact:
    """A literal can stand for anything, as zeros do for a gradient that is not needed."""
    for first, second in zip(inputs[::2], inputs[1::2], strict=True):
        is_alike = first == second or second.kind is Kind.LITERAL
        if not (is_alike or (first.is_constant and second.is_constant)):
            return _mixed(node, _USES_SIZE if first.kind is Kind.SIZE else _COMBINES)
    return Fact(Kind.CONSTANT)


def _operation(node: Node) -> tuple[object, ...]:
    return node.name, node.rule, node.settings, len(node.shape), len(node.inputs)


def _mixed(node: Node, what: str) -> Fact:
    return Fact(Kind.MIXED, problem=(node.layer, f"{what} ({node.name})" if node.name else what))


def _size(node: Node, axis: int) -> int:
    return node.shape[axis] or 0


def _stride(node: Node, axis: int) -> int:
    return math.prod(size or 1 for size in node.shape[axis + 1 :])


def _value(node: Node) -> Any:
    value = node.value()
    array = np.asarray(keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else value)
    return array.astype(np.float32) if "float" in array.dtype.name and array.itemsize < 4 else array


def _is_uniform(node: Node, other: Node, axis: int) -> bool:
    """Tells whether a literal with a batch axis, such as NumPy's zeros, is alike in every row."""
    if node.rule is not Rule.LITERAL:
        return False
    both = np.concatenate([_value(node), _value(other)], axis)
    return bool((both == both.take([0], axis)).all())

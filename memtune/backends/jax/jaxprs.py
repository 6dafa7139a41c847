"""Reading a jaxpr into operations and buffers.

XLA will rewrite it, and is asked for the total. This reading is what names the layers and tensors
that cost most, and what answers for a GPU that is not there.
"""

import math
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from memtune.backends.dataflow import Buffer, Operation

_LOOPS_AND_BRANCHES = frozenset({"scan", "while", "cond"})
# XLA makes these a part of whatever reads them.
_VIEWS = frozenset(
    {"broadcast_in_dim", "copy", "iota", "reshape", "slice", "squeeze", "stop_gradient"}
)


class _Value(NamedTuple):
    buffer: Buffer | None = None
    source: Operation | None = None


def operations_of(closed: Any, layers: Collection[str]) -> tuple[list[Operation], int]:
    """Returns a step's operations, and how many equations it has in all."""
    reader = _Reader(layers)
    results = reader.read(closed.jaxpr, [_Value()] * len(closed.jaxpr.invars), "")
    for value in results:  # The new state takes the place of the old, which was donated.
        if value.buffer and value.buffer.is_gradient:
            value.buffer.size, value.buffer.name = 0, ""
    return reader.operations, _count(closed.jaxpr)


def _count(jaxpr: Any) -> int:
    return len(jaxpr.eqns) + sum(_count(one) for each in jaxpr.eqns for one in _inner(each))


def _inner(equation: Any) -> list[Any]:
    found = []
    for parameter in equation.params.values():
        for one in parameter if isinstance(parameter, tuple) else [parameter]:
            if isinstance(one, core.ClosedJaxpr | core.Jaxpr):
                found.append(getattr(one, "jaxpr", one))
    return found


class _Reader:
    def __init__(self, layers: Collection[str]) -> None:
        self.operations: list[Operation] = []
        self._layers = layers
        self._is_backward = False

    def read(self, jaxpr: Any, arguments: Sequence[_Value], scope: str) -> list[_Value]:
        values = dict(zip(jaxpr.invars, arguments, strict=True))

        def look_up(atoms: Sequence[Any]) -> list[_Value]:
            return [values.get(a, _Value()) if isinstance(a, core.Var) else _Value() for a in atoms]

        for equation in jaxpr.eqns:
            inputs = look_up(equation.invars)
            outputs = self._apply(equation, inputs, f"{scope}/{equation.source_info.name_stack}")
            values.update(zip(equation.outvars, outputs, strict=True))
        return look_up(jaxpr.outvars)

    def _apply(self, equation: Any, inputs: list[_Value], scope: str) -> list[_Value]:
        kind, inner = equation.primitive.name, _inner(equation)
        self._is_backward |= "transpose(" in scope
        if kind in _VIEWS:
            return inputs[:1] or [_Value()]
        is_call = len(inner) == 1 and len(inner[0].invars) == len(inputs)
        if is_call and kind not in _LOOPS_AND_BRANCHES:
            return self.read(inner[0], inputs, scope)
        layer = ""
        for name in re.split(r"[/()]", scope):
            if (path := f"{layer}/{name}".removeprefix("/")) in self._layers:
                layer = path
        writes = [self._buffer(one.aval, kind, layer) for one in equation.outvars]
        reads = dict.fromkeys(one.buffer for one in inputs if one.buffer)
        after = [one.source for one in inputs if one.source]
        in_place = kind not in ("dot_general", "conv_general_dilated")
        self.operations.append(Operation(kind, list(reads), writes, after, in_place))
        return [_Value(buffer, self.operations[-1]) for buffer in writes]

    def _buffer(self, aval: Any, kind: str, layer: str) -> Buffer:
        shape = tuple(getattr(aval, "shape", ()))
        size = math.prod(shape) * getattr(getattr(aval, "dtype", None), "itemsize", 0)
        return Buffer.of_kernel(size, kind, layer, shape, self._is_backward)

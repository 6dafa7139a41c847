"""Reading a jaxpr into operations and buffers.

XLA will rewrite it, and is asked for the total. This reading is what names the layers and tensors
that cost most, and what answers for a GPU that is not there.
"""

import math
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from memtune.backends.dataflow import Buffer, Operation, Role, roles_from

_LOOPS = frozenset({"scan", "while"})
# XLA makes these a part of whatever reads them.
_VIEWS = frozenset(
    {"broadcast_in_dim", "copy", "iota", "reshape", "slice", "squeeze", "stop_gradient"}
)
_ROLES = roles_from(
    library="conv_general_dilated dot_general fft scan sort top_k while",
    costly="erfc random_bits",
    reduction="argmax cond reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum "
    "reduce_window_max reduce_window_sum scatter",
    scatter="scatter-add select_and_scatter_add",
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
    reader.end_with(results)
    return reader.operations, _count(closed.jaxpr)


def _sources(values: Sequence[_Value]) -> tuple[list[Buffer], tuple[()], list[Operation]]:
    """Returns the `reads`, `writes` and `after` of an operation that only reads some values."""
    reads = dict.fromkeys(one.buffer for one in values if one.buffer)
    return list(reads), (), [one.source for one in values if one.source]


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

    def end_with(self, results: Sequence[_Value]) -> None:
        """Adds an operation that needs the results."""
        self.operations.append(Operation("Return", *_sources(results)))

    def _apply(self, equation: Any, inputs: list[_Value], scope: str) -> list[_Value]:
        kind, inner = equation.primitive.name, _inner(equation)
        self._is_backward |= "transpose(" in scope
        if kind in _VIEWS:
            return inputs[:1] or [_Value()]
        is_call = len(inner) == 1 and len(inner[0].invars) == len(inputs)
        if is_call and kind not in {*_LOOPS, "cond"}:
            return self.read(inner[0], inputs, scope)
        layer = ""
        for name in re.split(r"[/()]", scope):
            if (path := f"{layer}/{name}".removeprefix("/")) in self._layers:
                layer = path
        writes = [self._buffer(one.aval, kind, layer) for one in equation.outvars]
        reads, _, after = _sources(inputs)
        in_place = kind not in ("dot_general", "conv_general_dilated")
        operation = Operation(kind, reads, writes, after, in_place)
        operation.role = _ROLES.get(kind, Role.ELEMENTWISE)
        if kind in _LOOPS:
            operation.body = self._read_body(inner[-1], scope)
        self.operations.append(operation)
        return [_Value(buffer, operation) for buffer in writes]

    def _read_body(self, jaxpr: Any, scope: str) -> list[Operation]:
        reader = _Reader(self._layers)
        reader.end_with(reader.read(jaxpr, [_Value()] * len(jaxpr.invars), scope))
        return reader.operations

    def _buffer(self, aval: Any, kind: str, layer: str) -> Buffer:
        shape = tuple(getattr(aval, "shape", ()))
        size = math.prod(shape) * getattr(getattr(aval, "dtype", None), "itemsize", 0)
        return Buffer.of_kernel(size, kind, layer, shape, self._is_backward)

"""From a traced function's graph to the operations that will really run, and what they allocate.

TensorFlow rewrites a graph before it runs it. The rewrites that matter to memory are repeated here:
calls are inlined, repeated operations are merged, and those that nothing needs are dropped.
"""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from memtune.backends.dataflow import Buffer, Operation, Role, Untraceable, needed_by_last
from memtune.backends.tensorflow import graph_facts, kernels
from memtune.backends.tensorflow.sizes import likely_size, scratch_of, shape_of, size_of
from memtune.compat.tensorflow import tracing

# A sum of more than this makes Grappler think that memory is short.
_LONG_SUM_BYTES = 128 * 2**20


class _Value(NamedTuple):
    """A tensor: the operation that yields it, and the buffers that it keeps alive."""

    source: Operation | None = None
    place: int = 0
    buffers: tuple[Buffer, ...] = ()

    @property
    def size(self) -> int:
        return sum(buffer.size for buffer in self.buffers)


def operations_of(
    graph: Any, layers: Mapping[str, str], rows: int
) -> tuple[list[Operation], int, bool]:
    """Returns a function graph's operations, how many were traced, and whether XLA compiles some.

    Args:
        layers: The name of the layer that each name scope belongs to.
        rows: The size of the batch.

    Raises:
        Untraceable: If the sizes of tensors that matter are unknown.
    """
    reader = _Reader(layers, rows)
    operations = reader.needed_for(reader.read(graph, []))
    # What only elementwise operations of the forward pass read, they may be fused to do without.
    unfused = (one for one in operations if not one.in_place or one in reader.backward)
    lasting = {buffer for operation in unfused for buffer in operation.reads}
    for buffer in (buffer for operation in operations for buffer in operation.writes):
        buffer.is_certain &= buffer.is_gradient or buffer in lasting
    return _with_running_totals(operations), reader.traced, reader.calls_compiler


def _with_running_totals(operations: list[Operation]) -> list[Operation]:
    """When memory is short, Grappler adds each term of a long sum to a total once it exists.

    The additions lag behind, so about half of the terms are likely to be there together.
    """
    readers = collections.Counter(one for operation in operations for one in operation.reads)
    rewritten = []
    for operation in operations:
        terms = operation.reads
        if operation.kind == "AddN" and len(terms) > 2:
            for term in terms[1:]:
                term.is_certain = False
            if sum(one.size for one in terms) > _LONG_SUM_BYTES:
                early = {one for one in terms[2::2] if readers[one] == 1}
                writers = [one for one in operation.after if early.intersection(one.writes)]
                additions = [
                    Operation(
                        "AssignAdd", [*early.intersection(one.writes)], after=[one], role=Role.VIEW
                    )
                    for one in dict.fromkeys(writers)
                ]
                added = {term for one in additions for term in one.reads}
                operation.reads = [one for one in terms if one not in added]
                operation.after = [*operation.after, *additions]
                rewritten += additions
        rewritten.append(operation)
    return rewritten


class _Reader:
    def __init__(self, layers: Mapping[str, str], rows: int, prefix: str = "") -> None:
        self.operations: list[Operation] = []
        self.traced = 0
        self.calls_compiler = False
        self.appended: list[_Value] = []
        self.backward: set[Operation] = set()
        self._layers = layers
        self._rows = rows
        self._prefix = prefix
        self._is_certain = True
        self._is_eigen = tracing.convolves_with_eigen()
        self._effects: list[Operation] = []
        self._seen: dict[Any, list[_Value]] = {}

    def read(self, graph: Any, arguments: Sequence[_Value]) -> list[_Value]:
        """Adds a graph's operations, and returns its results."""
        done: dict[str, list[_Value]] = {}
        for placeholder, value in zip(graph.inputs, arguments, strict=False):
            done[placeholder.op.name] = [value]
        for op in graph_facts.in_order(graph):
            self.traced += 1
            if op.name not in done:
                inputs = [done[one.op.name][one.value_index] for one in op.inputs]
                waits = [done[one.name][-1] for one in op.control_inputs]
                done[op.name] = self._read_op(op, inputs, waits)
        return [done[one.op.name][one.value_index] for one in graph.outputs]

    def needed_for(self, results: Sequence[_Value]) -> list[Operation]:
        """Returns the operations that the results or a side effect need, and a last for results."""
        sources = [value.source for value in results if value.source]
        end = Operation("Return", _buffers(results), after=[*sources, *self._effects])
        return needed_by_last([*self.operations, end])

    def _read_op(self, op: Any, inputs: list[_Value], waits: list[_Value]) -> list[_Value]:
        kind = op.type
        if kind in kernels.CALLS:
            return self._inline(op, "f", inputs) or [_Value()]
        if kind in kernels.BRANCHES:
            return self._read_branches(op, inputs) or [_Value()]
        if kind in kernels.SHAPES and op.inputs[0].shape.is_fully_defined():
            inputs = []
        sizes = [size_of(tensor) for tensor in op.outputs]
        viewed = graph_facts.viewed_input(op, sizes)
        if not waits and kind == "IdentityN":
            return inputs
        if not waits and viewed is not None and op.inputs[viewed].shape == op.outputs[0].shape:
            return [inputs[viewed]] * len(sizes)
        is_stateful = op.op_def.is_stateful
        key = None
        if not is_stateful and any(size and size >= graph_facts.SMALL_BYTES for size in sizes):
            operands = tuple(map(self._identify, op.inputs, inputs))
            key = kind, operands, tuple(waits), graph_facts.attributes(op)
            if key in self._seen and inputs:
                return self._seen[key]
        after = [value.source for value in (*inputs, *waits) if value.source]
        operation = Operation(kind, _buffers(inputs), (), after, kind in kernels.IN_PLACE)
        operation.keeps_inputs = kind in kernels.OUT_OF_PLACE
        operation.role = kernels.role_of(kind) if viewed is None else Role.VIEW
        if kind in kernels.LOOPS:
            kept = self._read_loop(op, operation, inputs)
        elif viewed is not None:
            kept = [inputs[viewed].buffers] * len(sizes)
        else:
            kept = self._outputs(op, operation, inputs, sizes)
        self.operations.append(operation)
        if operation.reads and self._place(op)[1]:
            self.backward.add(operation)
        if is_stateful and kind not in ("ReadVariableOp", "ResourceGather", "VariableShape"):
            self._effects.append(operation)
        values = [_Value(operation, index, one) for index, one in enumerate(kept or [()])]
        self._seen[key] = values
        return values

    @staticmethod
    def _identify(tensor: Any, value: _Value) -> Any:
        """Returns something that is equal for two tensors that will be merged."""
        is_size = tensor.dtype.is_integer and not value.buffers
        formula = graph_facts.formula(tensor) if is_size or tensor.op.type == "Const" else None
        return formula or (value.source or tensor.ref(), value.place)

    def _outputs(
        self, op: Any, operation: Operation, inputs: list[_Value], sizes: list[int | None]
    ) -> list[tuple[Buffer, ...]]:
        """Sets what an operation allocates, and returns the buffers behind each of its outputs."""
        kind = op.type
        if kind == "IdentityN":
            return [value.buffers for value in inputs]
        if kind in kernels.APPENDS:
            if graph_facts.makes_list_grow(op):
                self.appended.append(inputs[kernels.APPENDS[kind]])
            return [_buffers(inputs)]
        if kind in ("ReadVariableOp", "Placeholder"):
            return [()]
        if kind.startswith("Optional") or kind in ("TensorListPopBack", "TensorListGetItem"):
            return [_buffers(inputs)] * len(sizes)
        if kind == "TensorListFromTensor" and (size := size_of(op.inputs[0])):
            operation.writes = self._new(op, op.inputs[0], size, is_known=True)
            for buffer in operation.writes:
                buffer.pieces = buffer.shape[0] or 1
            return [operation.writes]
        kept = [
            self._new(
                op,
                tensor,
                self._guess_size(op, tensor, inputs) if size is None else size,
                is_known=size is not None,
            )
            for tensor, size in zip(op.outputs, sizes, strict=True)
        ]
        operation.writes = [buffer for buffers in kept for buffer in buffers]
        operation.scratch = scratch_of(op, self._is_eigen)
        return kept

    def _new(self, op: Any, tensor: Any, size: int, is_known: bool) -> tuple[Buffer, ...]:
        if size < graph_facts.SMALL_BYTES:
            return ()
        layer, is_gradient = self._place(op)
        shape = tuple(tensor.shape) if tensor.shape.rank else ()
        buffer = Buffer.of_kernel(size, op.type, layer, shape, is_gradient)
        buffer.is_certain = (
            is_known and self._is_certain and not graph_facts.may_be_elsewhere(op, tensor)
        )
        return (buffer,)

    def _place(self, op: Any) -> tuple[str, bool]:
        """Returns an operation's layer, and whether it comes after the forward pass."""
        name = self._prefix + op.name
        scope = name.replace("gradient_tape/", "")
        while scope and scope not in self._layers:
            scope = scope.rpartition("/")[0]
        return self._layers.get(scope, ""), "gradient" in name or not (scope or "loss" in name)

    def _guess_size(self, op: Any, tensor: Any, inputs: list[_Value]) -> int:
        """Returns a likely size for a tensor whose shape is known only as the step runs."""
        if (size := likely_size(op, tensor)) is not None:
            return size
        shape = shape_of(tensor) or (None, None)
        sizes = [0, *(size_of(one) or 0 for one in op.inputs), *(one.size for one in inputs)]
        layer, is_gradient = self._place(op)
        is_large = tensor.dtype.is_floating and len(shape) > 2 and op.type not in kernels.IN_PLACE
        if None not in shape[1:]:  # The batch, which a ragged tensor or a function has lost.
            sizes.append(self._rows * math.prod(one or 0 for one in shape[1:]) * tensor.dtype.size)
        elif layer and is_large and not is_gradient:
            raise Untraceable(f"the shapes in its layer {layer} depend on the data")
        return max(sizes)

    def _inline(self, op: Any, attribute: str, arguments: list[_Value]) -> list[_Value]:
        prefix, self._prefix = self._prefix, f"{self._prefix}{op.name}/"
        was_certain = self._is_certain
        # A branch may not be taken, and XLA rewrites a function at will.
        is_compiled = op.type in kernels.CALLS and tracing.is_compiled(op, attribute)
        self.calls_compiler |= is_compiled
        self._is_certain &= op.type in kernels.CALLS and not is_compiled
        results = self.read(tracing.function_graph(op, op.get_attr(attribute)), arguments)
        self._prefix, self._is_certain = prefix, was_certain
        return results

    def _read_branches(self, op: Any, inputs: list[_Value]) -> list[_Value]:
        """Follows the longer branch, unless that one handles exceptional values.

        When Keras divides an embedding's sparse gradient, one branch searches for zeros and NaNs.
        """

        def likelihood(name: str) -> tuple[bool, int]:
            kinds = [
                one.type for one in tracing.function_graph(op, op.get_attr(name)).get_operations()
            ]
            return "Where" not in kinds, len(kinds)

        likely = max(("then_branch", "else_branch"), key=likelihood)
        switch = Operation("Switch", after=[one.source for one in inputs if one.source])
        self.operations.append(switch)
        return self._inline(op, likely, [one._replace(source=switch) for one in inputs[1:]])

    def _read_loop(
        self, op: Any, operation: Operation, inputs: list[_Value]
    ) -> list[tuple[Buffer, ...]]:
        """Treats a loop as one operation, whose lists grow by what each turn leaves in them."""
        reader = _Reader(self._layers, self._rows, self._prefix)
        # What one turn gets from the last is known only once the body has been read.
        carried = [Buffer(0, "") for _ in inputs]
        results = reader.read(
            tracing.function_graph(op, op.get_attr("body")),
            [_Value(buffers=(one,)) for one in carried],
        )
        self.traced += reader.traced
        meant = {one: result.buffers for one, result in zip(carried, results, strict=True)}

        outer = dict(zip(carried, inputs, strict=True))

        def made_in_a_turn(value: _Value) -> list[Buffer]:
            return [one for each in value.buffers for one in meant.get(each, [each]) if one.size]

        lists = {
            one: self._in_every_turn(op, one)
            for value in reader.appended
            for one in made_in_a_turn(value)
        }
        kept, writes = [], list(lists.values())
        for value, result, tensor in zip(inputs, results, op.outputs, strict=True):
            made = made_in_a_turn(result)
            if tensor.dtype == tf.variant:
                # A list of another list's items keeps that one's memory alive.
                borrowed = [outer[one] for one in result.buffers if meant.get(one) == (one,)]
                grown = tuple({lists[one]: None for one in made if one in lists})
                kept.append(grown + _buffers(borrowed))
            else:
                kept.append(self._new(op, tensor, size_of(tensor) or 0, False) if made else ())
                writes += kept[-1]
            if result.buffers == (carried[len(kept) - 1],):  # It only passes through.
                kept[-1] = value.buffers
        operation.writes = writes
        operation.body = reader.needed_for(results)
        return kept

    def _in_every_turn(self, loop: Any, buffer: Buffer) -> Buffer:
        turns, is_fixed = graph_facts.count_turns(loop)
        return dataclasses.replace(
            buffer,
            size=buffer.size * turns,
            pieces=buffer.pieces * turns,
            shape=(turns, *buffer.shape),
            is_certain=buffer.is_certain and is_fixed and self._is_certain,
        )


def _buffers(values: Sequence[_Value]) -> tuple[Buffer, ...]:
    return tuple(dict.fromkeys(buffer for value in values for buffer in value.buffers))

"""What a traced graph says about one of its operations or tensors."""

from typing import Any

import tensorflow as tf

from memtune.backends.dataflow import Untraceable
from memtune.backends.tensorflow import kernels
from memtune.backends.tensorflow.sizes import size_of
from memtune.compat.tensorflow import tracing

SMALL_BYTES = 4096
"""Tensors below this size decide nothing, and most tensors are below it."""


def in_order(graph: Any) -> list[Any]:
    """Returns a graph's operations, each after those that it depends on.

    The order of creation will not do: taking a gradient gives the forward loop new inputs.
    """
    ordered: dict[str, Any] = {}
    for last in graph.get_operations():
        stack = [last]
        while stack:
            op = stack[-1]
            sources = (*(tensor.op for tensor in op.inputs), *op.control_inputs)
            if missing := [source for source in sources if source.name not in ordered]:
                stack += missing
            else:
                ordered[op.name] = stack.pop()
    return list(ordered.values())


def attributes(op: Any) -> tuple[tuple[str, bytes], ...]:
    """Returns an operation's attributes, for comparison."""
    pairs = op.node_def.attr.items()
    return tuple(sorted((name, one.SerializeToString()) for name, one in pairs if name[0] != "_"))


def formula(tensor: Any, depth: int = 4) -> Any:
    """Returns how a tensor is worked out from constants in a few steps, or `None` if it is not."""
    op = tensor.op
    if op.type == "Const":
        return attributes(op)
    if not (depth and op.inputs) or op.op_def.is_stateful:
        return None
    operands = tuple(formula(one, depth - 1) for one in op.inputs)
    return (op.type, tensor.value_index, attributes(op), operands) if all(operands) else None


def makes_list_grow(op: Any) -> bool:
    """Tells an item that is added in each turn of a loop from one that replaces another."""
    if op.type != "TensorListSetItem":
        return True
    # A recurrent layer that returns only its last output writes each one to the same place, and
    # the gradient of a list puts zeros where it has taken an item out.
    _, index, item = op.inputs
    return index.op.type != "Const" and item.op.type not in ("Fill", "ZerosLike")


def may_be_elsewhere(op: Any, tensor: Any) -> bool:
    """Tells whether a tensor may be optimised away, or stay on the host while the model is not."""
    is_avoidable = op.type in kernels.AVOIDABLE
    if op.type == "Transpose":  # Those that turn a sequence for a recurrent layer's lists stay.
        is_avoidable = {one.type for one in tensor.consumers()} != {"TensorListFromTensor"}
        is_avoidable |= op.inputs[0].op.type == "Transpose"
    is_on_host = tensor.dtype == tf.int32 or "CPU" in op.device.upper()
    return is_avoidable or is_on_host or tracing.is_in_jit_scope(op)


def viewed_input(op: Any, sizes: list[int | None]) -> int | None:
    """Returns the index of the input whose memory an operation's output is, if there is one."""
    kind = op.type
    if kind in kernels.VIEWS:
        return 0
    if kind in kernels.VIEWS_IF_WHOLE and (kind != "AddN" or len(op.inputs) == 1):
        index = {"Split": 1, "StridedSliceGrad": 4}.get(kind, 0)
        source = op.inputs[index]
        if source.dtype == op.outputs[0].dtype and sizes[0] and size_of(source) == sizes[0]:
            return index
    if kind in kernels.NEUTRAL_OPERANDS and (sizes[0] or 0) >= SMALL_BYTES:
        for index, operand in enumerate(op.inputs):
            neutral = kernels.NEUTRAL_OPERANDS[kind]
            if operand.shape.rank == 0 and tf.get_static_value(operand) == neutral:
                return 1 - index
    return None


def count_turns(loop: Any) -> tuple[int, bool]:
    """Returns how often a loop runs, and whether that is more than a guess.

    Raises:
        Untraceable: If there is nothing to go by.
    """
    condition = tracing.function_graph(loop, loop.get_attr("cond"))
    given = {one.op.name: outer for one, outer in zip(condition.inputs, loop.inputs, strict=True)}
    tests = [op for op in condition.get_operations() if op.type == "Less"]
    ends = {_constant(given.get(test.inputs[1].op.name, test.inputs[1])) for test in tests}
    known = [end for end in ends if end is not None and end >= 0]
    if not known:
        raise Untraceable("it has a loop whose length depends on the data")
    is_plain = all(op.type in kernels.COUNTING for op in condition.get_operations())
    # A recurrent layer counts to one end twice: by its time steps, and by its most iterations.
    return max(1, min(known)), is_plain and len(tests) == 2 and len(ends) == 1


def _constant(tensor: Any) -> int | None:
    while tensor.op.type in ("Identity", "Max") and tensor.op.inputs[0].shape.rank == 0:
        tensor = tensor.op.inputs[0]
    if tensor.op.type in kernels.LOOPS and tensor.value_index == 0:  # Its gradient's end.
        return count_turns(tensor.op)[0]
    value = tf.get_static_value(tensor) if tensor.dtype.is_integer else None
    return None if value is None or value.shape else int(value)

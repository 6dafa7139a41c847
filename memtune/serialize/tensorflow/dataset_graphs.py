"""Whether a copy of a pipeline's graph behaves as the pipeline does.

A graph holds no state: not what is in a cache, and not a seed that TensorFlow picked by itself. So
it is sent only if all that the pipeline keeps from one pass to the next can be computed again. Else
each half of a split would make draws of its own, and validation rows would get into training.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

_CALLS_PYTHON = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
# TensorFlow calls these stateful, but their results depend only on their inputs and functions.
_REPEATABLE = frozenset(
    {
        *("Assert", "CheckNumerics", "PrintV2", "StatelessRandomGetAlg"),
        *("Case", "If", "While", "StatefulPartitionedCall"),
        *("LookupTableFindV2", "LookupTableSizeV2"),
    }
)
_DRAWING = ("Shuffle", "Random", "Sampling", "DataService")
# For each stage that can make the same draws in every pass: the attribute that says that it does
# not, and the places of its seeds among its inputs.
_SEEDS = {
    "ShuffleDataset": ("reshuffle_each_iteration", (2, 3)),
    "ShuffleDatasetV3": ("reshuffle_each_iteration", (2, 3)),
    "GlobalShuffleDataset": ("reshuffle_each_iteration", (1, 2)),
    "RandomDataset": ("rerandomize_each_iteration", (0, 1)),
    "RandomDatasetV2": ("rerandomize_each_iteration", (0, 1)),
    "SamplingDataset": ("", (2, 3)),
}


class Pipeline:
    """A dataset's graph.

    Args:
        keeps_order: Whether its options have parallel stages keep their elements in order.
    """

    def __init__(self, definition: Any, keeps_order: bool) -> None:
        self._nodes = {node.name: node for node in definition.node}
        self._functions = {one.signature.name: one for one in definition.library.function}
        self._keeps_order = keeps_order

    def can_be_copied(self) -> bool:
        """Tells whether the graph can run in a trial. Otherwise it must run in the caller."""
        stages = self._stages(self._nodes.values())
        if any(node.op in _CALLS_PYTHON for stage in stages for node in self._with_calls(stage)):
            return False
        if any(self._is_seeded(stage) is False for stage in stages):
            return False
        return not any(map(self._keeps_draws, stages)) and not any(map(self._keeps_files, stages))

    def _stages(self, nodes: Iterable[Any]) -> list[Any]:
        return [node for node in nodes if "Dataset" in node.op]

    def _constant(self, node: Any, index: int) -> Any:
        return tf.make_ndarray(self._input(node.input[index]).attr["value"].tensor).item()

    def _input(self, name: str) -> Any:
        return self._nodes[name.lstrip("^").partition(":")[0]]

    def _is_outermost(self, stage: Any) -> bool:
        return self._nodes.get(stage.name) is stage

    def _is_seeded(self, stage: Any) -> bool | None:
        """For a stage that makes the same draws in every pass, tells whether a copy makes them."""
        if stage.op not in _SEEDS or not self._is_outermost(stage):
            return None
        anew, places = _SEEDS[stage.op]
        if anew in stage.attr and stage.attr[anew].b:
            return None
        return any(self._constant(stage, place) for place in places)

    def _keeps_files(self, stage: Any) -> bool:
        """Files hold what an earlier pass gave, and a trial that is killed leaves them locked."""
        is_cache = stage.op.startswith("CacheDataset")
        return bool(stage.op.startswith("Snapshot") or (is_cache and self._constant(stage, 1)))

    def _keeps_draws(self, stage: Any) -> bool:
        if not any(node.op.startswith("CacheDataset") for node in self._with_calls(stage)):
            return False
        earlier = (node for one in self._up_to(stage) for node in self._with_calls(one))
        return not all(map(self._is_repeatable, earlier))

    def _is_repeatable(self, node: Any) -> bool:
        if "Dataset" not in node.op:
            return node.op in _REPEATABLE or node.op in self._functions or not _is_stateful(node.op)
        if any(word in node.op for word in _DRAWING):
            return bool(self._is_seeded(node))
        order = node.attr["deterministic"].s if "deterministic" in node.attr else b"true"
        is_sloppy = "sloppy" in node.attr and node.attr["sloppy"].b
        return not is_sloppy and (order == b"true" or (order != b"false" and self._keeps_order))

    def _up_to(self, stage: Any) -> list[Any]:
        """Returns a stage and all those that it reads from."""
        found, names = [stage], {stage.name}
        for node in found:
            for source in map(self._input, node.input):
                if source.name not in names:
                    names.add(source.name)
                    found.append(source)
        return self._stages(found)

    def _with_calls(self, first: Any) -> Iterator[Any]:
        """Yields an operation, and those in the functions that it calls at any depth."""
        nodes, seen = [first], set[str]()
        for node in nodes:
            yield node
            named = (one for value in node.attr.values() for one in (value.func, *value.list.func))
            for name in {node.op, *(one.name for one in named)} & self._functions.keys() - seen:
                seen.add(name)
                nodes += self._functions[name].node_def


@functools.cache
def _is_stateful(op: str) -> bool:
    try:
        return bool(tf.Graph().op_def_for_type(op).is_stateful)
    except tf.errors.NotFoundError:
        return True

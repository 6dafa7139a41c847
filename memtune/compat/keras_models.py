"""What a model does not tell in public of how it was built and compiled."""

from collections.abc import Iterator
from typing import Any

from memtune.compat.features import Feature

GRAPHS = Feature(
    "compare how two models are connected and compiled",
    ("_nodes_by_depth in keras:Function", "_compile_config in keras:Model"),
    "A search that resumes compares only their layers, optimizers and losses.",
)


def calls_in(graph: Any) -> Iterator[tuple[Any, Any, Any, Any]]:
    """Yields a Functional model's calls in order: the operation, args, kwargs and outputs."""
    levels = () if GRAPHS.missing else sorted(graph._nodes_by_depth.items(), reverse=True)
    for node in (node for _, nodes in levels for node in nodes):
        if node.operation and not node.is_input:
            yield node.operation, node.arguments.args, node.arguments.kwargs, node.outputs


def compile_arguments(model: Any) -> dict[str, Any]:
    """Returns the objects that `compile` was given, if Keras has kept them."""
    return dict(getattr(getattr(model, "_compile_config", None), "config", {}))

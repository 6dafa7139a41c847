"""What a model does not tell in public of how it was built and compiled."""

from collections.abc import Iterator
from typing import Any

from memtune.compat import keras_steps, versions


def calls_in(graph: Any) -> Iterator[tuple[Any, Any, Any, Any]]:
    """Yields a Functional model's calls in order: the operation, args, kwargs and outputs."""
    with versions.needed_to(versions.RUNNING):
        nodes = keras_steps.nodes_of(graph)
    for node in nodes:
        yield node.operation, node.arguments.args, node.arguments.kwargs, node.outputs


@versions.needed_to(versions.RUNNING)
def compile_arguments(model: Any) -> dict[str, Any]:
    """Returns the objects that `compile` was given."""
    return dict(model._compile_config.config) if model.compiled else {}

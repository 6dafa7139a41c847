"""What training in less memory needs of Keras: a model's graph, call and step functions."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import keras

from memtune.compat import versions
from memtune.core.patching import patched

# What Keras keeps for each thread while one layer calls another.
_CALL, _OF_A_CALL = "current_call_ctx", ("autocast_scope", "torch_device")


def check() -> None:
    """Looks for the names without which a planned step would go on, and compute something else."""
    versions.require_names("keras.src.layers.layer", _CALL)
    versions.require_names("keras.src.backend.common.variables", "autocast_scope")
    versions.require_names("keras.src.activations.activations", "_keras_logits")
    versions.require_names("keras.src.losses.losses", "_fn_kwargs")
    versions.require_names(
        "keras.src.random.seed_generator", "global_seed_generator", "seed_generator_state"
    )


def call(model: Any, x: Any, training: bool) -> Any:
    """Calls a model as its own steps do."""
    return model(x, training=training) if model._call_has_training_arg else model(x)


def compute_loss(model: Any, x: Any, y: Any, outputs: Any, weight: Any, training: bool) -> Any:
    """Returns a batch's loss, and adds it to the metric "loss"."""
    loss = model._compute_loss(x, y, outputs, sample_weight=weight, training=training)
    first = next(one for one in keras.tree.flatten(x) if one is not None)
    model._loss_tracker.update_state(loss, sample_weight=keras.ops.shape(first)[0])
    return loss


def options_of(wrapper: Any) -> dict[str, Any]:
    """Returns what a loss or metric passes to its function. `get_config` imports TensorFlow."""
    return {**getattr(wrapper, "_fn_kwargs", {}), **vars(wrapper)}


def set_losses(model: Any, losses: list[Any]) -> None:
    """Makes it as if a call of the model had added these losses, and no others."""
    model._clear_losses()
    keras.Layer.add_loss(model, losses)


def stored_value(variable: Any) -> Any:
    """Returns the backend's own variable or array, whatever scope is open."""
    return variable._value


def is_seed(variable: Any) -> bool:
    """Tells whether a variable is the state of a `SeedGenerator`."""
    return str(variable.name) == "seed_generator_state"


def global_seeds() -> list[Any]:
    """Returns the state of the generator behind `seed=None`, if anything has drawn from it."""
    from keras.src.backend.common import global_state

    generator = global_state.get_global_attribute("global_seed_generator")
    return [generator.state] if generator else []


def open_scope() -> Any:
    """Returns the innermost `StatelessScope`, if one is open."""
    from keras.src.backend.common.stateless_scope import get_stateless_scope

    return get_stateless_scope()


def mask_of(tensor: Any) -> Any:
    """Returns the mask that a layer has attached to a tensor, if any."""
    from keras.src.backend.common.masking import get_keras_mask

    return get_keras_mask(tensor)


def set_mask(tensor: Any, mask: Any) -> None:
    """Attaches a mask to a tensor."""
    from keras.src.backend.common.masking import set_keras_mask

    set_keras_mask(tensor, mask)


def call_context() -> Callable[[], AbstractContextManager[None]]:
    """Returns a function that lets a later block see what a layer sees now, such as `training`."""
    from keras.src.backend.common import global_state

    read, write = global_state.get_global_attribute, global_state.set_global_attribute
    values, context = {name: read(name) for name in _OF_A_CALL}, copy.copy(read(_CALL))

    @contextlib.contextmanager
    def entered() -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for name, value in {**values, _CALL: copy.copy(context)}.items():
                undo.callback(write, name, read(name))
                write(name, value)
            yield

    return entered


def sublayers(layer: Any) -> list[Any]:
    """Returns the layers that a layer or model holds directly."""
    if isinstance(layer, keras.Model):
        return list(layer.layers)
    return list(layer._flatten_layers(include_self=False, recursive=False))


def graph_of(layer: Any) -> Any:
    """Returns the `keras.Function` that a Sequential or Functional model runs, or else `None`."""
    graph = layer._functional if isinstance(layer, keras.Sequential) else layer
    return graph if isinstance(graph, keras.Function) else None


def nodes_of(graph: Any) -> list[Any]:
    """Returns a graph's calls, in the order in which Keras makes them.

    Each has an `operation`, and the `KerasTensor`s `input_tensors` and `outputs`.
    """
    levels = (nodes for _, nodes in sorted(graph._nodes_by_depth.items(), reverse=True))
    return [node for nodes in levels for node in nodes if node.operation and not node.is_input]


def run_node(node: Any, tensors: dict[int, Any], wrap: Callable[[Any], Any]) -> None:
    """Makes one of those calls, and adds its outputs to `tensors`, by their symbols' `id`."""
    args, kwargs = node.arguments.fill_in(tensors)
    outputs = keras.tree.flatten(wrap(node.operation)(*args, **kwargs))
    tensors.update(zip(map(id, node.outputs), outputs, strict=False))


def around_graphs(run: Callable[[Any, Any, Any], Any]) -> AbstractContextManager[None]:
    """Has `run(graph, inputs, wrap)` return each graph's flat outputs, or `None` to leave it be."""
    run_as_usual = keras.Function._run_through_graph

    def run_graph(graph: Any, inputs: Any, operation_fn: Any = lambda one: one, **more: Any) -> Any:
        outputs = None if more else run(graph, inputs, operation_fn)
        if outputs is None:
            return run_as_usual(graph, inputs, operation_fn, **more)
        return keras.tree.pack_sequence_as(graph.output, outputs)

    return patched(keras.Function, "_run_through_graph", run_graph)


def around_layers(wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Turns each `layer(*args, **kwargs)` into `wrapper(call, layer, *args, **kwargs)`."""
    call_as_usual = keras.Layer.__call__

    def call_layer(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(call_as_usual, layer, *args, **kwargs)

    return patched(keras.Layer, "__call__", call_layer)


def before_losses(act: Callable[[Any, Any, Any], None]) -> AbstractContextManager[None]:
    """Calls `act(loss, y_true, y_pred)` whenever one of a model's losses is computed."""
    call_as_usual = keras.losses.Loss.__call__

    def act_and_call(loss: Any, y_true: Any, y_pred: Any, *args: Any, **kwargs: Any) -> Any:
        act(loss, y_true, y_pred)
        return call_as_usual(loss, y_true, y_pred, *args, **kwargs)

    return patched(keras.losses.Loss, "__call__", act_and_call)


@contextlib.contextmanager
def replacing_updates(optimizer: Any, method: str, replacement: Any) -> Iterator[None]:
    """Replaces the method by which an optimizer applies gradients, and turns loss scaling off."""
    with patched(optimizer, method, replacement), patched(optimizer, "scale_loss", lambda one: one):
        yield


def make_function(model: Any, mode: str, step: Callable[..., Any] | None = None) -> Any:
    """Returns a new `train_function`, say, for the model's `train_step` or for another."""
    with contextlib.ExitStack() as patches:
        patches.enter_context(patched(model, f"{mode}_function", None))
        if step is not None:
            patches.enter_context(patched(model, f"{mode}_step", step))
        getattr(type(model), f"make_{mode}_function")(model)
        return getattr(model, f"{mode}_function")


@contextlib.contextmanager
def replacing_function(model: Any, mode: str, replacement: Any) -> Iterator[None]:
    """Replaces `train_function`, say, and afterwards gives the model `replacement.plain`.

    If a callback has the function made anew, as after `compile`, `replacement.reset` is called.
    """
    name = f"{mode}_function"

    def make(force: bool = False) -> None:
        if force or getattr(model, name) is not replacement:
            replacement.reset()
            setattr(model, name, replacement)

    setattr(model, name, replacement)
    try:
        with patched(model, f"make_{name}", make):
            yield
    finally:
        if getattr(model, name) is replacement:  # A callback may have compiled the model again.
            setattr(model, name, replacement.plain)


def has_replaced_functions(model: Any) -> bool:
    """Tells whether `replacing_function` is at work on a model."""
    return "make_test_function" in vars(model)

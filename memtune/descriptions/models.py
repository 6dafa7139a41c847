"""Describing a Keras model: its layers, how they are connected, and how it is compiled.

`get_config` would not do. It holds generated names and bytecode, turns a constant initializer's
array into lists, and is missing from many layers of the user's.
"""

import math
import re
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from memtune.compat import keras_models
from memtune.descriptions import arrays, code
from memtune.descriptions.differences import UNKNOWN, Difference
from memtune.descriptions.values import Describer

_LARGEST_CONSTANT = 10_000
_DROPOUT = (
    *(keras.layers.Dropout, keras.layers.AlphaDropout, keras.layers.GaussianDropout),
    *(keras.layers.SpatialDropout1D, keras.layers.SpatialDropout2D, keras.layers.SpatialDropout3D),
)
_ONLY_IN_TRAINING = re.compile(
    r"optimizer|loss|loss_weights|metrics|trainable|dtype|train_step|test_step|compute_loss"
    r"|\w*(dropout|regularizer|initializer|constraint)\w*"
)


def describe(value: Any) -> Any:
    """Describes a model, or a part of one such as a loss. Its weights do not count."""
    return ModelDescriber().describe(value)


def describe_compilation(optimizer: Any, loss: Any, metrics: Any) -> dict[str, Any]:
    """Describes arguments of `compile`. A metric that only one side has changes no score."""
    losses = (keras.losses.get(one) if isinstance(one, str) else one for one in _parts(loss))
    named = {one.name: one for one in _parts(metrics) if isinstance(one, keras.Metric)}
    named |= {one.__name__: one for one in _parts(metrics) if code.is_own(one)}
    described = list(map(describe, losses))
    return {
        "optimizer": describe(optimizer),
        "loss": described[0] if len(described) == 1 else described or None,
        "metrics": {**describe(named), "class": "metrics"},
    }


def in_predictions(differences: Iterable[Difference]) -> list[Difference]:
    """Keeps the differences with which the same weights would compute something else."""
    return [
        one
        for one in differences
        if not any(_ONLY_IN_TRAINING.fullmatch(str(step)) for step in one.path)
    ]


def _parts(structure: Any) -> list[Any]:
    return [one for one in keras.tree.flatten(structure) if one is not None]


class ModelDescriber(Describer):
    """See `describe`."""

    def array(self, value: Any) -> Any:
        described: dict[str, Any] = {"class": "array", "shape": str(tuple(value.shape))}
        if math.prod(value.shape) <= _LARGEST_CONSTANT:
            sizes = np.abs(arrays.in_numpy(value).astype(np.float64)).ravel()
            described["#sum"] = self.describe(sizes @ np.linspace(1, 2, len(sizes)))
        return described

    def compound(self, value: Any) -> Any:
        if isinstance(value, keras.KerasTensor):
            return UNKNOWN
        return super().compound(value)

    def settings_of(self, value: Any) -> frozenset[str]:
        kind = type(value)
        names = super().settings_of(value)
        if isinstance(value, keras.Sequential | keras.Function):
            names -= {"layers", "inputs", "outputs"}
        elif isinstance(value, keras.Layer) and not kind.__module__.startswith("keras."):
            names |= {name for name, one in vars(value).items() if isinstance(one, keras.Layer)}
        elif isinstance(value, keras.Loss | keras.Metric):
            names |= {"fn_kwargs"}
        if callable(value) and not (kind.__module__.startswith("keras.")):
            for constructor in code.own_methods(kind).get("__init__", ()):
                names |= code.read(constructor.__code__).set_attributes
        return names

    def instance(self, value: Any) -> dict[str, Any]:
        described = super().instance(value)
        is_keras_own = type(value).__module__.startswith("keras.")
        for name, one in described.items():
            # These hold a model's first weights, or those that a layer has adapted to its data.
            is_array = isinstance(one, dict) and one.get("class") == "array"
            if is_array and (is_keras_own or "init" in name):
                described[name] = UNKNOWN
        if isinstance(value, keras.Optimizer) and described.get("learning_rate") == UNKNOWN:
            described["learning_rate"] = float(keras.ops.convert_to_numpy(value.learning_rate))
        if isinstance(value, keras.Layer):
            described["dtype"] = value.dtype_policy.name
        if is_keras_own and described["class"].endswith("Normalization"):
            # Some versions of Keras count it from the front once the layer is built.
            axis = described.pop("axis", None)
            described["axis" if "-" in str(axis) else "axis from the front"] = axis
        if isinstance(value, keras.Sequential):
            described |= self._stack(value.layers)
        elif isinstance(value, keras.Function):
            described |= self._graph(value)
        elif hasattr(type(value), "named_children"):  # A module of PyTorch's.
            children = (one for _, one in value.named_children())
            if not isinstance(value, keras.Layer):
                described["children"] = list(map(self.describe, children))
        if isinstance(value, keras.Model) and not self._is_nested:
            described |= self._compilation(value)
        return described

    @property
    def _is_nested(self) -> bool:
        return self._depth > 1

    def _compilation(self, model: keras.Model) -> dict[str, Any]:
        given = keras_models.compile_arguments(model)
        metrics = [given.get("metrics"), given.get("weighted_metrics")]
        optimizer, loss = getattr(model, "optimizer", None), getattr(model, "loss", None)
        weights = list(map(self.describe, _parts(given.get("loss_weights"))))
        return {**describe_compilation(optimizer, loss, metrics), "loss_weights": weights or None}

    def _stack(self, layers: list[Any]) -> dict[str, Any]:
        kept: list[Any] = []
        dropout = []
        for layer in layers:
            if isinstance(layer, _DROPOUT):
                dropout.append({**self.describe(layer), "place": len(kept)})
            else:
                kept.append(self.describe(layer))
        return {"layers": kept, "dropout": dropout}

    def _graph(self, graph: Any) -> dict[str, Any]:
        """Numbers the tensors in the order in which they are computed."""
        numbers = {id(one): f"input {number}" for number, one in enumerate(graph.inputs)}
        first_calls: dict[int, int] = {}
        kept: list[Any] = []
        dropout = []

        def source(value: Any) -> Any:
            return numbers.get(id(value)) if isinstance(value, keras.KerasTensor) else value

        for operation, args, kwargs, outputs in keras_models.calls_in(graph):
            arguments = self.describe(keras.tree.map_structure(source, list(args)))
            keywords = self.describe(keras.tree.map_structure(source, dict(kwargs)))
            call = {**self.describe(operation), "arguments": arguments}
            call["keywords"] = {**keywords, "class": "keywords"}
            if isinstance(operation, _DROPOUT) and args and not kwargs.get("training"):
                numbers[id(outputs[0])] = source(args[0])
                dropout.append(call)
                continue
            if isinstance(operation, keras.Layer):
                call["shared with"] = first_calls.setdefault(id(operation), len(kept))
            numbers |= {id(one): f"output {n} of {len(kept)}" for n, one in enumerate(outputs)}
            kept.append(call)
        return {"layers": kept, "dropout": dropout, "outputs": list(map(source, graph.outputs))}

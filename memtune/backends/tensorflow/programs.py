"""Reading a forward pass's graph into nodes."""

import inspect
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from memtune.backends import programs
from memtune.backends.programs import Node, Program, Rule
from memtune.compat import keras_steps
from memtune.compat.tensorflow import steps as hooks
from memtune.compat.tensorflow import tracing

_DRAWS = "StatelessRandomNormalV2 StatelessRandomUniformIntV2 StatelessRandomUniformV2 "
_DRAWS += "StatelessRandomGammaV3 StatelessTruncatedNormalV2 StatelessRandomBinomial"
# These take their batch first, and may combine elements along any other axis.
_BATCH_FIRST = (
    "AdjustContrastv2 AdjustHue AdjustSaturation AvgPool AvgPool3D BatchToSpaceND Conv2D "
    "Conv2DBackpropInput Conv3D Conv3DBackpropInputV2 DepthToSpace DepthwiseConv2dNative "
    "ExtractImagePatches ExtractVolumePatches ImageProjectiveTransformV3 LRN MaxPool MaxPool3D "
    "ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor ScaleAndTranslate "
    "SpaceToBatchND SpaceToDepth"
)
_LAST_AXIS = (
    "Cross FFT HSVToRGB IFFT IRFFT LogSoftmax RFFT RGBToHSV Softmax "
    "SoftmaxCrossEntropyWithLogits StatelessMultinomial TopKV2"
)
_LAST_TWO_AXES = (
    "Cholesky FFT2D IFFT2D IRFFT2D LogMatrixDeterminant MatrixBandPart MatrixDeterminant "
    "MatrixDiagPartV3 MatrixInverse MatrixSolve MatrixTriangularSolve Qr RFFT2D "
    "SelfAdjointEigV2 Svd"
)
_RULES = programs.rules_from(
    other=f"{_BATCH_FIRST} {_LAST_AXIS} {_LAST_TWO_AXES} Abs Acos Acosh All Angle Any ArgMax "
    "ArgMin AsString Asin Asinh Atan Atan2 Atanh Bitcast BitwiseAnd BitwiseOr BitwiseXor Bucketize "
    "Ceil ClipByValue Complex ComplexAbs Conj Cos Cosh CudnnRNNV3 Cumprod Cumsum "
    "CumulativeLogsumexp Digamma Elu Equal Erf Erfc Erfinv Exp Expm1 FakeQuantWithMinMaxArgs Floor "
    "FloorDiv FloorMod FusedBatchNormV3 Greater GreaterEqual Igamma Imag Invert IsFinite IsInf "
    "IsNan LeakyRelu LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr "
    "LookupTableFindV2 Max Maximum Min Minimum Mod NextAfter NotEqual OneHot Pow Prod Real "
    "Reciprocal Relu Relu6 RightShift Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh Softplus "
    "Softsign SparseSoftmaxCrossEntropyWithLogits Sqrt Square SquaredDifference StaticRegexReplace "
    "StringLower StringToHashBucketFast StringToHashBucketStrong Tan Tanh TruncateDiv TruncateMod "
    "Xdivy Xlog1py Xlogy",
    reshape="ExpandDims Reshape Squeeze",
    repeat="BatchToSpaceND BroadcastTo ConcatV2 Fill SpaceToBatchND Split Tile",
    draw=f"{_DRAWS} StatelessMultinomial",
    add="Add AddV2",
    linear="AddN BiasAdd Cast CheckNumerics EnsureShape GatherV2 Identity MirrorPad Neg "
    "Pack Pad PadV2 ResourceGather ReverseSequence ReverseV2 Roll Select SelectV2 Slice Snapshot "
    "SplitV StopGradient StridedSlice Sub TensorListFromTensor TensorListGetItem "
    "TensorListSetItem TensorListStack Transpose Unpack XlaDynamicUpdateSlice",
    product="BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum MatMul Mul MulNoNan",
    divide="Div DivNoNan RealDiv",
    sum="Sum",
    mean="Mean",
) | dict.fromkeys(("OnesLike", "ZerosLike"), Rule.REPEAT)
# The place of an input that only says how large the result is, or that is only read for its shape.
_SIZES = {
    **dict.fromkeys(f"Conv2DBackpropInput Conv3DBackpropInputV2 Fill {_DRAWS}".split(), 0),
    **dict.fromkeys(("OnesLike", "ZerosLike", "TensorListReserve"), 0),
    **dict.fromkeys(("BroadcastTo", "Reshape", "SplitV", "Tile"), 1),
    **dict.fromkeys(("TensorListFromTensor", "TensorListStack"), 1),
    **dict.fromkeys(("Slice", "StridedSlice", "TensorListGetItem"), 2),
}
# The place of the input that names the axes along which the first one is moved or combined.
_AXES = {"Cumprod": 1, "Cumsum": 1, "CumulativeLogsumexp": 1, "ReverseV2": 1, "Roll": 2}
_READS_STATE = frozenset(
    {"Assert", "CheckNumerics", "CudnnRNNV3", "LookupTableFindV2", "LookupTableSizeV2", "PrintV2"}
    | {"ReadVariableOp", "ResourceGather", "VariableShape"}
)
_SMALL = 1000
_ENCODERS = (
    *(keras.layers.CategoryEncoding, keras.layers.Hashing, keras.layers.IntegerLookup),
    *(keras.layers.StringLookup, keras.layers.TextVectorization),
)


def trace(function: Callable[..., list[Any]], batch: Sequence[Any], variables: Any) -> Program:
    """See `Steps.trace`."""
    given = [Node("", Rule.BATCH, one.shape, "float" in one.dtype) for one in batch]
    program = Program(given, list(map(programs.of_variable, variables)), [], [])

    def run(tensors: list[Any], values: list[Any]) -> None:
        with keras_steps.around_layers(_encoding_densely):
            results = list(map(tf.convert_to_tensor, function(tensors, values)))
        reader = _Reader(tf.compat.v1.get_default_graph(), program.effects, 0)
        program.results[:] = reader.read([*tensors, *values], [*given, *program.variables], results)

    shapes = (
        [tf.TensorSpec(one.shape, one.dtype) for one in group] for group in (batch, variables)
    )
    tf.function(run, autograph=False).get_concrete_function(*shapes)
    return program


def _encoding_densely(call: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Keras's encoders work row by row, but through tensors that have no batch axis."""
    outputs = call(layer, *args, **kwargs)
    if type(layer) not in _ENCODERS or not isinstance(outputs, tf.Tensor) or not args:
        return outputs
    x = tf.convert_to_tensor(args[0])
    shape = layer.compute_output_shape(tuple(x.shape))
    if None in shape or any(map(callable, layer.get_config().values())):
        return outputs
    of_each = tf.reduce_all(tf.reshape(x == x, (x.shape[0], -1)), 1)
    of_each = tf.reshape(of_each, (-1, *[1] * (len(shape) - 1)))
    return tf.broadcast_to(tf.cast(of_each, outputs.dtype), shape)


class _Reader:
    """Reads one graph, once."""

    def __init__(self, graph: Any, effects: list[tuple[int, str]], layer: int) -> None:
        self._graph, self._effects, self._layer = graph, effects, layer
        self._nodes: dict[str, Node] = {}

    def read(self, given: Sequence[Any], nodes: Sequence[Node], results: Any) -> list[Node]:
        self._nodes.update(zip((one.name for one in given), nodes, strict=True))
        self._read_all(self._graph.get_operations(), self._layer)
        return [self._nodes[one.name] for one in results]

    def _read_all(self, operations: Sequence[Any], outer_layer: int) -> None:
        for op in operations:
            if not (op.outputs and op.outputs[0].name in self._nodes):
                inputs = [self._nodes[one.name] for one in op.inputs]
                outputs = self._apply(op, inputs, programs.layer_in(op.name, outer_layer))
                self._nodes.update(zip((one.name for one in op.outputs), outputs, strict=True))

    def _apply(self, op: Any, inputs: list[Node], layer: int) -> list[Node]:
        def call(function: Any, arguments: Sequence[Node]) -> list[Node]:
            graph = tracing.function_graph(op, function)
            return _Reader(graph, self._effects, layer).read(graph.inputs, arguments, graph.outputs)

        def turn(state: list[Node]) -> tuple[list[Node], Node]:
            return call(op.get_attr("body"), state), call(op.get_attr("cond"), state)[0]

        kind = op.type.removeprefix("Stateless").removeprefix("Stateful")
        if kind == "PartitionedCall":
            return call(op.get_attr("f"), inputs)
        if kind == "While":
            return programs.loop(inputs, turn)
        if kind in ("If", "Case"):
            names = ("then_branch", "else_branch")
            branches = op.get_attr("branches") if kind == "Case" else map(op.get_attr, names)
            return programs.choice(inputs[0], [call(one, inputs[1:]) for one in branches], layer)
        if kind == "IdentityN":
            return self._with_gradient(op, inputs, layer)
        if (op.op_def.is_stateful or "PyFunc" in kind) and op.type not in _READS_STATE:
            what = "draws from tf.random" if "Random" in kind else "keeps state of its own"
            what = "runs Python code" if "PyFunc" in kind else what
            self._effects.append((layer, f"{what} ({op.type})"))
        return [_node(op, place, inputs, layer) for place in range(len(op.outputs))]

    def _with_gradient(self, op: Any, inputs: list[Node], layer: int) -> list[Node]:
        """`tf.custom_gradient` passes a function's outputs and then its inputs through here."""
        if (gradient := hooks.custom_gradient_of(op)) is None:
            return inputs
        count = len(self._graph.get_operations())
        with self._graph.as_default():
            upstream = list(map(tf.identity, op.outputs))
            gradients = gradient(op, *upstream)
            found = [one if one is None else tf.convert_to_tensor(one) for one in gradients]
        for tensor, node in zip(upstream, inputs, strict=True):
            self._nodes[tensor.name] = programs.gradient_of(node)
        self._nodes.update(zip((one.name for one in op.outputs), inputs, strict=True))
        self._read_all(self._graph.get_operations()[count:], layer)
        own = [None if one is None else self._nodes[one.name] for one in found]
        return programs.with_custom_gradient(inputs, inputs, own)


def _node(op: Any, place: int, inputs: list[Node], layer: int) -> Node:
    tensor, name = op.outputs[place], op.type
    shape = tuple(tensor.shape) if tensor.shape.rank is not None else (None,)
    is_float = tensor.dtype.is_floating or tensor.dtype.is_complex
    if name == "Const":
        return _constant(tensor, shape, is_float, layer)
    if name in ("Rank", "Shape", "ShapeN", "Size") and op.inputs[place].shape.is_fully_defined():
        sizes = op.inputs[place].shape
        value = {"Rank": sizes.rank, "Size": sizes.num_elements()}.get(name, sizes.as_list())
        return programs.literal(np.array(value, tensor.dtype.name), shape, False, layer)
    # A list of tensors is taken for one tensor, whose first axis has no size.
    if name in ("TensorListFromTensor", "TensorListSetItem"):
        shape = (0, *(inputs[0].shape[1:] if name == "TensorListFromTensor" else inputs[2].shape))
    elif name in ("Identity", "TensorListGetItem") and inputs[0].shape[:1] == (0,):
        shape = inputs[0].shape[name != "Identity" :]
    elif name == "TensorListStack":
        shape = (shape[0] or 0, *inputs[0].shape[1:])
    try:
        rule, along = _RULES.get(name, Rule.UNKNOWN), _along(op, inputs)
    except LookupError:
        rule, along = Rule.UNKNOWN, []
    kept = [index for index in range(len(inputs)) if index != _SIZES.get(name)]
    settings = {key: one for key, one in op.node_def.attr.items() if not _is_incidental(key, one)}
    is_pure = not op.op_def.is_stateful and "PyFunc" not in name and name != "Placeholder"

    def compute(*_: Any) -> Any:
        return _run(op, [one.value() for one in inputs])[place]

    return Node(
        *(name, rule, shape, is_float, [inputs[index] for index in kept]),
        along=[along[index] for index in kept if index < len(along)],
        settings=None if name == "Fill" else (place, settings),
        layer=layer,
        compute=compute if is_pure else None,
    )


def _constant(tensor: Any, shape: Any, is_float: bool, layer: int) -> Node:
    """`tf.zeros` makes a constant if it is small and a `Fill` if not, so both must read alike."""

    def value(*_: Any) -> Any:
        return tf.make_ndarray(tensor.op.get_attr("value"))

    is_filled = 1 < math.prod(shape) < _SMALL and not tensor.op.get_attr("value").tensor_content
    if not is_filled or (value() != value().flat[0]).any():
        return Node("", Rule.LITERAL, shape, is_float, layer=layer, compute=value)
    filling = programs.literal(value().flat[0], (), is_float, layer)
    return Node("Fill", Rule.REPEAT, shape, is_float, [filling], layer=layer, compute=value)


def _is_incidental(key: str, attribute: Any) -> bool:
    return key.startswith("_") or attribute.HasField("shape") or key in ("message", "token")


def _along(op: Any, inputs: list[Node]) -> list[Collection[int]]:
    """Raises `LookupError` if that depends on the data, or on the sizes."""
    name, every = op.type, [range(len(one.shape)) for one in inputs]

    def numbers(place: int) -> list[int]:
        return list(np.ravel(inputs[place].value()))

    if name in _BATCH_FIRST.split():
        images = {"ImageProjectiveTransformV3": (0, 1)}.get(name, (2 * ("Backprop" in name),))
        return [axes[place in images :] for place, axes in enumerate(every)]
    if name in _LAST_AXIS.split() or name in _LAST_TWO_AXES.split():
        return [(-1,) if name in _LAST_AXIS.split() else (-2, -1)] * len(inputs)
    if name in _AXES:
        return [numbers(_AXES[name]), *every[1:]]
    if name in ("GatherV2", "ResourceGather"):
        return [numbers(2) if name == "GatherV2" else every[0]]
    if name == "Einsum":  # It may sum over one operand's rows, and keep the other's.
        operands, _, kept = op.get_attr("equation").decode().replace("...", ".").partition("->")
        return [
            [at - len(one) * ("." in one[:at]) for at, label in enumerate(one) if label not in kept]
            for one in operands.split(",")
        ]
    if name == "StridedSlice":
        return [_reversed_axes(op, numbers(3))]
    if name == "ReverseSequence":
        return [(op.get_attr("seq_dim"),)]
    if name == "XlaDynamicUpdateSlice":
        return [[axis for axis in every[0] if inputs[0].shape[axis] != inputs[1].shape[axis]]] * 2
    if name == "TensorListFromTensor":
        return [(0,)]
    if name == "FusedBatchNormV3":
        return [every[0][not op.get_attr("is_training") :], *every[1:]]
    if name == "CudnnRNNV3":  # Its inputs, its two states, its weights and its lengths.
        return [(int(not op.get_attr("time_major")), 2), (0, 2), (0, 2), every[3]]
    return []


def _reversed_axes(op: Any, strides: list[int]) -> list[int]:
    """Any other slice that keeps an axis's size keeps its order too."""
    ellipsis, new = op.get_attr("ellipsis_mask"), op.get_attr("new_axis_mask")
    places = [place for place in range(len(strides)) if not new >> place & 1]
    return [
        index - len(places) if ellipsis and ellipsis < 1 << place else index
        for index, place in enumerate(places)
        if strides[place] < 0
    ]


def _run(op: Any, values: list[Any]) -> list[Any]:
    """Runs a graph's operation at once, on other inputs."""
    function = getattr(tf.raw_ops, op.type)
    names = inspect.signature(function).parameters.keys() & op.node_def.attr.keys()
    arguments = {name: op.get_attr(name) for name in names}
    takes = [name for name in inspect.signature(function).parameters if name not in names]
    for name, argument in zip(takes, op.op_def.input_arg, strict=False):
        count = op.get_attr(argument.number_attr) if argument.number_attr else 1
        arguments[name] = values[:count] if argument.number_attr else values[0]
        values = values[count:]
    with tf.init_scope():
        return list(tf.nest.flatten(function(**arguments)))

"""What TensorFlow's kernels do with memory, by the type of operation."""

from memtune.backends.dataflow import Role, roles_from


def _types(names: str) -> frozenset[str]:
    return frozenset(names.split())


VIEWS = _types(
    "Bitcast CheckNumerics EnsureShape ExpandDims Identity OptionalFromValue OptionalGetValue "
    "PreventGradient Reshape Snapshot Squeeze StopGradient"
)
"""Their output is their first input's memory."""

VIEWS_IF_WHOLE = _types(
    "AddN BroadcastTo Cast ConcatV2 Max Mean Min Pack Pad Prod Slice Split SplitV StridedSlice "
    "StridedSliceGrad Sum Tile Unpack"
)
"""The same, when the output is as large as that input and of its type."""

SHAPES = _types("OnesLike Rank Shape ShapeN Size VariableShape ZerosLike")
"""They need only their input's shape, which is known before the step runs."""

IN_PLACE = _types(
    "Abs Add AddN AddV2 BiasAdd Ceil ClipByValue Cos DivNoNan Elu EluGrad Erf Erfc Exp Expm1 Floor "
    "FloorDiv FloorMod FusedBatchNormV3 LeakyRelu LeakyReluGrad Log Log1p LogSoftmax LogicalAnd "
    "LogicalNot LogicalOr Maximum Minimum Mul MulNoNan Neg Pow RealDiv Reciprocal ReciprocalGrad "
    "Relu Relu6 Relu6Grad ReluGrad Round Rsqrt RsqrtGrad Select SelectV2 Selu SeluGrad Sigmoid "
    "SigmoidGrad Sign Sin Softmax Softplus SoftplusGrad Softsign SoftsignGrad "
    "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits Sqrt SqrtGrad Square "
    "SquaredDifference Sub Tanh TanhGrad Xdivy Xlogy"
)
"""They write over an input if they are the last to need it."""

OUT_OF_PLACE = _types(
    "BatchMatMulV2 Conv2D Conv2DBackpropInput Conv3D Conv3DBackpropInputV2 DepthwiseConv2dNative "
    "DepthwiseConv2dNativeBackpropInput Einsum MatMul AvgPoolGrad MaxPoolGrad TensorListStack "
    "UnsortedSegmentSum"
)
"""They cannot, and are never fused with the operation that wrote their input."""

AVOIDABLE = _types("BroadcastTo Const Fill OnesLike Pad Transpose ZerosLike")
"""The graph optimizer may fold them into whatever reads them."""

NEUTRAL_OPERANDS = {"Add": 0, "AddV2": 0, "Mul": 1, "Pow": 1, "RealDiv": 1, "Sub": 0}
"""With this for an operand, the graph optimizer drops them, or they can work in place."""

CALLS = _types("PartitionedCall StatefulPartitionedCall")
BRANCHES = _types("If StatelessIf")
LOOPS = _types("StatelessWhile While")

COUNTING = _types("Const Identity Less LogicalAnd NoOp Placeholder")
"""A loop's condition with nothing else in it only counts."""

LOOKUPS = _types("GatherV2 ResourceGather")
"""They yield a row for each element of their second input."""

NO_LONGER = _types("Cast Identity Reshape Unique")
"""Their outputs have no more elements than their first input."""

REDUCTIONS = _types("Max Mean Min Prod Sum")

CONVOLUTION_GRADIENTS = _types(
    "Conv2DBackpropFilter Conv2DBackpropInput Conv3DBackpropFilterV2 Conv3DBackpropInputV2"
)

CUDNN_RECURRENT = _types("CudnnRNN CudnnRNNV2 CudnnRNNV3")
"""Their fourth output is cuDNN's reserve space, whose shape is known only as they run."""

CUDNN_RECURRENT_GRADIENTS = _types("CudnnRNNBackprop CudnnRNNBackpropV2 CudnnRNNBackpropV3")

APPENDS = {"TensorListPushBack": 1, "TensorListSetItem": 2}
"""They keep, in a list, their input at this index."""

_ROLES = roles_from(
    costly="Erfc RandomUniform StatelessRandomNormalV2 StatelessRandomUniformV2",
    relu="Relu",
    relu_gradient="ReluGrad",
    reduction="All Any ArgMax AssignAddVariableOp AssignSubVariableOp AssignVariableOp AvgPool "
    "AvgPool3D BiasAddGrad Max MaxPool MaxPool3D Mean Min Prod Sum TensorScatterUpdate",
    softmax="LogSoftmax Softmax SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits",
    scatter="MaxPool3DGrad MaxPoolGrad ScatterNd UnsortedSegmentSum",
    view="IdentityN",
)
_OF_LIBRARIES = ("Conv2D", "Conv3D", "Einsum", "FFT", "MatMul", "TensorList", "TopK", "While")


def role_of(kind: str) -> Role:
    """Returns what XLA can do with a type of operation."""
    is_of_library = kind.startswith("DepthwiseConv") or any(one in kind for one in _OF_LIBRARIES)
    return _ROLES.get(kind, Role.LIBRARY if is_of_library else Role.ELEMENTWISE)

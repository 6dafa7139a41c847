"""Following each tensor of a step that runs without storage, from its kernel to its end.

PyTorch runs one kernel after another, and frees a tensor when its last reference goes. So a run
without storage takes and frees just what a real one would, but for the kernels' own scratch.
"""

import inspect
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from memtune.backends.dataflow import Buffer, Operation, Untraceable, cudnn_reserve_bytes
from memtune.backends.torch.dry_run import package_of
from memtune.compat.torch import tracing

_MOST_OPERATIONS = 100_000  # A long sequence is unrolled, and each operation takes its time here.
_LAYER = "memtune layer"
_CELLS = {2: "lstm", 3: "gru"}  # By PyTorch's numbers for them.
# What oneDNN touches of an LSTM's workspace, as a multiple of the output at all time steps.
_WORKSPACE_PER_BYTE = 12

_DispatchMode: Any = tracing.dispatch_mode()


class Recorder(_DispatchMode):
    """Records each kernel of a step, in a fake mode or with none, and the tensors that it makes.

    Attributes:
        layer: The layer that is being called.
        is_sure: False while what happens here may not happen in a real run.
    """

    def __init__(self, fake_mode: Any) -> None:
        super().__init__()
        self.operations = [Operation("start", [], [])]
        self.layer = ""
        self.is_sure = True
        self._fake_mode = fake_mode
        self._alive: dict[int, tuple[weakref.ref[Any], Buffer]] = {}
        self._is_backward = False

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if len(self.operations) > _MOST_OPERATIONS:
            raise Untraceable(f"its step has over {_MOST_OPERATIONS:,} operations")
        if self._fake_mode and func is not torch.ops.aten.lift_fresh.default:
            # Left to itself, the fake mode does some arithmetic on real tensors for real.
            args, kwargs = tracing.as_fakes((args, kwargs), self._fake_mode)
        try:
            result = func(*args, **kwargs or {})
        except Exception as error:
            if not tracing.needs_values(error):
                raise
            if not tracing.reads_a_number(func):
                raise Untraceable(f"the result of {func} depends on the data") from None
            return self.guess(args[0])
        kind = func.__name__.partition(".")[0]
        reserve = None
        if self._fake_mode:
            result, reserve = _with_reserve_space(kind, args, result)
        if fresh := self._fresh_storages(result, (args, kwargs)):
            self._note(kind, fresh, reserve)
        return result

    def guess(self, tensor: Any) -> float:
        """Returns a number for a scalar, such as a learning rate, whose value the step reads."""
        if tensor.numel() != 1:
            raise Untraceable("its step reads a tensor's values")
        callers = (package_of(frame) for frame, _ in traceback.walk_stack(inspect.currentframe()))
        reader = next(name for name in callers if name not in ("memtune", "numpy", "torch"))
        # Keras reads floats only to calculate with. Other numbers may choose a branch or a shape.
        if not (tensor.is_floating_point() and reader == "keras"):
            self.doubt()
        return 0.5 if tensor.is_floating_point() else True if tensor.dtype == torch.bool else 1

    def doubt(self) -> None:
        """Takes note that from here on, a real step may go another way."""
        self.is_sure = False

    def _fresh_storages(self, result: Any, inputs: Any) -> list[Any]:
        def tensors(tree: Any) -> dict[int, Any]:
            return {id(one.untyped_storage()): one for one in tracing.tensors_in(tree)}

        outputs = tensors(result)
        known = tensors(inputs) if outputs else {}
        return [one for key, one in outputs.items() if key not in known and key not in self._alive]

    def _note(self, kind: str, tensors: Sequence[Any], guessed: Any) -> None:
        node = tracing.autograd_node()
        self._is_backward |= node is not None
        layer = node.metadata.get(_LAYER, "") if node else self.layer
        writes = []
        for tensor in tensors:
            storage = tensor.untyped_storage()
            shape = tuple(tensor.shape)
            buffer = Buffer.of_kernel(storage.nbytes(), kind, layer, shape, self._is_backward)
            # Memory that is never written to is never resident.
            buffer.is_certain = self.is_sure and "empty" not in kind and tensor is not guessed
            self._follow(storage, buffer)
            writes.append(buffer)
        # Autograd adds up real gradients in place, and those of a fake mode into a new tensor.
        in_place = node is not None and kind == "add"
        last = self.operations[-1:]
        self.operations.append(Operation(kind, [], writes, last, in_place, not in_place))

    def _follow(self, storage: Any, buffer: Buffer) -> None:
        key = id(storage)
        self._alive[key] = weakref.ref(storage, lambda _: self._end(key)), buffer

    def _end(self, key: int) -> None:
        """Records that a buffer is freed, by making the last operation its last reader."""
        _, buffer = self._alive.pop(key)
        buffer.is_certain &= self.is_sure
        last = self.operations[-1]
        if buffer in last.writes:
            last = Operation("end", [], [], [last], keeps_inputs=True)
            self.operations.append(last)
        last.reads = [*last.reads, buffer]

    def claim_gradients(self, outputs: Any) -> None:
        """Puts the present layer's name on the nodes that its call has added to the graph."""
        nodes = [one.grad_fn for one in tracing.tensors_in(outputs)]
        while nodes:
            if (node := nodes.pop()) is not None and _LAYER not in node.metadata:
                node.metadata[_LAYER] = self.layer
                nodes += [earlier for earlier, _ in node.next_functions]

    def finish(self) -> None:
        """Ends what is still alive."""
        for key in list(self._alive):
            self._end(key)


def _with_reserve_space(kind: str, args: Any, result: Any) -> tuple[Any, Any]:
    """Returns a kernel's result, and the tensor in it whose size is a guess, if there is one.

    A fused recurrent kernel keeps its gates for the backward pass in its fourth output. Only the
    library behind it knows that one's size, so without storage it is empty.
    """
    if kind == "_cudnn_rnn" and args[12]:  # In training.
        size = args[9] * cudnn_reserve_bytes(_CELLS.get(args[6], ""), result[0].nbytes)
    elif kind == "mkldnn_rnn_layer" and args[15]:
        size = _WORKSPACE_PER_BYTE * result[0].nbytes
    else:
        return result, None
    reserve = result[3].new_empty(size)
    return (*result[:3], reserve, *result[4:]), reserve

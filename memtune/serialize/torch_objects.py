"""Which of PyTorch's objects are sent to a trial, and how."""

from collections.abc import Iterator
from typing import Any

import torch

from memtune.compat.torch import runtime
from memtune.core.checksums import checksum
from memtune.serialize.sender import Reduction, Sender


def reduce(value: Any, sender: Sender) -> Reduction | None:
    """See `backend_objects.reduce`."""
    if isinstance(value, torch.utils.data.DataLoader):
        state = {name: None if _holds_workers(one) else one for name, one in vars(value).items()}
        return object.__new__, (type(value),), state
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or not _is_plain(value):
        return None
    # NumPy has no `bfloat16`, so those go as integers of their size.
    kind = torch.int16 if value.dtype == torch.bfloat16 else value.dtype
    now = value.detach().cpu().view(kind).numpy()
    # In host memory the array is a view of the tensor, so it shows every change by itself.
    version = checksum(now) if value.is_cuda else (value.data_ptr(), now.shape, now.strides)
    array = sender.once(value, lambda: now, version)
    is_parameter = isinstance(value, torch.nn.Parameter)
    return _tensor, (array, value.dtype, value.is_cuda, value.requires_grad, is_parameter)


def _holds_workers(value: object) -> bool:
    """Tells whether a value is a `DataLoader`'s iterator, whose workers belong to the caller."""
    is_of_loader = type(value).__module__ == torch.utils.data.DataLoader.__module__
    return is_of_loader and isinstance(value, Iterator)


def _is_plain(tensor: Any) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    is_known = not tensor.is_complex() and "float8" not in str(tensor.dtype)
    return bool(is_dense and is_known and (tensor.is_cpu or tensor.is_cuda))


def _tensor(array: Any, dtype: Any, on_gpu: bool, requires_grad: bool, is_parameter: bool) -> Any:
    tensor = torch.from_numpy(array if array.flags.writeable else array.copy()).view(dtype)
    if on_gpu:
        tensor = tensor.to(runtime.default_device())
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)

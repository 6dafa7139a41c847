"""How a tensor is sent to a trial: as an array, which the trial wraps again without a copy."""

from typing import Any

import numpy as np
import tensorflow as tf

from memtune.errors import TransferError
from memtune.serialize.sender import Reduction, Sender

_ALIGNMENT = 64  # TensorFlow aborts on a buffer with less.

# Freeing a tensor that borrows an array needs the GIL, which TensorFlow's threads may wait for
# in vain. So those tensors live as long as the trial.
_borrowers: list[Any] = []


def reduce(tensor: Any, sender: Sender) -> Reduction:
    """See `backend_objects.reduce`."""
    if tensor.dtype in (tf.resource, tf.variant):
        raise TransferError("it refers to something that lives in this process's TensorFlow")
    return host_tensor, (sender.once(tensor, lambda: view_of(tensor)), tensor.dtype)


def view_of(tensor: Any) -> Any:
    """Returns a tensor's value; for one in host memory, without the copy that `numpy()` makes."""
    array = np.asarray(tensor)
    return array if array.ndim else array[()]


def host_tensor(array: Any, dtype: Any) -> Any:
    """Makes a tensor in host memory, over the array's own bytes where that is possible."""
    can_borrow = (
        isinstance(array, np.ndarray)
        and array.size > 1
        and array.dtype.kind in "fiu"
        and array.flags.c_contiguous
        and array.flags.writeable
        and array.ctypes.data % _ALIGNMENT == 0
    )
    if can_borrow:
        _borrowers.append(tf.experimental.dlpack.from_dlpack(array.__dlpack__()))
        return _borrowers[-1]
    with tf.device("/CPU:0"):
        return tf.convert_to_tensor(array, dtype)

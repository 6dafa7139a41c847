"""How a tensor travels to a trial: as an array, which the trial wraps again without a copy."""

from typing import Any

import numpy as np
import tensorflow as tf

from memtune.backends.base import Carrier, Reduction
from memtune.backends.tensorflow import upstream
from memtune.errors import TransferError

_ALIGNMENT = 64  # TensorFlow aborts on a buffer with less.

# Freeing a tensor that borrows an array needs the GIL, which TensorFlow's threads may wait for
# in vain. So those tensors live as long as the trial.
_borrowers: list[Any] = []


def reduce(tensor: Any, carrier: Carrier) -> Reduction:
    """See `backends.transfer.reduce`."""
    if tensor.dtype in (tf.resource, tf.variant):
        raise TransferError("it refers to something that lives in this process's TensorFlow")
    return host_tensor, (carrier.once(tensor, lambda: upstream.view_of(tensor)), tensor.dtype)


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

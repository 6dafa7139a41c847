"""How TensorFlow's objects travel to a trial."""

from typing import Any

import numpy as np
import tensorflow as tf

from memtune.backends.base import Carrier, Reduction
from memtune.backends.tensorflow import upstream

_ALIGNMENT = 64  # TensorFlow aborts on a buffer with less.

# Freeing a tensor that borrows an array needs the GIL, which TensorFlow's threads may wait for
# in vain. So those tensors live as long as the trial.
_borrowers: list[Any] = []


def reduce(value: Any, carrier: Carrier) -> Reduction | None:
    """See `Backend.reduce`."""
    if upstream.is_eager_tensor(value):
        array = carrier.once(value, lambda: upstream.view_of(value))
        return host_tensor, (array, value.dtype)
    return None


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

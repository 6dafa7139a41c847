"""The one option of TensorFlow's GPU allocator that memtune needs and `tf.config` does not have."""

import tensorflow as tf
from tensorflow.python.eager import context

# Of the allocator's limit: under 1 MiB of 80 GiB. Zero would mean the default, which is 128 MiB.
_MOST_UNUSED_SHARE = 1e-5


def stop_rounding_up() -> None:
    """Has the allocator split each block to the size that was asked for, once TensorFlow starts.

    By default a tensor may get a block of nearly twice its size, all of which counts as in use:
    towards the peak, and towards the cap.
    """
    current = context.context()
    config = current._config or tf.compat.v1.ConfigProto()  # noqa: SLF001
    options = config.gpu_options.experimental
    if not options.internal_fragmentation_fraction:
        options.internal_fragmentation_fraction = _MOST_UNUSED_SHARE
    current._config = config  # noqa: SLF001

"""How a JAX array is sent to a trial: as a NumPy array, which stays in host memory until used."""

from typing import Any

import jax
import numpy as np

from memtune.serialize.sender import Reduction, Sender


def reduce(value: Any, sender: Sender) -> Reduction | None:
    """See `backend_objects.reduce`."""
    is_plain = isinstance(value, jax.Array) and isinstance(value.dtype, np.dtype)
    if not is_plain or value.weak_type:  # Random keys and weak scalars know how to pickle.
        return None
    return _host_array, (sender.once(value, lambda: np.asarray(value)),)


def _host_array(array: Any) -> Any:
    """Not being committed to the host, it goes to the GPU with the first operation on it."""
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms:
        return jax.device_put(array)
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_put(array)

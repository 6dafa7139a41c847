"""How much of the data that is passed to `fit` Keras will copy."""

import inspect
from typing import Any

import keras
import numpy as np
import pandas as pd


def copied_bytes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """Returns the least that `fit(*args, **kwargs)` holds at one time in copies of whole arrays."""
    try:
        given = inspect.signature(keras.Model.fit).bind_partial(None, *args, **kwargs).arguments
    except TypeError:  # The first trial will say what is wrong.
        return 0
    names = ["x", "y", "sample_weight"]
    if given.get("validation_freq", 1) == 1:
        names.append("validation_data")
    leaves = keras.tree.flatten([given.get(name) for name in names])
    return sum(map(_bytes_as_tensor, leaves))


def _bytes_as_tensor(value: object) -> int:
    if isinstance(value, pd.DataFrame):
        return sum(_item_bytes(kind) for kind in value.dtypes) * len(value)
    if isinstance(value, np.ndarray | pd.Series):
        return _item_bytes(value.dtype) * value.size
    return 0


def _item_bytes(kind: Any) -> int:
    if kind.kind == "f":  # Keras casts every float.
        return int(keras.config.floatx()[-2:]) // 8
    return getattr(kind, "itemsize", 1) if kind.kind in "biu" else 1

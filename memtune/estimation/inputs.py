"""What the arguments of `fit` say about memory."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import keras
import numpy as np
import pandas as pd

from memtune import backends

_DEFAULT_BATCH_SIZE = 32


@dataclass(frozen=True)
class Inputs:
    """The data of one `fit`.

    Attributes:
        training_bytes: One copy of the whole arrays that Keras copies.
        validation_bytes: The same, for those that it copies after the first epoch.
        rows: The size of the first batch, unless the data comes in batches of its own.
        batches: How many there are in an epoch, if that is known.
        saves_weights: Whether a checkpoint is certain to be written.
    """

    training_bytes: int = 0
    validation_bytes: int = 0
    rows: int | None = None
    batches: int | None = None
    saves_weights: bool = False

    @property
    def copies(self) -> int:
        """How many of those copies there are likely to be at once."""
        return backends.current().array_copies or 1

    @classmethod
    def of_fit(
        cls, args: tuple[Any, ...], kwargs: Mapping[str, Any], savers: tuple[type, ...] = ()
    ) -> Self:
        """Reads the arguments of `Model.fit`. If they make no sense, Keras will say so.

        Args:
            savers: The kinds of callback that always write a checkpoint.
        """
        try:
            given = inspect.signature(keras.Model.fit).bind(None, *args, **kwargs).arguments
            return cls._read(given, savers)
        except Exception:
            return cls()

    @classmethod
    def _read(cls, given: Mapping[str, Any], savers: tuple[type, ...]) -> Self:
        saves = any(isinstance(one, savers) for one in keras.tree.flatten(given.get("callbacks")))
        arrays = keras.tree.flatten([given.get(name) for name in ("x", "y", "sample_weight")])
        training = sum(map(_bytes_as_tensor, arrays))
        validation = sum(map(_bytes_as_tensor, keras.tree.flatten(given.get("validation_data"))))
        rows = batches = None
        if getattr(arrays[0], "shape", None):
            samples = arrays[0].shape[0]
            if given.get("validation_data") is None:
                kept = math.floor(samples * (1 - (given.get("validation_split") or 0)))
                validation = training - training * kept // samples
                samples, training = kept, training - validation
            steps = given.get("steps_per_epoch")
            size = given.get("batch_size") or (math.ceil(samples / steps) if steps else None)
            rows = min(samples, size or _DEFAULT_BATCH_SIZE)
            batches = math.ceil(samples / rows)
        return cls(
            training, validation * (given.get("validation_freq", 1) == 1), rows, batches, saves
        )


def _bytes_as_tensor(value: object) -> int:
    if isinstance(value, pd.DataFrame):
        return sum(_item_bytes(kind) for kind in value.dtypes) * len(value)
    if isinstance(value, np.ndarray | pd.Series):
        return _item_bytes(value.dtype) * value.size
    return 0


def _item_bytes(kind: Any) -> int:
    is_cast = kind.kind == "f" and str(kind) != keras.config.floatx()
    if not is_cast and not backends.current().array_copies:
        return 0
    if kind.kind == "f":
        return int(keras.config.floatx()[-2:]) // 8
    return getattr(kind, "itemsize", 1) if kind.kind in "biu" else 1

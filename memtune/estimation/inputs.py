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
from memtune.backends.keras_weights import item_bytes
from memtune.backends.steps import as_symbolic, is_sparse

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
        repeats: Whether it has several epochs, so that training follows validation.
        validation_batch: The first one, as `KerasTensor`s, if it comes from arrays and is certain
            to follow the first epoch.
        has_short_batch: Whether an epoch's last batch may be smaller than its first.
    """

    training_bytes: int = 0
    validation_bytes: int = 0
    rows: int | None = None
    batches: int | None = None
    saves_weights: bool = False
    repeats: bool = False
    validation_batch: Any = None
    has_short_batch: bool = True

    @property
    def copies(self) -> int:
        """How many of those copies there are likely to be as an epoch starts. One of them stays."""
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
        training = sum(map(copied_bytes, arrays))
        validation = sum(map(copied_bytes, keras.tree.flatten(given.get("validation_data"))))
        rows = batches = None
        is_short = True
        held_out, held_out_rows = given.get("validation_data"), None
        if getattr(arrays[0], "shape", None):
            samples = arrays[0].shape[0]
            if given.get("validation_data") is None:
                kept = math.floor(samples * (1 - (given.get("validation_split") or 0)))
                validation = training - training * kept // samples
                held_out = tuple(given.get(name) for name in ("x", "y", "sample_weight"))
                samples, training, held_out_rows = kept, training - validation, samples - kept
            steps = given.get("steps_per_epoch")
            size = given.get("batch_size") or (math.ceil(samples / steps) if steps else None)
            rows = min(samples, size or _DEFAULT_BATCH_SIZE)
            batches, is_short = math.ceil(samples / rows), bool(samples % rows)
        repeats = given.get("epochs", 1) - given.get("initial_epoch", 0) > 1
        if given.get("validation_freq", 1) != 1:
            return cls(training, 0, rows, batches, saves, repeats, None, is_short)
        size = given.get("validation_batch_size") or given.get("batch_size")
        if not size and given.get("validation_steps"):  # Keras then divides the data among those.
            return cls(training, validation, rows, batches, saves, repeats, None, is_short)
        first = _first_batch(held_out, size or _DEFAULT_BATCH_SIZE, held_out_rows)
        return cls(training, validation, rows, batches, saves, repeats, first, is_short)


def _first_batch(data: Any, size: int, samples: int | None) -> Any:
    """Returns `KerasTensor`s like the first batch of some validation data, if that is arrays."""
    arrays = [one for one in keras.tree.flatten(data) if one is not None]
    kinds = np.ndarray | pd.DataFrame | pd.Series
    if not arrays or not all(isinstance(one, kinds) or keras.ops.is_tensor(one) for one in arrays):
        return None
    if any(is_sparse(one) for one in arrays if not isinstance(one, kinds)):
        return None
    rows = min(size, arrays[0].shape[0] if samples is None else samples)

    def like(array: Any) -> Any:
        if array is None:
            return None
        if isinstance(array, pd.DataFrame | pd.Series):
            array = array.iloc[:1].to_numpy().reshape(1, -1)
        is_text = isinstance(array, np.ndarray) and array.dtype.kind in "OSU"
        kind = "string" if is_text else keras.backend.standardize_dtype(array.dtype)
        kind = keras.config.floatx() if "float" in kind else kind
        return keras.KerasTensor((rows, *array.shape[1:]), kind)

    parts = keras.utils.unpack_x_y_sample_weight(data)
    batch = keras.utils.pack_x_y_sample_weight(*parts)
    return as_symbolic(keras.tree.map_structure(like, batch)) if rows else None


def batch_bytes(batch: Any) -> int:
    """Returns the size of what `as_symbolic` has returned."""
    tensors = [one for one in keras.tree.flatten(batch) if one is not None]
    return sum(math.prod(one.shape) * item_bytes(one.dtype) for one in tensors)


def copied_bytes(value: object) -> int:
    """Returns the size of the copy that Keras makes of a whole array, if it makes one."""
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

"""The estimate of a model in a file."""

import functools
from pathlib import Path
from typing import Any

import keras

from memtune.errors import ArgumentError, MemtuneError
from memtune.estimation.result import Estimate
from memtune.text import as_text
from memtune.toolkit.estimating import estimate


def estimate_saved(path: Path, training: bool, **arguments: Any) -> Estimate:
    """Returns `estimate`'s answer for a ``.keras`` file, in which no code is run.

    Raises:
        MemtuneError: If the file cannot be loaded so.
    """
    load = functools.partial(_load, path.resolve(), training)
    return estimate(load, training=training, **arguments)


def _load(path: Path, training: bool) -> keras.Model:
    try:
        model = keras.saving.load_model(path, compile=training, safe_mode=True)
    except Exception as error:
        cause = as_text(" ".join(str(error).split())[:300])
        raise MemtuneError(
            f"Keras cannot load {as_text(path.name)} in safe mode: {cause}\nIf it needs your own "
            "layers or a Lambda, and you trust it, load it in Python and call memtune.estimate."
        ) from None
    if training and not model.compiled:
        raise ArgumentError(
            f"{as_text(path.name)} was saved without a loss and an optimizer. Save it after "
            "model.compile, or pass --inference."
        )
    return model

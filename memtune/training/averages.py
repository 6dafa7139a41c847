"""Telling whether a model's losses and metrics can be added up over micro-batches.

No sample of rows can show that: Dice is an average on empty masks, and a contrastive loss is one on
rows of different classes. So this goes by what is known, and anything else gets the whole loss.
"""

from typing import Any

import keras

from memtune.compat import keras_steps

_LOSSES_OF_ONE_ROW = frozenset(
    {
        "binary_crossentropy",
        "binary_focal_crossentropy",
        "categorical_crossentropy",
        "categorical_focal_crossentropy",
        "categorical_hinge",
        "cosine_similarity",
        "hinge",
        "huber",
        "kl_divergence",
        "log_cosh",
        "mean_absolute_error",
        "mean_absolute_percentage_error",
        "mean_squared_error",
        "mean_squared_logarithmic_error",
        "poisson",
        "sparse_categorical_crossentropy",
        "squared_hinge",
    }
)


def is_average_over_rows(loss: Any, targets: Any, outputs: Any) -> bool:
    """A mask makes a loss an average over tokens, of which rows have more or fewer."""
    tensors, options = keras.tree.flatten(outputs), keras_steps.options_of(loss)
    is_sparse = "sparse" in getattr(options.get("fn"), "__name__", "")
    pairs = zip(tensors, keras.tree.flatten(targets), strict=False)
    return (
        _works_row_by_row(loss)
        and loss.reduction in ("sum_over_batch_size", "mean")
        and options.get("ignore_class") is None
        and all(keras_steps.mask_of(one) is None and len(one.shape) > 1 for one in tensors)
        and all(is_sparse or _line_up(*pair) for pair in pairs)
    )


def _line_up(*tensors: Any) -> bool:
    """Otherwise, broadcasting pairs each row of the targets with every row of the outputs."""
    shorter, longer = sorted((tuple(getattr(one, "shape", ())) for one in tensors), key=len)
    return longer[len(shorter) :] in ((), (1,))


def has_metrics_of_rows(model: Any) -> bool:
    """Tells whether a model's metrics are the same however the rows are divided into batches."""
    metrics = [each for one in model.metrics for each in (one, *getattr(one, "metrics", ()))]
    overrides = (is_overridden(model, name) for name in ("compute_loss", "compute_metrics"))
    return all(map(_works_row_by_row, metrics)) and not any(overrides)


def is_overridden(model: Any, method: str) -> bool:
    """Tells whether a model has a method of its own in place of Keras's."""
    return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)


def _works_row_by_row(loss_or_metric: Any) -> bool:
    options = keras_steps.options_of(loss_or_metric)
    wrapped = [one for one in options.values() if callable(one) and hasattr(one, "__module__")]
    return (
        type(loss_or_metric).__module__.startswith("keras.")
        and all(map(_is_known, wrapped))
        and all(one in (None, -1) or one > 0 for one in keras.tree.flatten(options.get("axis")))
    )


def _is_known(function: Any) -> bool:
    package, *modules = str(function.__module__).split(".")
    name = getattr(function, "__name__", None)
    return package == "keras" and ("losses" not in modules or name in _LOSSES_OF_ONE_ROW)

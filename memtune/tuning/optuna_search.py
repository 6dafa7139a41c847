"""The tuner that searches with Optuna's samplers."""

import importlib.util
from typing import Any

import keras_tuner
import optuna
from optuna.samplers import BaseSampler
from optuna.storages import BaseStorage

from memtune.errors import ArgumentError
from memtune.tuning.oracles import optuna_storage
from memtune.tuning.oracles.optuna_oracle import OptunaOracle
from memtune.tuning.signatures import split_arguments
from memtune.tuning.tuner import Tuner

# Optuna imports these only once the sampler's first random trials are over.
_NEEDS = {"CmaEsSampler": "cmaes", "GPSampler": "torch"}


class OptunaSearch(Tuner):
    """A tuner whose candidates come from an Optuna sampler, and keep to the budget.

    It takes the arguments of `keras_tuner.RandomSearch`, and the keywords of `Tuner`. With a peak
    among its objectives, it searches for the whole of `pareto_front()`.

    Example:
        ```python
        tuner = memtune.OptunaSearch(build_model, "val_accuracy", max_trials=50, max_gpu_mb=4096)
        tuner.search(x, y, epochs=5, validation_split=0.2)
        optuna.importance.get_param_importances(tuner.study)
        ```

    Args:
        sampler: Any of Optuna's; by default TPE, seeded with `seed`. With `stop_early=True` the
            default is one that needs fewer trials to improve.
        storage: A database URL or a storage of Optuna's, from which its other tools can read.
    """

    def __init__(
        self,
        *args: Any,
        sampler: BaseSampler | None = None,
        storage: str | BaseStorage | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(sampler, BaseSampler | None):
            raise ArgumentError(
                f"sampler takes a sampler, such as optuna.samplers.TPESampler(); got {sampler!r}."
            )
        package = _NEEDS.get(type(sampler).__name__)
        if package and not importlib.util.find_spec(package):
            raise ArgumentError(f"{type(sampler).__name__} needs a package: pip install {package}")
        optuna_storage.check(storage)
        for_oracle, rest = split_arguments(keras_tuner.RandomSearch, args, kwargs)
        self.seed = for_oracle.get("seed")
        if rest.get("overwrite") and storage is not None:  # Before the old project is deleted.
            optuna_storage.opening(storage, lambda: optuna.get_all_study_names(storage))
        super().__init__(OptunaOracle(sampler=sampler, storage=storage, **for_oracle), **rest)

    @property
    def study(self) -> optuna.Study:
        """The Optuna study. Each budget is a constraint, whose value is the share used, less 1.

        They are named "memory", "model_mb", "inference_mb" and "latency_ms".
        """
        study: optuna.Study = self.oracle.study
        return study

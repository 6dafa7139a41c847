"""keras-tuner's search algorithms, with memtune's trials."""

from typing import Any

import keras_tuner

from memtune.core.patching import patched
from memtune.tuning.tuner import Tuner, by_keyword


class RandomSearch(keras_tuner.RandomSearch, Tuner):
    """Takes the arguments of `keras_tuner.RandomSearch`, and the keywords of `Tuner`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(**by_keyword(keras_tuner.RandomSearch, args, kwargs))


class GridSearch(keras_tuner.GridSearch, Tuner):
    """Takes the arguments of `keras_tuner.GridSearch`, and the keywords of `Tuner`.

    Pruned combinations are skipped over, and an interrupted walk resumes.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(**by_keyword(keras_tuner.GridSearch, args, kwargs))


class Hyperband(keras_tuner.Hyperband, Tuner):
    """Takes the arguments of `keras_tuner.Hyperband`, and the keywords of `Tuner`.

    A pruned candidate is replaced, so brackets fill and promote as they would with no budget.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(**by_keyword(keras_tuner.Hyperband, args, kwargs))

    def load_model(self, trial: Any) -> Any:
        """Loads a trial's own weights, without first loading those that it was promoted from."""
        hp = trial.hyperparameters.copy()
        hp.values.pop("tuner/trial_id", None)
        with patched(trial, "hyperparameters", hp):
            return super().load_model(trial)


class BayesianOptimization(keras_tuner.BayesianOptimization, Tuner):
    """Takes the arguments of `keras_tuner.BayesianOptimization`, and the keywords of `Tuner`.

    Once a trial has been over budget, it proposes only what is likely to fit.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(**by_keyword(keras_tuner.BayesianOptimization, args, kwargs))

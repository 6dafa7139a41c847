"""keras-tuner's search algorithms, with memtune's trials.

Each constructor skips that of its keras-tuner class, which would only create keras-tuner's oracle.
"""

import copy
from typing import Any

import keras_tuner

from memtune.tuning.oracles import algorithms
from memtune.tuning.signatures import split_arguments
from memtune.tuning.tuner import Tuner


class RandomSearch(keras_tuner.RandomSearch, Tuner):
    """Takes the arguments of `keras_tuner.RandomSearch`, and the keywords of `Tuner`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for_oracle, rest = split_arguments(keras_tuner.RandomSearch, args, kwargs)
        self.seed = for_oracle.get("seed")
        oracle = algorithms.RandomSearchOracle(**for_oracle)
        super(keras_tuner.RandomSearch, self).__init__(oracle=oracle, **rest)


class GridSearch(keras_tuner.GridSearch, Tuner):
    """Takes the arguments of `keras_tuner.GridSearch`, and the keywords of `Tuner`.

    Pruned combinations are skipped over, and an interrupted search resumes.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for_oracle, rest = split_arguments(keras_tuner.GridSearch, args, kwargs)
        self.seed = for_oracle.get("seed")
        oracle = algorithms.GridSearchOracle(**for_oracle)
        super(keras_tuner.GridSearch, self).__init__(oracle=oracle, **rest)


class Hyperband(keras_tuner.Hyperband, Tuner):
    """Takes the arguments of `keras_tuner.Hyperband`, and the keywords of `Tuner`.

    A pruned candidate is replaced, so brackets fill and promote as they would with no budget.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for_oracle, rest = split_arguments(keras_tuner.Hyperband, args, kwargs)
        oracle = algorithms.HyperbandOracle(**for_oracle)
        super(keras_tuner.Hyperband, self).__init__(oracle=oracle, **rest)

    def load_model(self, trial: Any) -> Any:
        """Loads a trial's own weights, without first loading those that it was promoted from."""
        trial = copy.copy(trial)
        trial.hyperparameters = trial.hyperparameters.copy()
        trial.hyperparameters.values.pop("tuner/trial_id", None)
        return super().load_model(trial)


class BayesianOptimization(keras_tuner.BayesianOptimization, Tuner):
    """Takes the arguments of `keras_tuner.BayesianOptimization`, and the keywords of `Tuner`.

    Once a trial has been over budget, it proposes only what is likely to fit.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for_oracle, rest = split_arguments(keras_tuner.BayesianOptimization, args, kwargs)
        oracle = algorithms.BayesianOptimizationOracle(**for_oracle)
        super(keras_tuner.BayesianOptimization, self).__init__(oracle=oracle, **rest)

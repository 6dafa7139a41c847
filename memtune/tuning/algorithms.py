"""keras-tuner's search algorithms, with memtune's trials."""

from typing import Any

import keras_tuner

from memtune.tuning.tuner import Tuner, by_keyword


class RandomSearch(keras_tuner.RandomSearch, Tuner):
    """Takes the arguments of `keras_tuner.RandomSearch`, and the keywords of `memtune.Tuner`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(**by_keyword(keras_tuner.RandomSearch, args, kwargs))

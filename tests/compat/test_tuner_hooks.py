"""What a search patches of Keras and keras-tuner, and for how long."""

import keras
import keras_tuner
from keras_tuner.src import utils
from keras_tuner.src.backend import io
from keras_tuner.src.engine import tuner_utils

import memtune
from tests.support import Scripted, classifier, digits

PATCHED = (keras.Model, keras.backend, keras.Optimizer, keras.callbacks.CallbackList, io, utils)
PATCHED += (keras_tuner.HyperParameters, tuner_utils, tuner_utils.SaveBestEpoch)


def test_no_patch_outlives_a_search():
    def functions():
        return [
            {name: one for name, one in vars(owner).items() if callable(one)} for owner in PATCHED
        ]

    before = functions()
    oracle = Scripted([0], objective=keras_tuner.Objective("peak_ram_mb", "min"))
    tuner = memtune.Tuner(oracle, lambda hp: classifier(), isolation="inline", overwrite=True)
    build = tuner.hypermodel.build
    tuner.search(*digits(), verbose=0)
    tuner.get_best_models()
    assert functions() == before
    assert tuner.hypermodel.build == build
    assert [name for name, value in vars(oracle).items() if callable(value)] == []


def test_fit_is_replaced_once_in_a_rescued_trial_and_takes_its_arguments_by_position():
    class Counting(keras_tuner.HyperModel):
        def build(self, hp):
            return classifier()

        def fit(self, hp, model, x, y, callbacks, verbose):
            model.fit(x, y, 32, 2, 0, callbacks)
            method, depth = keras.Model.fit, 0
            while method:
                depth += "memtune" in method.__code__.co_filename.split("/")[-3:]
                method = getattr(method, "__wrapped__", None)
            return float(depth)

    tuner = memtune.Tuner(Counting(), max_trials=1, rescue=True, live=True)
    tuner.search(*digits(), verbose=0)
    [row] = tuner.memory_table().itertuples()
    assert (row.score, row.epochs_trained) == (1, 2)

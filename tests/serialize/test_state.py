"""What a trial takes over from its caller, and what it hands back."""

import collections
import logging
import os
import random
import sys
import warnings
from pathlib import Path

import keras
import keras_tuner
import numpy as np
import pytest
from keras_tuner.errors import FailedTrialError, FatalError, FatalValueError

import memtune
from memtune.compat import keras_state
from tests.support import (
    Scripted,
    classifier,
    digits,
    observe,
    run_cases,
    tuner_for,
)


@pytest.fixture(autouse=True)
def _keras_as_it_was():
    with keras_state.preserved():
        yield


@pytest.mark.parametrize("isolation", ["process", "inline"])
def test_mixed_precision_holds_in_trials_and_in_the_best_models(isolation):
    class Reporting(memtune.Tuner):
        def on_epoch_end(self, trial, model, epoch, logs=None):
            self.seen = model.layers[0].compute_dtype, os.getpid()

    keras.config.set_dtype_policy("mixed_bfloat16")
    tuner = Reporting(lambda hp: classifier(), "loss", max_trials=1, isolation=isolation)
    tuner.search(*digits(), verbose=0)
    assert tuner.seen[0] == "bfloat16"
    assert (tuner.seen[1] == os.getpid()) == (isolation == "inline")
    assert tuner.get_best_models()[0].layers[0].compute_dtype == "bfloat16"
    assert keras.config.dtype_policy().name == "mixed_bfloat16"


def test_keras_settings_and_registered_objects_go_in(monkeypatch):
    monkeypatch.setitem(keras.saving.get_custom_objects(), "triple", lambda x: 3 * x)
    keras.config.set_floatx("float64")
    keras.config.set_image_data_format("channels_first")

    def look():
        triple = keras.activations.deserialize("triple")
        return keras.config.floatx(), keras.config.image_data_format(), triple(2)

    assert observe(look) == ("float64", "channels_first", 6)


def test_the_interpreters_surroundings_go_in_as_they_are_now(monkeypatch, start_method):
    Path("elsewhere").mkdir()
    Path("elsewhere/found_late.py").write_text("VALUE = 42")
    monkeypatch.chdir("elsewhere")
    monkeypatch.syspath_prepend(os.getcwd())
    monkeypatch.setenv("MY_SETTING", "on")
    monkeypatch.setattr(sys, "argv", ["train.py", "--fast"])

    def look():
        return os.getcwd(), __import__("found_late").VALUE, os.environ["MY_SETTING"], sys.argv

    assert observe(look) == (os.getcwd(), 42, "on", ["train.py", "--fast"])


class Drawing(keras_tuner.HyperModel):
    def build(self, hp):
        hp.Int("n", 0, 99)
        return classifier()

    def fit(self, hp, model, **kwargs):
        draws = [model.get_weights()[0][0, 0], np.random.rand(), random.random()]
        self.draws = [*getattr(self, "draws", []), *draws]
        return 0.0


def test_a_seeded_search_is_repeatable_and_no_two_executions_start_alike():
    def search(seed):
        keras.utils.set_random_seed(seed)
        tuner = memtune.Tuner(Drawing(), max_trials=2, executions_per_trial=2, overwrite=True)
        tuner.search(verbose=0)
        return list(tuner.memory_table().hp_n), tuner.hypermodel.draws

    first = search(1)
    assert len(set(first[1])) == 12
    assert search(1) == first
    assert not set(search(2)[1]) & set(first[1])


class MyWarning(UserWarning):
    pass


def warn(_):
    warnings.warn("look out", MyWarning, stacklevel=1)
    return 0.0


def test_a_warning_comes_back_with_its_type_and_place():
    with pytest.warns(MyWarning, match="look out") as caught:
        run_cases(warn)
    assert caught.pop(MyWarning).filename == __file__


def test_the_callers_warning_filters_hold_in_a_trial():
    with warnings.catch_warnings():
        warnings.simplefilter("error", MyWarning)
        assert "MyWarning: look out" in run_cases(warn).message[0]


def test_log_records_come_back_at_the_callers_levels(caplog):
    def trial(_):
        logging.getLogger("mine").info("step %d", 3)
        logging.getLogger("mine").debug("too fine")
        return 0.0

    with caplog.at_level(logging.INFO, "mine"):
        run_cases(trial)
    [record] = [record for record in caplog.records if record.name == "mine"]
    assert record.getMessage() == "step 3"
    assert record.process != os.getpid()


class MyFatal(FatalError):
    def __init__(self, code, *, detail):
        super().__init__(f"code {code}")
        self.detail = detail


@pytest.mark.parametrize(
    "error", [FatalValueError("bad"), MyFatal(7, detail="kept"), SystemExit(3), KeyboardInterrupt()]
)
def test_what_ends_a_keras_tuner_search_ends_ours_with_its_type(error):
    state = type(error), error.args, vars(error)

    def trial(_):
        raised = state[0].__new__(state[0], *state[1])
        vars(raised).update(state[2])
        raise raised

    tuner = tuner_for(trial)
    with pytest.raises(type(error)) as raised:
        tuner.search(verbose=0)
    assert (raised.type, raised.value.args, vars(raised.value)) == state
    assert "raise raised" in str(raised.value.__cause__)
    assert list(tuner.memory_table().status) == ["interrupted"]


def test_a_failed_trial_error_is_not_retried():
    def trial(_):
        with open("runs.txt", "a") as file:
            file.write("x")
        raise FailedTrialError("too slow")

    table = run_cases(trial, oracle={"max_retries_per_trial": 2})
    assert (table.status[0], Path("runs.txt").read_text()) == ("failed", "x")
    assert "FailedTrialError: too slow" in table.message[0]


def test_plain_attributes_come_back_and_others_stay_with_a_warning():
    class Keeping(memtune.Tuner):
        def run_trial(self, trial, **kwargs):
            case = trial.hyperparameters["case"]
            self.results.append({"case": case, "loss": keras.ops.ones(2) * case})
            self.total = getattr(self, "total", 0) + case
            self.model = classifier()
            self.models.append(self.model)
            return 1 / (case - 2)

    results, data = [], np.ones(100_000)
    tuner = Keeping(Scripted([1, 2]))
    tuner.results, tuner.models, tuner.data = results, [], data
    with pytest.warns(UserWarning, match="tuner.models is not plain data"):
        tuner.search(verbose=0)
    assert [(one["case"], list(one["loss"])) for one in results] == [(1, [1, 1]), (2, [2, 2])]
    assert isinstance(results[0]["loss"], np.ndarray)
    assert (tuner.total, tuner.models) == (3, [])
    assert tuner.data is data
    assert not hasattr(tuner, "model")


def test_files_that_a_trial_leaves_open_are_flushed():
    def trial(_):
        sys.left_open = open("notes.txt", "w")  # noqa: SIM115
        sys.left_open.write("kept")
        return 0.0

    run_cases(trial)
    assert Path("notes.txt").read_text() == "kept"


def test_a_flag_does_not_come_back_without_the_work_that_it_stands_for():
    class Lazy(memtune.Tuner):
        def run_trial(self, trial, **kwargs):
            if not self.is_adapted:
                self.normalize.adapt(np.full((4, 1), 1000.0))
                self.is_adapted = True
            if not hasattr(self, "step"):
                self.step = keras.Variable(0.0)
            self.step.assign(1.0)
            return float(self.normalize(np.full((1, 1), 1000.0))[0, 0])

    tuner = Lazy(Scripted([0, 1]))
    tuner.is_adapted, tuner.normalize = False, keras.layers.Normalization()
    with pytest.warns(UserWarning, match="is_adapted stays False.*tuner.normalize"):
        tuner.search(verbose=0)
    assert list(tuner.memory_table().score) == [0, 0]


def test_a_classs_own_list_and_a_defaultdict_come_back():
    class Collecting(memtune.Tuner):
        cases = []  # noqa: RUF012

        def run_trial(self, trial, **kwargs):
            self.cases.append(trial.hyperparameters["case"])
            self.by_id[trial.trial_id].append(1)
            return 0.0

    tuner = Collecting(Scripted([5, 6]))
    tuner.by_id = collections.defaultdict(lambda: [0])
    tuner.search(verbose=0)
    assert Collecting.cases == [5, 6]
    assert list(tuner.by_id.values()) == [[0, 1], [0, 1]]


def test_sending_an_attribute_back_is_no_part_of_the_peak():
    class Keeping(memtune.Tuner):
        def run_trial(self, trial, x, **kwargs):
            self.x = x
            return 0.0

    tuner = Keeping(Scripted([0]), max_ram_mb=50)
    tuner.search(np.ones(100 * 2**20, np.uint8), verbose=0)
    assert tuner.x.sum() == 100 * 2**20


def test_seeding_numpy_alone_makes_its_draws_repeatable():
    def draw():
        np.random.seed(0)
        return observe(lambda: np.random.rand())

    assert draw() == draw()

"""`search_timeout`: a search ends on time, and keeps what its trials have finished."""

import atexit
import time
from pathlib import Path

import keras
import pytest

import memtune
from tests.support import digits, run_script, tuner_for
from tests.tuning.curves import QUALITY, Curves, Loop, endings, rising, tuner_of

LIMIT = 6


def search_on_time(tuner, **kwargs):
    began = time.monotonic()
    tuner.search(verbose=0, **kwargs)
    assert time.monotonic() - began < LIMIT + 5


@pytest.fixture(autouse=True, scope="module")
def _warm(tmp_path_factory):
    """The first trial of a process also starts the fork server, or the backend."""
    for isolation in ("process", "inline"):
        folder = tmp_path_factory.mktemp("warm")
        tuner_of([0.5], isolation=isolation, directory=folder).search(verbose=0)


@pytest.mark.parametrize(
    ("hypermodel", "isolation"), [(Curves, "process"), (Loop, "process"), (Curves, "inline")]
)
def test_a_running_trial_ends_after_its_last_epoch_that_fits(hypermodel, isolation):
    slow = hypermodel(lambda level, epoch: epoch, seconds=lambda level, epoch: 0.5)
    tuner = tuner_of([0.5, 0.6], slow, search_timeout=f"{LIMIT}s", isolation=isolation)
    search_on_time(tuner, epochs=1000)
    [(status, reason, epochs), *_] = endings(tuner)
    assert (status, reason) == ("stopped", "deadline")
    assert tuner.memory_table().score[0] == epochs - 1
    assert tuner.get_best_models()[0].mark == epochs


@pytest.mark.parametrize("options", [{}, {"parallel": 2, "max_ram_mb": 1000}], ids=str)
def test_a_trial_that_is_killed_in_a_long_epoch_keeps_its_best_finished_one(options):
    slow = Curves(lambda level, epoch: level - abs(epoch - 1), lambda _, epoch: 600 * (epoch == 3))
    levels = [0.5, 0.6][: options.get("parallel", 1)]
    tuner = tuner_of(levels, slow, search_timeout=LIMIT, **options)
    search_on_time(tuner, epochs=1000)
    assert endings(tuner) == [("stopped", "deadline", 3)] * len(levels)
    assert list(tuner.memory_table().score) == levels
    assert tuner.oracle.get_best_trials()[0].best_step == 1
    assert tuner_of(levels, slow).get_best_models()[0].mark == 2


def test_an_execution_that_is_cut_off_does_not_lower_the_average():
    def seconds(level, epoch):
        if epoch == 3:
            Path("first").touch()
        return 600 * (epoch == 1 and Path("first").exists())

    tuner = tuner_of([0.5], Curves(seconds=seconds), search_timeout=LIMIT, executions_per_trial=2)
    search_on_time(tuner, epochs=4)
    assert endings(tuner) == [("stopped", "deadline", 5)]
    assert tuner.memory_table().score[0] == rising(0.5, 3)


def test_nor_does_an_execution_that_ends_itself_in_time():
    def is_second(epoch):
        if epoch == 19:
            Path("first").touch()
        return epoch < 19 and Path("first").exists()

    slow = Curves(lambda level, epoch: epoch, lambda level, epoch: 0.8 * is_second(epoch))
    tuner = tuner_of([0.5], slow, search_timeout=LIMIT, executions_per_trial=3)
    search_on_time(tuner, epochs=20)
    [(status, reason, epochs)] = endings(tuner)
    assert (status, reason, 20 < epochs < 40) == ("stopped", "deadline", True)
    assert tuner.memory_table().score[0] == 19
    assert tuner.get_best_models()[0].mark == 20


def test_a_trial_that_is_killed_after_its_checkpoint_has_the_score_of_those_weights():
    def dawdle(epoch, logs):
        time.sleep(600 * (epoch == 2))

    class Dawdling(Curves):
        def train(self, model, callbacks, **kwargs):
            last = keras.callbacks.LambdaCallback(on_epoch_end=dawdle)
            return super().train(model, [*callbacks, last], **kwargs)

    tuner = tuner_of([0.5], Dawdling(lambda level, epoch: epoch + 1), search_timeout=LIMIT)
    search_on_time(tuner, epochs=1000)
    assert tuner.memory_table().score[0] == tuner.get_best_models()[0].mark == 3


def test_a_trial_that_is_killed_before_it_has_weights_runs_again():
    class WarmingUp(Curves):
        def train(self, model, callbacks, **kwargs):
            super().train(model, callbacks[:1], **kwargs)
            return super().train(model, callbacks, **kwargs)

    slow = WarmingUp(seconds=lambda level, epoch: 600 * (epoch == 2))
    tuner = tuner_of([0.5], slow, search_timeout=3)
    with pytest.warns(UserWarning, match="no best trial yet"):
        search_on_time(tuner, epochs=1000)
    assert list(tuner.memory_table().status) == ["interrupted"]


def test_code_that_expects_every_epoch_loses_none_of_them(capsys):
    class Indexing(Curves):
        def train(self, model, callbacks, **kwargs):
            return super().train(model, callbacks, **kwargs).history["val_quality"][999]

    slow = Indexing(lambda level, epoch: epoch + 1, lambda level, epoch: 0.5)
    tuner = tuner_of([0.5], slow, search_timeout=LIMIT)
    search_on_time(tuner, epochs=1000)
    [(status, reason, epochs)] = endings(tuner)
    assert (status, reason, tuner.memory_table().score[0]) == ("stopped", "deadline", epochs)
    assert "IndexError" in capsys.readouterr().err


def test_slow_exit_handlers_do_not_delay_the_end():
    tuner = tuner_for(lambda _: atexit.register(time.sleep, 600) and 1.0, search_timeout=2)
    began = time.monotonic()
    tuner.search(verbose=0)
    assert time.monotonic() - began < 2 + 5
    assert list(tuner.memory_table().score) == [1]


def test_a_slow_start_of_the_fork_server_does_not_delay_the_end():
    Path("sitecustomize.py").write_text("import time; time.sleep(600)")
    output = run_script(
        """
        import os, time, memtune

        class Empty(memtune.Tuner):
            def run_trial(self, trial, **kwargs):
                return 1.0

        tuner = Empty(search_timeout=1)
        os.environ["PYTHONPATH"] = os.getcwd()
        began = time.monotonic()
        tuner.search()
        print(time.monotonic() - began < 1 + 5, list(tuner.memory_table().status))
        """
    )
    assert "True ['interrupted']" in output


def test_a_trial_without_an_epoch_runs_again_and_each_search_gets_the_whole_time():
    def seconds(level, epoch):
        return 600 * (level == 0.6 and not Path("faster").exists())

    tuner = tuner_of([0.5, 0.6], Curves(seconds=seconds), search_timeout=LIMIT)
    search_on_time(tuner, epochs=2)
    assert list(tuner.memory_table().status) == ["completed", "interrupted"]
    assert len(tuner.get_best_models(2)) == 1
    Path("faster").touch()
    search_on_time(tuner, epochs=2)
    assert endings(tuner) == [("completed", None, 2)] * 2
    assert tuner.oracle.result_of("0001").search_seconds > LIMIT


def test_a_trial_that_has_not_validated_yet_runs_again():
    slow = Curves(seconds=lambda level, epoch: 0.5, reports=lambda logs: "val_loss" in logs)
    tuner = tuner_of([0.5], slow, search_timeout=3)
    with pytest.warns(UserWarning, match="no best trial yet.*search_timeout of 3.0s"):
        search_on_time(tuner, epochs=1000, validation_data=digits(8), validation_freq=500)
    assert list(tuner.memory_table().status) == ["interrupted"]
    tuner = tuner_of([0.5], Curves())
    tuner.search(epochs=1, verbose=0)
    assert endings(tuner) == [("completed", None, 1)]


def test_a_trial_that_cannot_finish_an_epoch_is_not_started():
    slow = Curves(seconds=lambda level, epoch: 4)
    tuner = tuner_of([0.5, 0.6], slow, search_timeout=7.5)
    tuner.search(epochs=1, verbose=0)
    assert endings(tuner) == [("completed", None, 1)]

    tuner = tuner_of([0.5, 0.6], slow, search_timeout=2)
    with pytest.warns(UserWarning, match="No trial was started: the fastest first epoch"):
        tuner.search(epochs=1, verbose=0)
    assert len(tuner.memory_table()) == 1


@pytest.mark.parametrize("kind", ["Tuner", "OptunaSearch", "BayesianOptimization", "Hyperband"])
def test_the_time_alone_ends_a_search(kind, capsys):
    endless = {"hyperband_iterations": 10**6} if kind == "Hyperband" else {"max_trials": None}
    options = {"search_timeout": 3, "isolation": "inline", "predict": False, **endless}
    tuner = getattr(memtune, kind)(Curves(), QUALITY, **options)
    tuner.search(epochs=2)
    assert tuner.memory_table().score.count() > 0
    assert "The search ended for its search_timeout of 3.0s" in capsys.readouterr().err


def test_an_inline_trial_that_cannot_be_stopped_keeps_its_result():
    tuner = tuner_for(
        lambda _: time.sleep(3.5) or 1.0, [0, 1], search_timeout=1, isolation="inline"
    )
    tuner.search(verbose=0)
    assert list(tuner.memory_table().status) == ["completed"]

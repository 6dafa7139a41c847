"""`search_timeout`: a search ends on time, and keeps what its trials have finished."""

import atexit
import time
from pathlib import Path

import keras
import pytest

import memtune
from tests.support import digits, tuner_for
from tests.tuning.curves import QUALITY, Curves, Loop, endings, hang_if, rising, spend, tuner_of

pytestmark = pytest.mark.usefixtures("fast_clock")
LIMIT = 3600


def search_on_time(tuner, **kwargs):
    """Searches, and checks that the search ends soon after the clock has last jumped."""
    tuner.search(verbose=0, **kwargs)
    assert time.time() - Path("spent").stat().st_mtime < 5


def three_fit(level, epoch):
    return spend(16)


@pytest.mark.parametrize(
    ("hypermodel", "isolation"), [(Curves, "process"), (Loop, "process"), (Curves, "inline")]
)
def test_a_running_trial_ends_after_its_last_epoch_that_fits(hypermodel, isolation):
    slow = hypermodel(lambda level, epoch: epoch, three_fit)
    tuner = tuner_of([0.5, 0.6], slow, search_timeout="1h", isolation=isolation)
    search_on_time(tuner, epochs=1000)
    assert endings(tuner) == [("stopped", "deadline", 3)]
    assert (tuner.memory_table().score[0], tuner.get_best_models()[0].mark) == (2, 3)


@pytest.mark.parametrize("options", [{}, {"parallel": 2, "max_ram_mb": 1000}], ids=str)
def test_a_trial_that_is_killed_in_a_long_epoch_keeps_its_best_finished_one(options):
    levels = [0.5, 0.6][: options.get("parallel", 1)]

    def seconds(level, epoch):
        if epoch == 3:
            Path(f"stuck-{level}").touch()
            hang_if(len(list(Path().glob("stuck-*"))) == len(levels))
        return 600 * (epoch == 3)

    slow = Curves(lambda level, epoch: level - abs(epoch - 1), seconds)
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
        return hang_if(epoch == 1 and Path("first").exists())

    tuner = tuner_of([0.5], Curves(seconds=seconds), search_timeout=LIMIT, executions_per_trial=2)
    search_on_time(tuner, epochs=4)
    assert endings(tuner) == [("stopped", "deadline", 5)]
    assert tuner.memory_table().score[0] == rising(0.5, 3)


def test_nor_does_an_execution_that_ends_itself_in_time():
    slow = Curves(lambda level, epoch: epoch, lambda level, epoch: spend(9))
    tuner = tuner_of([0.5], slow, search_timeout=LIMIT, executions_per_trial=3)
    search_on_time(tuner, epochs=4)
    assert endings(tuner) == [("stopped", "deadline", 6)]
    assert (tuner.memory_table().score[0], tuner.get_best_models()[0].mark) == (3, 4)


def test_a_trial_that_is_killed_after_its_checkpoint_has_the_score_of_those_weights():
    def dawdle(epoch, logs):
        hang_if(epoch == 2)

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
    tuner = tuner_of([0.5], slow, search_timeout=2)
    began = time.monotonic()
    with pytest.warns(UserWarning, match="no best trial yet"):
        tuner.search(epochs=1000, verbose=0)
    assert time.monotonic() - began < 2 + 5
    assert list(tuner.memory_table().status) == ["interrupted"]


def test_code_that_expects_every_epoch_loses_none_of_them(capsys):
    class Indexing(Curves):
        def train(self, model, callbacks, **kwargs):
            return super().train(model, callbacks, **kwargs).history["val_quality"][999]

    slow = Indexing(lambda level, epoch: epoch + 1, three_fit)
    tuner = tuner_of([0.5], slow, search_timeout=LIMIT)
    search_on_time(tuner, epochs=1000)
    [(status, reason, epochs)] = endings(tuner)
    assert (status, reason, tuner.memory_table().score[0]) == ("stopped", "deadline", epochs)
    assert "IndexError" in capsys.readouterr().err


def test_slow_exit_handlers_do_not_delay_the_end():
    tuner_for(float, project_name="warm").search(verbose=0)  # It starts the fork server.
    tuner = tuner_for(lambda _: atexit.register(time.sleep, 600) and 1.0, search_timeout=2)
    began = time.monotonic()
    tuner.search(verbose=0)
    assert time.monotonic() - began < 2 + 5
    assert list(tuner.memory_table().score) == [1]


def test_a_slow_start_of_the_fork_server_does_not_delay_the_end(tmp_path, monkeypatch):
    Path("sitecustomize.py").write_text("import time; time.sleep(600)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr("memtune.process.launcher._launchers", {})
    tuner = tuner_for(float, search_timeout=1)
    began = time.monotonic()
    with pytest.warns(UserWarning, match="no best trial yet"):
        tuner.search(verbose=0)
    assert time.monotonic() - began < 1 + 5
    assert list(tuner.memory_table().status) == ["interrupted"]


def test_a_trial_without_an_epoch_runs_again_and_each_search_gets_the_whole_time():
    def seconds(level, epoch):
        return hang_if(level == 0.6 and not Path("faster").exists())

    tuner = tuner_of([0.5, 0.6], Curves(seconds=seconds), search_timeout=LIMIT)
    search_on_time(tuner, epochs=2)
    assert list(tuner.memory_table().status) == ["completed", "interrupted"]
    assert len(tuner.get_best_models(2)) == 1
    Path("faster").touch()
    tuner.search(epochs=2, verbose=0)
    assert endings(tuner) == [("completed", None, 2)] * 2
    assert tuner.oracle.result_of("0001").search_seconds > LIMIT


def test_a_trial_that_has_not_validated_yet_runs_again():
    slow = Curves(seconds=three_fit, reports=lambda logs: "val_loss" in logs)
    tuner = tuner_of([0.5], slow, search_timeout=LIMIT)
    with pytest.warns(UserWarning, match="no best trial yet.*search_timeout of 60m"):
        search_on_time(tuner, epochs=1000, validation_data=digits(8), validation_freq=500)
    assert list(tuner.memory_table().status) == ["interrupted"]
    tuner = tuner_of([0.5], isolation="inline")
    tuner.search(epochs=1, verbose=0)
    assert endings(tuner) == [("completed", None, 1)]


def test_a_trial_that_cannot_finish_an_epoch_is_not_started():
    slow = Curves(seconds=lambda level, epoch: spend(40))
    tuner = tuner_of([0.5, 0.6], slow, search_timeout="1h", isolation="inline")
    tuner.search(epochs=1, verbose=0)
    assert endings(tuner) == [("completed", None, 1)]

    tuner = tuner_of([0.5, 0.6], slow, search_timeout="20m", isolation="inline")
    with pytest.warns(UserWarning, match="No trial was started: the fastest first epoch"):
        tuner.search(epochs=1, verbose=0)
    assert len(tuner.memory_table()) == 1


@pytest.mark.parametrize("kind", ["Tuner", "OptunaSearch", "BayesianOptimization", "Hyperband"])
def test_the_time_alone_ends_a_search(kind, capsys):
    endless = {"hyperband_iterations": 10**6} if kind == "Hyperband" else {"max_trials": None}
    options = {"search_timeout": LIMIT, "isolation": "inline", "predict": False, **endless}
    tuner = getattr(memtune, kind)(Curves(seconds=lambda *_: spend(13)), QUALITY, **options)
    tuner.search(epochs=2)
    assert tuner.memory_table().score.count() == 2
    assert "The search ended for its search_timeout of 60m" in capsys.readouterr().err


def test_an_inline_trial_that_cannot_be_stopped_keeps_its_result():
    tuner = tuner_for(
        lambda _: spend(90) or time.sleep(0.1) or 1.0,
        [0, 1],
        search_timeout=LIMIT,
        isolation="inline",
    )
    tuner.search(verbose=0)
    assert list(tuner.memory_table().status) == ["completed"]

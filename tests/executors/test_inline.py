import gc
import os
import weakref

import keras
import pytest

import memtune
from tests.support import classifier, digits, run_cases, touch


def test_trials_run_in_the_caller_and_each_has_its_own_peak():
    pids = []

    def trial(mib):
        pids.append(os.getpid())
        return float(touch(mib)[0])

    small, large, after = run_cases(trial, [10, 410, 10], isolation="inline").peak_ram_mb
    assert pids == [os.getpid()] * 3
    assert large - small == pytest.approx(400, rel=0.03)
    assert after == pytest.approx(small, abs=5)


def test_the_budget_is_checked_as_the_trial_runs():
    batches = {}

    def trial(mib):
        hoard = []

        def take(batch, logs):
            hoard.append(touch(mib))
            batches[mib] = batch + 1

        callback = keras.callbacks.LambdaCallback(on_train_batch_end=take)
        try:
            classifier().fit(*digits(), batch_size=2, callbacks=[callback], verbose=0)
        except Exception:
            return 1.0
        return 0.0

    table = run_cases(trial, [40, 0], isolation="inline", max_ram_mb=200)
    assert list(table.reason) == ["over_budget", None]
    assert batches[40] < 15
    assert batches[0] == 48


def test_a_trial_that_never_enters_keras_is_judged_when_it_ends():
    table = run_cases(
        lambda mib: float(touch(mib)[0]), [300, 1], isolation="inline", max_ram_mb=100
    )
    assert list(table.status) == ["pruned", "completed"]


@pytest.mark.parametrize("fails", [False, True])
def test_no_model_outlives_its_trial(fails):
    models = []

    def trial(_):
        model = classifier()
        models.append(weakref.ref(model))
        model.fit(*digits(), verbose=0)
        return 1 / (not fails)

    table = run_cases(trial, isolation="inline")
    assert table.status[0] == ("failed" if fails else "completed")
    assert models[0]() is None


def test_a_trials_settings_do_not_leak_into_the_caller():
    def build(hp):
        keras.config.set_dtype_policy("mixed_bfloat16")
        return classifier()

    memtune.Tuner(build, "loss", 1, isolation="inline").search(*digits(), verbose=0)
    assert keras.config.dtype_policy().name == "float32"


def test_a_search_keeps_the_garbage_collector_off_what_was_there_before_and_only_meanwhile():
    seen = []

    def trial(_):
        seen.append(any(one is vars(keras) for one in gc.get_objects()))
        return 0.0

    gc.unfreeze()  # What the test session has frozen.
    try:
        run_cases(trial, [0, 1], isolation="inline")
        assert seen == [False, False]
        assert any(one is vars(keras) for one in gc.get_objects())
    finally:
        gc.freeze()

"""Trials side by side."""

import os
import re
import signal
import time
from pathlib import Path

import keras
import keras_tuner
import numpy as np
import psutil
import pytest
import tensorflow as tf

import memtune
from memtune.meters.machine import usable_cores
from tests.support import (
    Scripted,
    build_small,
    classifier,
    digits,
    run_cases,
    scoring,
    touch,
    trial_processes,
    tuner_for,
    wait_until,
)


def meet(count, name="met"):
    """Returns once that many trials are here together, and so proves that they run at once."""
    Path(f"{name}-{os.getpid()}").touch()
    wait_until(lambda: len(list(Path().glob(f"{name}-*"))) >= count, 30)


def stay(seconds=0.7):
    """Notes when it ran, and on which GPU."""
    began = time.monotonic()
    time.sleep(seconds)
    with open("stays.txt", "a") as file:
        print(began, time.monotonic(), os.environ["CUDA_VISIBLE_DEVICES"] or "cpu", file=file)
    return 0.0


def most_at_once(gpu=None):
    rows = [line.split() for line in Path("stays.txt").read_text().splitlines()]
    spans = [(float(began), float(ended)) for began, ended, on in rows if gpu in (None, on)]
    return max(sum(began <= moment < ended for began, ended in spans) for moment, _ in spans)


def test_trials_run_at_once_each_with_its_own_peak_verdict_and_share_of_the_cores():
    def trial(mib):
        meet(3)
        touch(mib)
        return float(tf.config.threading.get_intra_op_parallelism_threads())

    table = run_cases(trial, [10, 400, 100], parallel=3, max_ram_mb=200)
    assert list(table.status) == ["completed", "pruned", "completed"]
    assert table.peak_ram_mb[2] - table.peak_ram_mb[0] == pytest.approx(90, abs=10)
    assert table.score[0] == max(1, usable_cores() // 3)


def test_max_trials_is_that_many_trained_models():
    def trial(hp):
        return float(touch(hp.Choice("mib", [1, 2, 3, 4, 5, 6, 300, 301, 302])).size)

    tuner = scoring(trial)(max_trials=4, seed=2, parallel=3, max_ram_mb=100)
    tuner.search(verbose=0)
    counts = tuner.memory_table().status.value_counts()
    assert (counts["completed"], counts["pruned"] > 0) == (4, True)


def test_real_models_with_legible_progress(capsys):
    tuner = memtune.Tuner(build_small, "val_loss", max_trials=3, seed=1, parallel="auto")
    tuner.search(*digits(), epochs=2, validation_split=0.25)
    assert set(tuner.memory_table().status) == {"completed"}
    assert len(tuner.get_best_models(3)) == 3
    if usable_cores() > 1:
        lines = capsys.readouterr().out.splitlines()
        assert all(re.fullmatch(r"(\[\d\] |Trial id \d )[^\r\x08\x1b]*", line) for line in lines)
        assert sum("val_loss" in line for line in lines) == 3 * 2


@pytest.mark.parametrize(
    ("kind", "options", "completed"),
    [
        (memtune.GridSearch, {}, 6),
        (memtune.Hyperband, {"max_epochs": 2, "factor": 2}, 5),
        (memtune.BayesianOptimization, {"max_trials": 5, "num_initial_points": 2}, 5),
        (memtune.OptunaSearch, {"max_trials": 5}, 5),
    ],
)
def test_every_algorithm(kind, options, completed):
    def trial(hp):
        touch(300 * (hp["x"] > 6))
        return float(hp["x"])

    hp = keras_tuner.HyperParameters()
    hp.Int("x", 1, 8)
    tuner = scoring(trial, kind)(hyperparameters=hp, seed=1, parallel=3, max_ram_mb=99, **options)
    tuner.search(verbose=0)
    table = tuner.memory_table()
    assert (table.status == "completed").sum() == completed
    assert list(table.status == "pruned") == list(table.hp_x > 6)


def test_ctrl_c_ends_every_trial_and_the_search_resumes():
    caller = os.getpid()

    def trial(case):
        if case and not Path("resumed").exists():
            meet(2)
            if case == 2:
                os.kill(caller, signal.SIGINT)
            time.sleep(60)
        return float(case)

    tuner = tuner_for(trial, [0, 1, 2], parallel=2)
    with pytest.raises(KeyboardInterrupt):
        tuner.search(verbose=0)
    assert trial_processes(psutil.Process()) == []
    first = tuner.memory_table()
    assert list(first.status) == ["completed", "interrupted", "interrupted"]
    Path("resumed").touch()
    table = run_cases(trial, [0, 1, 2], parallel=2)
    assert (list(table.score), table.seconds[0]) == ([0, 1, 2], first.seconds[0])


def test_a_hook_that_changes_an_array_does_not_change_it_under_a_running_trial():
    x = np.zeros(2**18)

    def trial(case):
        meet(2)
        return x.mean()

    class Hooked(type(tuner_for(trial))):
        def on_trial_begin(self, trial):
            x[:] = trial.hyperparameters["case"]

    class Late(Scripted):
        def populate_space(self, trial_id):
            is_early = self.trials and not list(Path().glob("met-*"))
            return {"status": "IDLE"} if is_early else super().populate_space(trial_id)

    tuner = Hooked(Late([1, 2]), parallel=2)
    tuner.search(verbose=0)
    assert list(tuner.memory_table().score) == [1, 2]


def test_a_trial_that_ran_out_in_company_runs_again_alone():
    def trial(case):
        if not Path("failed").exists():
            meet(2)
            if case:
                Path("failed").touch()
                raise MemoryError
        return stay()

    table = run_cases(trial, [0, 1], parallel=2)
    assert list(table.status) == ["completed", "completed"]
    assert most_at_once() == 1


def test_of_unknown_need_trials_are_packed_by_their_whole_budget_around_a_neighbour(driver):
    for uuid in ("GPU-a", "GPU-b", "GPU-full"):
        driver.add_gpu(uuid, 4000)
    driver.hold(1500, os.getppid(), gpu=1)
    driver.hold(3900, os.getppid(), gpu=2)
    with pytest.warns(UserWarning, match="left out.*GPU-full"):
        table = run_cases(lambda case: meet(3) or stay(), range(3), parallel=6, max_gpu_mb=1000)
    assert set(table.status) == {"completed"}
    assert (most_at_once("GPU-a"), most_at_once("GPU-b")) == (2, 1)


def test_a_gpu_is_never_promised_beyond_what_it_has(driver):
    driver.add_gpu("GPU-a", 4000)
    run_cases(lambda case: meet(2) or stay(), range(3), parallel=3, max_gpu_mb=1000)
    assert most_at_once() == 2


class Lingering(keras_tuner.HyperModel):
    def __init__(self, linger):
        super().__init__()
        self.linger = linger

    def build(self, hp):
        return classifier(keras.layers.Dense(32768, "relu"))

    def fit(self, hp, model, **kwargs):
        rows = hp["case"]
        linger = keras.callbacks.LambdaCallback(on_train_end=lambda logs: self.linger())
        return model.fit(*digits(rows), batch_size=rows, callbacks=[linger], verbose=0)


def test_small_models_share_a_gpu_that_has_room_for_only_one_budget(driver):
    driver.add_gpu("GPU-a", 3000)
    oracle = Scripted([8, 9], objective="loss")
    tuner = memtune.Tuner(oracle, Lingering(lambda: meet(2)), parallel=2, max_gpu_mb=2000)
    tuner.search(verbose=0)
    assert set(tuner.memory_table().status) == {"completed"}
    assert len(list(Path().glob("met-*"))) == 2


def test_large_models_wait_their_turn_and_that_is_not_held_against_their_time(driver):
    driver.add_gpu("GPU-a", 2100)
    oracle = Scripted([8, 1500, 1501], objective="loss")
    tuner = memtune.Tuner(oracle, Lingering(lambda: stay(2)), parallel=3, max_gpu_mb=1100)
    began = time.monotonic()
    tuner.search(verbose=0)
    table = tuner.memory_table()
    assert set(table.status) == {"completed"}
    assert table.seconds[1] + table.seconds[2] < time.monotonic() - began
    spans = sorted(
        tuple(map(float, line.split()[:2])) for line in Path("stays.txt").read_text().splitlines()
    )
    assert spans[-1][0] > spans[-2][1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parallel": 0}, 'parallel takes a whole number of at least 1, or "auto"'),
        ({"parallel": "all"}, 'or "auto"'),
        ({"parallel": True}, 'or "auto"'),
        ({"parallel": 2, "isolation": "inline"}, 'needs isolation="process"'),
        ({"predict": "no"}, "predict takes True or False"),
    ],
)
def test_a_bad_argument(options, message):
    with pytest.raises(ValueError, match=message):
        memtune.Tuner(build_small, **options)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "kind", [memtune.GridSearch, memtune.BayesianOptimization, memtune.OptunaSearch]
)
def test_every_algorithm_keeps_its_slots_full_and_takes_late_declarations(kind):
    def trial(hp):
        if len(list(Path().glob("met-*"))) < 3:
            meet(3)
        return float(hp["x"] + (hp.Int("late", 0, 1) if hp["x"] % 2 else 0))

    hp = keras_tuner.HyperParameters()
    hp.Int("x", 1, 6)
    tuner = scoring(trial, kind)(hyperparameters=hp, max_trials=8, seed=1, parallel=3)
    tuner.search(verbose=0)
    assert list(tuner.memory_table().status) == ["completed"] * 8


def test_quick_failures_between_slow_trials_are_not_consecutive():
    def trial(case):
        if case % 2:
            Path(f"failed-{case}").touch()
            raise ValueError
        wait_until(lambda: len(list(Path().glob("failed-*"))) == 3)
        return stay(0.5)

    assert list(run_cases(trial, range(6), parallel=4).status) == ["completed", "failed"] * 3


def test_a_slow_hook_does_not_time_another_trial_out():
    class Slow(type(tuner_for(stay))):
        def on_trial_end(self, trial):
            time.sleep(3 * (trial.hyperparameters["case"] == 0))
            super().on_trial_end(trial)

    tuner = Slow(Scripted([0, 0.7]), parallel=2, trial_timeout=2)
    tuner.search(verbose=0)
    assert list(tuner.memory_table().status) == ["completed"] * 2

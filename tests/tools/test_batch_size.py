"""`memtune.max_batch_size`, against real trials."""

import re
import time
from pathlib import Path

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers

import memtune
from memtune.core import clock
from memtune.meters.machine import Machine
from memtune.tools.size_search import find_largest
from tests.basics import jumping_clock
from tests.estimated import compiled, trial_peak, wide
from tests.support import MIB, only_on


def test_the_largest_batch_fits_a_trial_and_half_as_much_again_does_not():
    rows = memtune.max_batch_size(wide, max_ram_mb=300)
    x, y = np.ones((3 * rows, 4), np.float32), np.ones((3 * rows, 3), np.float32)
    assert 220 < trial_peak(wide, x, y, rows) < 300
    assert trial_peak(wide, x, y, rows * 3 // 2) > 300
    assert memtune.max_batch_size(wide, max_gpu_mb=300, training=False) > 1.5 * rows


def test_the_largest_batch_is_found_without_an_estimate():
    rows = memtune.max_batch_size(lambda: wide(run_eagerly=True), max_ram_mb=100)
    assert 32 < rows < 100 * MIB / (32768 * 4)


def test_when_no_batch_fits_the_error_says_what_is_too_large():
    def build():
        return compiled(keras.Input((8192,)), layers.Dense(8192))

    with pytest.raises(memtune.BudgetError, match=r"batch of one.*largest part is the weights"):
        memtune.max_batch_size(build, max_ram_mb=200)
    with pytest.raises(memtune.BudgetError, match=r"batch of one fits\. A batch of 1 is estimated"):
        memtune.max_batch_size(build, max_ram_mb=200, method="estimate")


def noting_runs(hangs_from=None):
    """Returns `wide`, which adds a line to the file "runs" for each real `fit`."""

    class Noting(keras.Sequential):
        def fit(self, *args, **kwargs):
            with open("runs", "a") as file:
                file.write("fit\n")
            if count_runs() == hangs_from:
                time.sleep(600)
            return super().fit(*args, **kwargs)

    def build():
        model = Noting([keras.Input((4,)), layers.Dense(32768, "relu"), layers.Dense(3)])
        model.compile("sgd", "mse")
        return model

    return build


def count_runs():
    return len(Path("runs").read_text().split()) if Path("runs").exists() else 0


def test_each_run_is_shown_and_few_are_at_full_size(capsys):
    rows = memtune.max_batch_size(noting_runs(), max_ram_mb=400)
    shown = capsys.readouterr()
    tried = [int(one) for one in re.findall(r"steps with a batch of (\d+)", shown.err)]
    assert len(tried) == count_runs()
    assert rows in tried
    assert tried[0] < rows / 8
    assert sum(tried) < 2.6 * rows
    assert re.search(rf"A batch of {rows} took 3\d\d MiB, and fits", shown.err)
    assert shown.out == ""


def test_the_estimate_alone_answers_without_a_step_or_a_word(capsys):
    rows = memtune.max_batch_size(noting_runs(), max_ram_mb=400, method="estimate", verbose=0)
    assert count_runs() == 0
    assert "max_batch_size" not in capsys.readouterr().err
    assert 0.88 * 400 < memtune.estimate(wide, batch_size=rows).peak_mb <= 0.94 * 400


@only_on("tensorflow")
def test_the_estimate_alone_refuses_a_model_that_has_none():
    with pytest.raises(memtune.MemtuneError, match=r'runs eagerly.*Leave method="estimate" out'):
        memtune.max_batch_size(lambda: wide(run_eagerly=True), max_ram_mb=100, method="estimate")


def test_a_budget_beyond_the_machine_does_not_give_a_batch_beyond_it():
    rows = memtune.max_batch_size(wide, max_ram_mb="20TB", method="estimate")
    assert 0 < rows * 32768 * 4 < Machine().total_bytes


def test_a_search_that_is_out_of_time_cuts_its_run_and_returns_the_best_so_far(monkeypatch, capsys):
    monkeypatch.setattr(clock, "time", jumping_clock(3599.5, when=lambda: count_runs() >= 2))
    with pytest.warns(UserWarning, match="search_timeout of 3600 s.*a larger one may") as caught:
        rows = memtune.max_batch_size(noting_runs(3), max_ram_mb=400, search_timeout="1h")
    *_, best, cut = map(int, re.findall(r"with a batch of (\d+)", capsys.readouterr().err))
    assert rows == best < cut
    assert caught[-1].filename == __file__


def test_a_search_that_is_out_of_time_before_any_answer_says_so():
    with pytest.raises(TimeoutError, match=r'before any batch was known.*method="estimate"'):
        memtune.max_batch_size(noting_runs(1), max_ram_mb=400, search_timeout=1)


@given(st.integers(0, 10**6), st.integers(1, 10**6), st.sampled_from([0.5, 0.9, 1]))
def test_a_trusted_slope_still_finds_the_largest_size(largest, guess, error):
    tries = []

    def share_taken(size):
        tries.append(size)
        return 0.5 + 0.5 * size / max(0.5, largest) if size <= 1.07 * largest else None

    found = find_largest(share_taken, guess, error * 0.5 / max(1, largest), trusts_slope=True)
    assert largest / 1.04 - 1 <= found <= largest
    assert found == 0 or found in tries
    assert len(tries) <= 32


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "guess"}, 'method takes "run" or "estimate"'),
        ({"verbose": "no"}, "verbose takes 0 for silence"),
        ({"search_timeout": "soon"}, "search_timeout takes"),
        ({"gpus": [0]}, "gpus names 0"),
    ],
)
def test_a_bad_argument_is_refused_by_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        memtune.max_batch_size(wide, **arguments)

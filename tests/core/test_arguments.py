import datetime
import os

import hypothesis.strategies as st
import keras_tuner
import numpy as np
import pandas as pd
import pytest
from hypothesis import given

import memtune
from memtune.core.arguments import parse_choice, parse_count, parse_milliseconds, parse_seconds
from memtune.core.units import parse_size
from tests.support import MIB, build_small, run_cases, scoring


@pytest.mark.parametrize(
    ("written", "mib"),
    [
        (4096, 4096),
        (1536.5, 1536.5),
        (np.int64(4096), 4096),
        (np.float32(4096), 4096),
        ("4GB", 4096),
        ("4gb", 4096),
        ("4 G", 4096),
        (" 4096 ", 4096),
        ("1.5 GiB", 1536),
        (".5g", 512),
        ("512MB", 512),
        ("25%", 2048),
        ("100 %", 8192),
    ],
)
def test_a_budget_is_read_however_it_is_written(written, mib):
    assert parse_size("max_gpu_mb", written).bytes_of(8192 * MIB) == mib * MIB


@pytest.mark.filterwarnings("ignore:.*more memory than any machine")
@given(st.text("0123456789.%eE+- gGbBiMn", max_size=8) | st.floats() | st.integers(-9, 10**400))
def test_any_budget_is_either_positive_or_refused_by_name(written):
    try:
        outcome = parse_size("max_ram_mb", written).bytes_of(2**40) > 0
    except memtune.MemtuneError as error:
        outcome = "max_ram_mb" in str(error)
    assert outcome


@pytest.mark.parametrize(
    ("written", "remedy"),
    [
        (2 * 1024**3, "If you meant bytes, write max_ram_mb=2048"),
        ("2147483648", "If you meant bytes, write max_ram_mb=2048"),
        (2**63, "Give it in MiB"),
        (1e308, "Give it in MiB"),
    ],
)
def test_a_huge_budget_limits_nothing_and_is_warned_of(written, remedy):
    with pytest.warns(UserWarning, match=f"{remedy}.* For no limit, leave max_ram_mb out"):
        table = run_cases(float, max_ram_mb=written)
    assert list(table.status) == ["completed"]


@pytest.mark.filterwarnings("error")
def test_the_budget_of_a_large_machine_is_taken_without_a_word():
    assert parse_size("max_ram_mb", "24TB").bytes_of(0) == 24 * 2**40


@pytest.mark.parametrize(
    ("written", "seconds"),
    [
        (0.5, 0.5),
        (np.int64(90), 90),
        (" 90 ", 90),
        ("45s", 45),
        ("90m", 5400),
        ("8H", 28800),
        ("1.5 hours", 5400),
        ("1h30m", 5400),
        ("2 days 1 min", 172860),
        (datetime.timedelta(minutes=2), 120),
        (np.timedelta64(90, "m"), 5400),
        (np.timedelta64(1500, "ns"), 1.5e-6),
        (np.array(np.timedelta64(2, "D")), 172800),
        (pd.Timedelta("90min"), 5400),
        ("1:30:00", 5400),
        (" 00:00:07.5 ", 7.5),
        ("1 day, 2:00:00", 93600),
        (str(pd.Timedelta("26h")), 93600),
        ("1-02:00:00", 93600),
        ("1 hour and 30 minutes", 5400),
        ("500ms", 0.5),
    ],
)
def test_a_time_is_read_however_it_is_written(written, seconds):
    assert parse_seconds("timeout", written) == seconds


@pytest.mark.parametrize(
    "written",
    [
        0,
        -1,
        True,
        np.nan,
        np.inf,
        10**400,
        "",
        "m",
        "0m",
        "-5m",
        "1h30",
        "inf",
        [5],
        "1:75:00",
        pd.NaT,
        np.timedelta64("NaT", "s"),
        np.timedelta64(1, "M"),
        np.timedelta64(-1, "s"),
        "0:00:00",
        "-1:30:00",
        "1:2:3:4",
        np.datetime64("2026-01-01"),
        "1" * 10**6 + "x",
    ],
    ids=lambda written: repr(written)[:8],
)
def test_a_time_that_is_none_is_refused_by_name(written):
    with pytest.raises(memtune.MemtuneError, match=r'timeout takes .*seconds.*"90m"'):
        parse_seconds("timeout", written)


def test_a_time_that_could_mean_two_things_is_refused_with_both():
    with pytest.raises(memtune.MemtuneError, match='Write "1h 30m" or "1m 30s"'):
        parse_seconds("timeout", "1:30")


@pytest.mark.parametrize(
    "written", [20, "20", "20 MS", "0.02s", np.timedelta64(20, "ms"), pd.Timedelta("20ms")]
)
def test_a_latency_is_read_however_it_is_written(written):
    assert parse_milliseconds("max_latency_ms", written) == 20


@pytest.mark.parametrize("parse", [parse_size, parse_count])
def test_a_time_is_no_size_and_no_count(parse):
    with pytest.raises(memtune.MemtuneError, match="name takes"):
        parse("name", np.timedelta64(5, "s"))


def test_a_huge_time_limits_nothing_and_is_warned_of():
    with pytest.warns(UserWarning, match="leave trial_timeout out for no limit"):
        assert list(run_cases(float, trial_timeout=1e308).status) == ["completed"]


def test_a_choice_may_have_capitals_and_spaces():
    assert parse_choice("device", " GPU ", ("cpu", "gpu")) == "gpu"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_gpu_mb": -1}, "max_gpu_mb takes a positive number of MiB"),
        ({"max_gpu_mb": 0}, "max_gpu_mb takes"),
        ({"max_gpu_mb": True}, "max_gpu_mb takes"),
        ({"max_gpu_mb": float("nan")}, "max_gpu_mb takes"),
        ({"max_gpu_mb": "4 gigs"}, "max_gpu_mb takes .*\"4GB\".*'4 gigs'"),
        ({"max_gpu_mb": "120%"}, 'up to "100%"'),
        ({"max_gpu_mb": 0.46}, 'max_gpu_mb="46%"'),
        ({"max_ram_mb": float("inf")}, "max_ram_mb takes"),
        ({"allocation": "grow"}, 'allocation takes "growth" or "reserve"'),
        ({"allocation": "reserve"}, "Set max_gpu_mb"),
        ({"allocation": "reserve", "max_gpu_mb": 9, "isolation": "inline"}, 'needs isolation="pro'),
        ({"isolation": "proces"}, 'isolation takes "process" or "inline"'),
        ({"gpus": 1}, r"gpus takes a list .* such as \[0\]"),
        ({"gpus": "0,1"}, "gpus takes a list"),
        ({"gpus": [0]}, "gpus names 0, .* visible: none"),
        ({"trial_timeout": 0}, "trial_timeout takes a positive number of seconds"),
        ({"max_consecutive_pruned_trials": 0}, "max_consecutive_pruned_trials takes a whole"),
        ({"objective": keras_tuner.Objective("peak_ram_mb", "max")}, 'can only be "min"'),
        ({"directory": "gs://bucket/searches"}, "directory takes a local path"),
        ({"timeout": 60}, "Did you mean search_timeout or trial_timeout"),
        ({"early_stop": True}, "Did you mean stop_early"),
        ({"max_gpu": 4096}, "argument max_gpu. Did you mean max_gpu_mb"),
    ],
)
def test_a_bad_argument_is_refused_before_the_disk_is_touched(arguments, message, tmp_path):
    precious = tmp_path / "untitled_project" / "oracle.json"
    precious.parent.mkdir()
    precious.write_text("kept")
    with pytest.raises(ValueError, match=message):
        memtune.Tuner(build_small, **{"objective": "loss", "overwrite": True, **arguments})
    assert precious.read_text() == "kept"
    assert os.listdir(tmp_path) == ["untitled_project"]
    assert os.listdir(precious.parent) == ["oracle.json"]


@pytest.mark.parametrize("name", ["Tuner", "RandomSearch"])
def test_random_search_arguments_keep_their_positions(name):
    tuner = scoring(float, getattr(memtune, name))(
        None, "val_accuracy", 7, 3, None, True, True, 2, 5
    )
    oracle = tuner.oracle
    assert isinstance(tuner, keras_tuner.Tuner)
    assert isinstance(oracle, memtune.Oracle)
    assert isinstance(oracle, keras_tuner.oracles.RandomSearchOracle)
    assert oracle.objective == keras_tuner.Objective("val_accuracy", "max")
    assert (oracle.max_trials, oracle.seed) == (7, 3)
    assert (oracle.max_retries_per_trial, oracle.max_consecutive_failed_trials) == (2, 5)


def test_with_an_oracle_the_arguments_are_those_of_the_plain_tuner():
    oracle = keras_tuner.oracles.RandomSearchOracle("loss")
    tuner = scoring(float)(oracle, None, 1000, "adam")
    assert tuner.oracle is oracle
    assert (tuner.max_model_size, tuner.optimizer) == (1000, "adam")

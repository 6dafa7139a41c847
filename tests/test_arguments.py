import os

import hypothesis.strategies as st
import keras_tuner
import numpy as np
import pytest
from hypothesis import given

import memtune
from memtune.budget import parse_size
from tests.support import MIB, build_small, scoring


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


@given(st.text("0123456789.%eE+- gGbBiMn", max_size=8) | st.floats() | st.integers(-9, 10**400))
def test_any_budget_is_either_positive_or_refused_by_name(written):
    try:
        outcome = parse_size("max_ram_mb", written).bytes_of(2**40) > 0
    except memtune.MemtuneError as error:
        outcome = "max_ram_mb" in str(error)
    assert outcome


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

"""A trial works on copies: they are up to date, and what it does to them comes back or is named."""

import collections
import contextlib
import functools
import importlib
import itertools
import json
import math
import os
import random
import signal
import sys
import threading
import types
import warnings
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import sklearn

import memtune
from tests.support import (
    Scripted,
    build_small,
    digits,
    needs,
    observe,
    only_on,
    run_cases,
    tuner_for,
)


def as_number(tensor):
    return float(keras.ops.convert_to_numpy(tensor).ravel()[0])


def from_torch():
    import torch

    generator = torch.Generator().manual_seed(0)
    return lambda: torch.rand(1, generator=generator).item()


def from_tensorflow():
    import tensorflow as tf

    generator = tf.random.Generator.from_seed(0)
    return lambda: float(generator.uniform(()))


def from_keras():
    generator = keras.random.SeedGenerator(0)
    return lambda: as_number(keras.random.uniform((1,), seed=generator))


def from_augmentation():
    layer = keras.layers.RandomBrightness(0.4, value_range=(0, 1), seed=0)
    return lambda: as_number(layer(np.full((1, 2, 2, 3), 0.5), training=True))


def from_noise():
    layer = keras.layers.GaussianNoise(1.0, seed=0)
    return lambda: as_number(layer(np.zeros((1, 1)), training=True))


def from_children():
    generator = np.random.default_rng(0)
    return lambda: generator.spawn(1)[0].random()


def from_bits():
    bits = np.random.Philox(0)
    return lambda: np.random.Generator(bits).random()


DRAWS = [
    lambda: np.random.default_rng(0).random,
    lambda: np.random.RandomState(0).rand,
    lambda: random.Random(0).random,
    from_children,
    from_bits,
    from_keras,
    from_augmentation,
]


@pytest.mark.parametrize(
    "kinds",
    [
        pytest.param([*DRAWS, from_noise], id="any backend"),
        pytest.param([from_tensorflow], marks=only_on("tensorflow"), id="tensorflow"),
        pytest.param([from_torch], marks=needs("torch"), id="torch"),
    ],
)
def test_a_generator_goes_on_through_trials_and_calls_as_in_one_process(kinds):
    draws, alone = ([make() for make in kinds] for _ in range(2))

    def draw_all():
        with open("drawn.txt", "a") as file:
            print(*(draw() for draw in draws), file=file)
        return 0.0

    draw_all()
    with warnings.catch_warnings(action="error", category=UserWarning):
        run_cases(lambda _: draw_all(), [0, 1])
        memtune.run_isolated(draw_all)
    draw_all()
    assert np.loadtxt("drawn.txt", ndmin=2).tolist() == [[one() for one in alone] for _ in range(5)]


def test_a_trial_after_a_killed_one_gets_other_numbers_and_repeatably():
    def search():
        draws = [make() for make in DRAWS]

        def trial(dies):
            with open("drawn.txt", "a") as file:
                print(*(draw() for draw in draws), file=file)
            if dies:
                os.kill(os.getpid(), signal.SIGKILL)
            return 0.0

        Path("drawn.txt").unlink(missing_ok=True)
        run_cases(trial, [1, 1, 0], overwrite=True)
        return np.loadtxt("drawn.txt")

    drawn = search()
    assert [len(set(column)) for column in drawn.T] == [3] * 7
    np.testing.assert_array_equal(search(), drawn)


def test_parallel_trials_get_streams_of_their_own_whatever_their_number():
    def search(generator, parallel):
        table = run_cases(lambda _: generator.random(), range(3), parallel=parallel, overwrite=True)
        return list(table.score)

    generator = np.random.default_rng(0)
    first, second = search(generator, 2), search(generator, 2)
    assert len({*first, *second}) == 6
    assert search(np.random.default_rng(0), 3) == first


def test_a_generator_that_no_trial_draws_from_is_left_as_it_was():
    generator = np.random.default_rng(0)
    for parallel in (1, 2):
        run_cases(lambda _: float(generator is None), [0, 1], parallel=parallel, overwrite=True)
    assert generator.random() == np.random.default_rng(0).random()


def test_the_runs_of_min_budget_all_start_alike():
    generator = np.random.default_rng(0)

    def note():
        with open("drawn.txt", "a") as file:
            print(generator.random(), file=file)

    memtune.min_budget(note)
    drawn = np.loadtxt("drawn.txt")
    assert len(drawn) > 1
    assert set(drawn) == {generator.random()} == {np.random.default_rng(0).random()}


def test_a_name_for_a_librarys_own_generator_is_the_trials_own():
    python, numpy, frozen = random.random, np.random.rand, scipy.stats.uniform()

    def twice():
        drawn = []
        for _ in range(2):
            random.seed(1)
            np.random.seed(1)
            drawn.append((python(), numpy(), frozen.rvs()))
        return drawn

    first, second = observe(twice)
    assert first == second


def change_between_trials(change, read, **options):
    tuner = tuner_for(lambda _: read(), [0, 1], **options)
    type(tuner).on_trial_begin = lambda self, trial: change()
    tuner.search(verbose=0)
    return list(tuner.memory_table().score)


@pytest.mark.parametrize("parallel", [1, 2])
def test_one_changed_element_reaches_the_next_trial(parallel):
    x, wide = np.zeros(4_000_000, np.float32), np.zeros((100_000, 8))
    column, frame = wide[:, 3], pd.DataFrame({"a": np.zeros(100_000)})

    def change():
        x[12345] += 1
        wide[12345, 3] += 10
        frame.iloc[12345, 0] += 100

    def read():
        return float(x.sum() + column.sum() + frame.a.sum())

    tuner = tuner_for(lambda _: read(), [0, 1], parallel=parallel)
    type(tuner).on_trial_end = lambda self, trial: (
        change(),
        memtune.Tuner.on_trial_end(self, trial),
    )
    tuner.oracle.cases += [2]
    tuner.search(verbose=0)
    scores = list(tuner.memory_table().score)
    assert scores == [0, 111, 222] if parallel == 1 else scores[0] == 0 < scores[2]


@pytest.mark.parametrize("guarded", [False, True])
def test_one_changed_weight_reaches_the_next_trial(guarded):
    class Guarded(keras.layers.Dense):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.lock = threading.Lock() if guarded else None

    layer = Guarded(1000, kernel_initializer="zeros")
    layer.build((None, 100))

    def change():
        kernel = layer.kernel.numpy().copy()
        kernel[12, 346] += 1
        layer.kernel.assign(kernel)

    assert change_between_trials(change, lambda: float(layer.kernel.numpy().sum())) == [1, 2]


@only_on("tensorflow")
def test_a_changed_table_and_a_datasets_variable_reach_the_next_trial():
    import tensorflow as tf

    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)
    key, scale = tf.constant("a"), tf.Variable(0, dtype=tf.int64)
    dataset = tf.data.Dataset.range(1, 2).map(lambda one: one * scale).batch(1)

    def change():
        table.insert(key, table.lookup(key) + 1)
        scale.assign_add(10)

    def read():
        return float(table.lookup(key) + next(iter(dataset))[0])

    assert change_between_trials(change, read) == [11, 22]


@needs("torch")
def test_a_tensor_that_is_changed_behind_pytorchs_back_reaches_the_next_trial():
    import torch

    tensor = torch.zeros(100_000)
    assert change_between_trials(lambda: tensor.data[7].add_(1), lambda: tensor.sum().item()) == [
        1,
        2,
    ]


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    names = []
    # The path is absolute because the shared fork server imports libraries in its own folder.
    header = f"open({str(tmp_path / 'imports.txt')!r}, 'a').write('x')\n"

    def write(name, source):
        Path(f"{name}.py").write_text(header + source)
        names.append(name)
        return importlib.import_module(name)

    monkeypatch.syspath_prepend(tmp_path)
    yield write
    for name in names:
        del sys.modules[name]


def test_a_module_that_a_trial_imports_by_name_is_as_the_caller_left_it(write_module):
    cfg = write_module("cfg", "import random\nLR = 1\nrng = random.Random(0)\nclass A: pass")
    cfg.LR, cfg.ADDED = 2, 3
    Path("late.py").write_text("from cfg import *\nTWICE = 2 * LR")

    def look():
        found = importlib.import_module("cfg")
        return found.LR, vars(found)["ADDED"], __import__("late").TWICE, found.rng.random()

    expected = random.Random(0)
    assert [observe(look), observe(look)] == [(2, 3, 4, expected.random()) for _ in range(2)]
    assert Path("imports.txt").read_text() == "x"


def test_a_module_that_was_sent_in_part_gets_the_rest_from_the_caller(write_module):
    cfg = write_module("cfg", "LR = N = 1\nclass A: pass\ndef step():\n global N; N += 1; return A")
    cfg.LR, cfg.made = 2, cfg.A()
    cfg.count = eval("lambda: N", vars(cfg))
    step = cfg.step

    def look():
        kind, found = step(), importlib.import_module("cfg")
        return found.LR, found.count(), type(found.made) is kind, hasattr(found, "absent")

    assert (observe(look), cfg.N) == ((2, 2, True, False), 2)
    assert Path("imports.txt").read_text() == "x"


def test_a_module_that_cannot_be_sent_is_imported_afresh_and_given_its_data(write_module):
    source = "import random, threading\nLR = 1\nLOCK = threading.Lock()\nROW = random.random()"
    cfg = write_module("cfg", source)
    cfg.LR = 2

    def trial(_):
        found = importlib.import_module("cfg")
        found.LR += 1
        return found.ROW

    with pytest.warns(UserWarning, match=r"cfg.LOCK, a lock, .* imports cfg afresh"):
        assert list(run_cases(trial, [0, 1]).score) == [cfg.ROW] * 2
    assert cfg.LR == 4


def test_a_library_that_is_installed_in_any_folder_is_imported(write_module):
    Path("library-1.0.dist-info").mkdir()
    Path("library-1.0.dist-info/RECORD").write_text("library.py,,\n")
    library = write_module("library", "import os\nPID = os.getpid()")
    own = write_module("beside", "import os\nPID = os.getpid()")
    is_callers = observe(lambda pid: [pid == one.PID for one in (library, own)], os.getpid())
    assert is_callers == [False, True]


def test_the_settings_of_numpy_and_scikit_learn_go_in():
    def look():
        with pytest.raises(FloatingPointError):
            np.ones(1) / 0
        return __import__("sklearn").get_config()["transform_output"]

    with np.errstate(divide="raise"), sklearn.config_context(transform_output="pandas"):
        assert observe(look) == "pandas"


def test_a_library_that_was_given_the_users_functions_has_them_in_a_trial(monkeypatch):
    call = keras.layers.Identity.call
    monkeypatch.setattr(keras.layers.Identity, "call", lambda self, x: 3 * call(self, x))
    monkeypatch.setattr(math, "gamma", functools.partial(lambda x, y: x + y, 40))

    def look():
        return as_number(keras.layers.Identity()(np.ones(1))), math.gamma(2)

    assert observe(look) == (3, 42)
    monkeypatch.undo()
    assert observe(look) == (1, 1)


def test_a_patch_that_cannot_be_sent_is_refused_if_the_trial_uses_its_library():
    lock = threading.Lock()
    with mock.patch.object(json, "load", functools.partial(lambda file: lock)):
        with pytest.raises(memtune.MemtuneError, match=r"patch of json\.load, .*lock"):
            memtune.run_isolated(lambda: json.load.__name__)
        with pytest.warns(UserWarning, match=r"json\.load has been replaced, and .*lock"):
            assert memtune.run_isolated(int).value == 0


LOSSES, BEST, PREDICTIONS = [], None, np.zeros(100_000)
NOTES = types.SimpleNamespace(by_name=collections.defaultdict(list))
COUNTER = itertools.count()


class Noting(keras.callbacks.Callback):
    shared = []  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.own = []

    def on_epoch_end(self, epoch, logs=None):
        self.own.append(epoch)
        self.shared.append(epoch)


@contextlib.contextmanager
def named_as_changed():
    names = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield names
    for text in (str(one.message) for one in caught if one.category is UserWarning):
        listed = text.removeprefix("Your code changed ").partition(" in a separate process")[0]
        names += [name.rpartition("test_copies.")[2].split()[0] for name in listed.split(", ")]
    names.sort()


def test_each_kind_of_variable_that_a_parallel_trial_changes_is_named_once():
    calls, callback = 0, Noting()

    def trial(case, results):
        global BEST
        nonlocal calls
        calls, BEST, PREDICTIONS[12345] = calls + 1, build_small, 1
        LOSSES.append(keras.Sequential())
        NOTES.by_name["a"].append(next(COUNTER))
        callback.on_epoch_end(0)
        results["a"] = 1
        return 0.0

    with named_as_changed() as names:
        tuner_for(trial, [0, 1], parallel=2).search(results={}, verbose=0)
    assert names == [
        *("BEST", "COUNTER", "LOSSES", "NOTES.by_name", "Noting.shared", "PREDICTIONS"),
        *("callback.own", "calls", "kwargs['results']"),
    ]


def test_a_trial_that_only_uses_what_it_is_given_is_not_warned_of():
    x, y = digits(4096)
    frame, base = pd.DataFrame(x), keras.Sequential([keras.Input((8,)), keras.layers.Dense(2)])
    stop, sizes = keras.callbacks.EarlyStopping("loss"), {"batch": {2048}, "path": Path("a/b")}

    def trial(_, labels):
        base.compile("sgd", "mse")
        rows = frame[frame[0] >= 0].to_numpy() + x
        base.fit(rows, labels, batch_size=min(sizes["batch"]), callbacks=[stop], verbose=0)
        return float(len(str(sizes["path"])))

    with named_as_changed() as names:
        tuner_for(trial).search(pd.Series(y), verbose=0)
    assert names == []


@pytest.mark.parametrize("parallel", [1, 2])
def test_an_attribute_comes_back_whole_or_is_named(parallel):
    class Keeping(memtune.Tuner):
        def run_trial(self, trial, **kwargs):
            self.predictions[12345] += 1
            self.losses.append(1)
            return float(len(LOSSES))

    tuner = Keeping(Scripted([0, 1]), parallel=parallel)
    tuner.predictions, tuner.losses = np.zeros(1_000_000), LOSSES
    try:
        with named_as_changed() as names:
            tuner.search(verbose=0)
        back = tuner.predictions.sum(), len(LOSSES)
    finally:
        LOSSES.clear()
    lost = ["tuner.losses", "tuner.predictions"]
    assert (back, names) == (((2, 2), []) if parallel == 1 else ((0, 0), lost))


def test_run_isolated_names_a_change_too():
    with pytest.warns(UserWarning, match=r"changed args\[0\] in .* Return what you need"):
        memtune.run_isolated(lambda results: results.append(1), [])


class Wrapper:
    """Like the stream of a progress bar, it asks what it wraps before it has that."""

    def __init__(self, wrapped):
        self.wrapped = wrapped

    def __getattr__(self, name):
        return getattr(self.wrapped, name)

    def __reduce_ex__(self, protocol):
        return object.__new__, (Wrapper,), vars(self)


class Connection:
    def __reduce__(self):
        return open, ("absent.txt",)


@pytest.mark.parametrize(
    ("culprit", "cause"),
    [(Wrapper([]), "Wrapper, .*RecursionError"), (Connection(), "Connection, .*FileNotFound")],
    ids=["state", "call"],
)
def test_what_cannot_be_loaded_is_named(culprit, cause):
    callback = keras.callbacks.Callback()
    callback.bar = types.SimpleNamespace(before=[1], stream=culprit, after=[2])
    tuner = tuner_for(lambda _, callbacks: 0.0)
    with pytest.raises(memtune.MemtuneError) as raised:
        tuner.search(callbacks=[callback], verbose=0)
    assert raised.match(rf"kwargs\['callbacks'\]\[0\].bar.stream, a {cause}")
    assert raised.match("cannot be loaded in a trial.*create it in the fit method of a HyperModel")
    with pytest.raises(memtune.MemtuneError, match=r'cannot be loaded.*isolation="inline"'):
        tuner_for(lambda _, data: 0.0, overwrite=True).search(data=culprit, verbose=0)


def test_running_out_of_memory_while_loading_prunes_the_trial():
    class Huge:
        def __reduce__(self):
            return bytearray, (2**50,)

    tuner = tuner_for(lambda _, huge: 0.0)
    with pytest.raises(memtune.BudgetError):
        tuner.search(Huge(), verbose=0)
    assert list(tuner.memory_table().reason) == ["out_of_memory"]

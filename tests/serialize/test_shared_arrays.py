import os

import hypothesis.strategies as st
import numpy as np
import psutil
import pytest
from hypothesis import given

from memtune.serialize import shared_arrays
from tests.support import MIB, observe, touch, tuner_for


def shared_bytes():
    """The size of memtune's nameless files in this process."""
    paths = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
    ours = [path for path in paths if "memtune-arrays" in os.path.realpath(path)]
    return sum(os.stat(path).st_blocks * 512 for path in ours)


def test_passed_and_captured_arrays_are_shared_once_and_not_charged_to_trials(start_method):
    passed, captured = touch(200), touch(100)
    sizes = []

    def trial(_, whole, halves):
        return float(whole.sum() + captured.sum() + sum(half.sum() for half in halves))

    tuner = tuner_for(trial, [0, 1], max_ram_mb=40)
    type(tuner).on_trial_begin = lambda self, trial: sizes.append(shared_bytes())
    tuner.search(passed, np.split(passed, 2), verbose=0)

    assert list(tuner.memory_table().score) == [500 * MIB] * 2
    assert sizes == [300 * MIB] * 2
    assert shared_bytes() == 0


def test_a_trial_may_change_an_array_without_anyone_else_seeing_it():
    def trial(_, x):
        x += 1
        return float(x.max())

    x = touch(50)
    tuner = tuner_for(trial, [0, 1])
    tuner.search(x, verbose=0)
    table = tuner.memory_table()
    assert list(table.score) == [2, 2]
    assert table.peak_ram_mb.min() >= 50
    assert x.max() == 1


def test_a_change_that_the_caller_makes_between_trials_reaches_the_next():
    x = touch(1)
    tuner = tuner_for(lambda _, x: float(x.min()), [0, 1])
    type(tuner).on_trial_begin = lambda self, trial: x.__iadd__(1)
    tuner.search(x, verbose=0)
    assert list(tuner.memory_table().score) == [2, 3]


def test_arrays_that_the_caller_has_replaced_are_let_go():
    sizes = []

    def replace(self, trial):
        self.fold = touch(80)
        sizes.append(shared_bytes())

    tuner = tuner_for(float, range(5))
    type(tuner).on_trial_begin = replace
    tuner.search(verbose=0)
    assert max(sizes) <= 160 * MIB


def test_a_memory_map_is_opened_again_rather_than_copied():
    np.save("x.npy", np.arange(4_000_000).reshape(-1, 4))
    view = np.load("x.npy", mmap_mode="r")[1000::2, 1:]

    def look(x):
        return int(x.sum()), [one.path for one in psutil.Process().memory_maps()]

    total, mapped = observe(look, view)
    assert total == view.sum()
    assert os.path.abspath("x.npy") in mapped
    assert not any("memtune-arrays" in path for path in mapped)


def test_a_memory_map_whose_file_is_gone_or_differs_is_copied():
    np.save("changed.npy", touch(1))
    np.save("gone.npy", touch(1))
    changed, gone = np.load("changed.npy", mmap_mode="c"), np.load("gone.npy", mmap_mode="r")
    changed += 1
    os.remove("gone.npy")
    assert observe(lambda a, b: (a.min(), b.min()), changed, gone) == (2, 1)


slices = st.builds(
    slice,
    st.none() | st.integers(0, 9),
    st.none() | st.integers(-9, -1),
    st.sampled_from([1, 2, 7]),
) | st.just(slice(None, None, -1))


@given(
    st.sampled_from(["f4", "i8", "M8[s]", "U3", "?", "f2,i4"]),
    st.lists(st.tuples(st.tuples(slices, slices, slices), st.permutations([0, 1, 2])), max_size=3),
)
def test_any_views_of_an_array_arrive_equal(dtype, recipes):
    base = (np.arange(40**3) % 251).reshape(40, 40, 40).astype(dtype)
    views = [base[index].transpose(axes) for index, axes in recipes]
    views += [
        np.broadcast_to(base[3], (5, 40, 40)),
        np.lib.stride_tricks.sliding_window_view(base, 3, 0),
    ]
    arrays = shared_arrays.SharedArrays()
    reductions = [arrays.reduce(view) for view in views]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shared_arrays, "_mapping", None)
        shared_arrays.attach(arrays.fileno(), arrays.size_bytes)
        for view, (rebuild, arguments) in zip(views, reductions, strict=True):
            np.testing.assert_array_equal(rebuild(*arguments), view, strict=True)
    arrays.close()

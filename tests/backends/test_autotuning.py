"""A peak leaves autotuning's scratch memory out. Keras is real, and the allocator is scripted."""

import os
import types
from pathlib import Path

import keras
import numpy as np
import pytest

from memtune import backends
from memtune.backends import autotuning
from memtune.meters.nesting import GpuUse
from tests.support import MIB, only_on


class Allocator:
    def __init__(self):
        self.can_reset_peaks = backends.current().can_reset_peaks
        self.current = self.peak = 10 * MIB

    def borrow(self, mib):
        self.peak = max(self.peak, self.current + mib * MIB)

    def gpu_use(self):
        return [GpuUse(self.current, self.peak)]

    def reset_gpu_peaks(self):
        if self.can_reset_peaks:
            self.peak = self.current


def borrowing_model(allocator, takes):
    """Its steps borrow those amounts in turn, as they run."""
    import tensorflow as tf

    amounts = iter(takes)

    class Borrowing(keras.layers.Layer):
        def call(self, x):
            # Without the input, older Keras would also run it in the step that finds no more data.
            tf.py_function(lambda _: allocator.borrow(next(amounts)), [x], [])
            return x

        def compute_output_shape(self, shape):
            return shape

    model = keras.Sequential([keras.Input((None, 1)), Borrowing(), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def fit(model, steps, **options):
    x = np.ones((steps, 2, 1))
    model.fit(x, x, batch_size=1, verbose=0, **options)


def peak_of(takes, train):
    from memtune.backends.tensorflow.autotuning import StepPeaks

    allocator = Allocator()
    with StepPeaks(allocator, None).following_steps() as peaks:
        train(borrowing_model(allocator, takes))
    return peaks.at_least()[0] / MIB - 10


@only_on("tensorflow")
@pytest.mark.parametrize(
    ("takes", "steps", "options", "expected"),
    [
        ([500, 20, 30, 400], 4, {}, 30),
        ([500, 400], 2, {}, 500),  # No other step has stood in for these.
        ([500, 400, 20, 30], 2, {"epochs": 2}, 30),
        ([500, 20, 20, 300, 20, 20, 20, 40], 4, {"epochs": 2, "validation_split": 0.25}, 40),
        ([500, 20, 20, 300], 4, {"validation_split": 0.25}, 300),
    ],
)
def test_a_step_that_may_autotune_is_left_out_once_others_stand_in_for_it(
    takes, steps, options, expected
):
    assert peak_of(takes, lambda model: fit(model, steps, **options)) == expected


@only_on("tensorflow")
@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ((1, 2, 1), {"steps_per_epoch": 4}, 20),
        ((None, 2, 1), {"steps_per_epoch": 4}, 500),
        ((1, None, 1), {"steps_per_epoch": 4}, 500),
        ((None, None, 1), {"steps_per_epoch": 3, "epochs": 2}, 500),
        ((None, None, 1), {"epochs": 2}, 20),
    ],
)
def test_a_first_batch_that_may_have_been_the_largest_counts(shape, options, expected):
    import tensorflow as tf

    batches = [(np.ones((1, 2, 1)),) * 2] * 6
    data = tf.data.Dataset.from_generator(
        lambda: iter(batches), output_signature=(tf.TensorSpec(shape),) * 2
    )
    takes = [500, *[20] * 11]
    peak = peak_of(takes, lambda model: model.fit(data, shuffle=False, verbose=0, **options))
    assert peak == expected


@only_on("tensorflow")
def test_every_step_of_a_custom_loop_counts():
    def train(model):
        callbacks, x = keras.callbacks.CallbackList([]), np.ones((1, 2, 1))
        for step in range(4):
            callbacks.on_train_batch_begin(step)
            model.train_on_batch(x, x)
            callbacks.on_train_batch_end(step)

    assert peak_of([500, 20, 20, 20], train) == 500


@only_on("tensorflow")
@pytest.mark.parametrize("hook", ["on_train_begin", "on_train_batch_begin", "on_epoch_end"])
def test_what_is_taken_beside_the_steps_counts(hook):
    from memtune.backends.tensorflow.autotuning import StepPeaks

    allocator, amounts = Allocator(), iter([70])
    callback = keras.callbacks.LambdaCallback(
        **{hook: lambda *_, **__: allocator.borrow(next(amounts, 0))}
    )
    with StepPeaks(allocator, None).following_steps() as peaks:
        fit(borrowing_model(allocator, [500, 20, 20]), 3, callbacks=[callback])
    assert peaks.at_least() == (80 * MIB,)


@only_on("tensorflow")
def test_trials_share_only_matrix_products_and_only_for_a_step_that_is_left_out(tmp_path):
    from memtune.backends.tensorflow.autotuning import SharedResults, StepPeaks

    def trial(steps, results):
        """Returns the files that XLA would find in each step. In the first, it writes some."""
        os.environ.pop("XLA_FLAGS", None)
        allocator, shared, seen = Allocator(), SharedResults(str(tmp_path)), []
        folder = Path(os.environ["XLA_FLAGS"].partition("autotune_cache_dir=")[2].strip("'"))

        def compile_step(_):
            seen.append(sorted(one.stem for one in folder.iterdir()))
            while results:
                name, text = results.popitem()
                (folder / f"{name}.textproto").write_text(text)

        model = borrowing_model(types.SimpleNamespace(borrow=compile_step), range(steps))
        with StepPeaks(allocator, shared).following_steps():
            fit(model, steps)
        return seen

    trial(3, {"product": "triton {\n}\n", "convolution": "algorithm {\n}\n"})
    assert trial(3, {}) == [["product"], [], []]
    assert trial(2, {}) == [[], []]


@pytest.mark.every_backend
@only_on("jax")
def test_a_peak_that_compiling_has_hidden_is_worked_out_until_the_run_goes_higher():
    import jax

    from memtune.backends.jax.autotuning import peaks_between_compilations

    def autotune(event, *_, **__):
        allocator.borrow(500 * (is_autotuning and "backend_compile" in event))

    allocator, x = Allocator(), jax.ShapeDtypeStruct((2048, 2048), "float32")
    jax.clear_caches()
    with peaks_between_compilations(allocator) as peaks:
        allocator.borrow(5)
        is_autotuning = True
        jax.monitoring.register_scalar_listener(autotune)
        program = jax.jit(lambda x: jax.numpy.sort(x + 1).sum()).lower(x).compile()
        larger = jax.ShapeDtypeStruct((16384, 16384), "float32")  # It cannot have run.
        _unused = jax.jit(lambda x: jax.numpy.sort(x + 1).sum()).lower(larger).compile()
        is_autotuning = False
        allocator.current = 30 * MIB  # The weights arrive.
        temporary = program.memory_analysis().temp_size_in_bytes
        assert temporary >= 16 * MIB
        assert peaks.at_least() == (30 * MIB + temporary,)
        allocator.borrow(600)
        assert peaks.at_least() == (630 * MIB,)


def test_the_users_own_flags_stay_whether_or_not_they_are_in_a_file(monkeypatch):
    Path("flags.txt").write_text("--xla_dump_to=dumps\n")
    for given in ("--xla_dump_to=dumps", "flags.txt"):
        monkeypatch.setenv("XLA_FLAGS", given)
        autotuning.switch_off()
        flags = os.environ["XLA_FLAGS"].split()
        assert flags[:2] == ["--xla_dump_to=dumps", "--xla_gpu_autotune_level='0'"]

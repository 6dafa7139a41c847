"""Without one of its hooks, a feature switches off as promised, and the search still works."""

import contextlib
import subprocess
import sys
import warnings
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest

import memtune
from memtune import backends
from memtune.compat import keras_state
from memtune.errors import MemtuneError, TransferError
from tests.compat import renaming
from tests.support import classifier, digits, needs, observe, only_on, run_script, touch

CONTEXT = "tensorflow.python.eager.context"


@pytest.fixture
def rename():
    """Returns a function that renames a hook in this process, and in its trials as they start."""
    with pytest.MonkeyPatch.context() as patch:

        def rename(*hook):
            class Renamed(type(backends.current())):
                def warm_up(self):
                    renaming.rename(pytest.MonkeyPatch(), *hook)
                    super().warm_up()

            patch.setattr(backends, "current", Renamed)
            renaming.rename(patch, *hook)

        yield rename
    renaming.forget_probes()


@contextlib.contextmanager
def warns_once(feature):
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    [text] = [str(one.message) for one in caught if "memtune cannot" in str(one.message)]
    assert text.startswith(f"memtune cannot {feature}")
    assert f"keras {keras.__version__}" in text


def check_a_search(*data):
    """Searches over a model that fits the budget and one that does not, and returns the table."""

    def build(hp):
        held = touch(hp.Choice("mib", [100, 900]))
        model = classifier(keras.layers.Dense(4096))
        model.held = lambda: held
        return model

    tuner = memtune.GridSearch(build, "loss", max_ram_mb=600, overwrite=True)
    tuner.search(*data or digits(), verbose=0)
    table = tuner.memory_table()
    assert list(table.status) == ["completed", "pruned"], list(table.message)
    assert table.score[0] > 0
    assert 100 < table.peak_ram_mb[0] < 600
    return table


def test_without_prediction_trials_run_and_estimates_say_why(rename):
    rename("_initialize_with_initializer", "keras:Variable")
    with warns_once("estimate memory before training"):
        table = check_a_search()
        estimate = memtune.estimate(classifier, batch_size=8)
    assert table.filter(like="predicted").isna().all(axis=None)
    assert estimate.peak_mb is None
    assert "_initialize_with_initializer is missing with keras" in estimate.reason


def test_without_keras_private_settings_the_dtype_policy_still_reaches_trials(rename):
    with keras_state.preserved():
        rename("dtype_policy", "keras:config.dtype_policy", "keras:config.set_dtype_policy")
        keras.config.set_dtype_policy("mixed_bfloat16")
        with warns_once("keep all of Keras's settings"):
            assert observe(lambda: keras.layers.Dense(1).compute_dtype) == "bfloat16"
            check_a_search()
        keras.config.set_dtype_policy("float32")


def test_without_copying_only_a_search_that_sends_a_layer_is_refused(rename):
    rename("stored_ids", "keras.src.utils.tracking")
    base = keras.layers.Dense(2)
    with pytest.raises(TransferError, match=r"base .*cannot copy Keras's layers.*stored_ids"):
        memtune.RandomSearch(lambda hp: classifier(base), "loss", 1).search(*digits(), verbose=0)
    assert list(Path().rglob("trial_*")) == []
    check_a_search()


@needs("tensorflow")
def test_without_tensorflows_copying_a_search_that_sends_a_table_is_refused(rename):
    import tensorflow as tf

    rename("_default_value", "tensorflow.python.ops.lookup_ops")
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [2]), 0)
    with pytest.raises(TransferError, match=r"cannot copy a tf\.function, a lookup table"):
        observe(lambda: int(table.size()))
    assert list(Path().rglob("trial_*")) == []


@needs("tensorflow")
def test_without_dataset_graphs_the_caller_feeds_the_trial(rename):
    import tensorflow as tf

    rename("_tensors", "tensorflow.python.data.ops.from_tensor_slices_op")
    dataset = tf.data.Dataset.from_tensor_slices(digits()).batch(32)
    with warns_once("run a tf.data pipeline inside the trial"):
        kind, rows = observe(lambda: (type(dataset).__name__, [y.numpy() for _, y in dataset]))
        check_a_search(dataset)
    assert kind != "_VariantDataset"
    np.testing.assert_array_equal(np.concatenate(rows), digits()[1])


def test_without_data_adapters_an_estimate_takes_only_arrays(rename):
    rename("get_data_adapter", "keras.src.trainers.data_adapters")
    x, y = digits()
    with pytest.raises(ValueError, match="take only NumPy arrays"):
        memtune.estimate(classifier, batch_size=8, x=pd.DataFrame(x), y=y)
    assert memtune.estimate(classifier, batch_size=8, x=x, y=y).peak_mb > 0


def test_the_callback_patches_nothing_and_without_its_hook_keeps_its_place(rename):
    before = dict(vars(keras.callbacks.CallbackList))

    def logger_sees_memory():
        seen = set()
        logger = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: seen.update(logs))
        callbacks = [logger, memtune.MemoryCallback()]
        assert "ram_mb" in classifier().fit(*digits(), callbacks=callbacks, verbose=0).history
        return "ram_mb" in seen

    assert logger_sees_memory()
    assert vars(keras.callbacks.CallbackList) == before
    rename("callbacks", "keras:callbacks.CallbackList")
    with warns_once("run MemoryCallback before the other callbacks"):
        assert not logger_sees_memory()


@only_on("tensorflow")
def test_without_tensorflows_settings_trials_use_its_defaults(rename):
    rename("_optimizer_jit", CONTEXT)
    with warns_once("pass TensorFlow's settings on to trials"):
        check_a_search()


@only_on("tensorflow")
def test_without_gpu_savings_a_gpu_is_still_measured_and_limited(driver, rename):
    driver.add_gpu("GPU-a", 8192)
    rename("get_tf_dataset", "keras.src.trainers.data_adapters.array_data_adapter")

    def build(hp):
        return classifier(keras.layers.Dense(hp.Choice("units", [8, 8_000_000])))

    with warns_once("keep TensorFlow from taking more of a GPU"):
        tuner = memtune.GridSearch(build, "loss", max_gpu_mb=200, predict=False)
        tuner.search((one for one in [digits()]), steps_per_epoch=1, shuffle=False, verbose=0)
    table = tuner.memory_table()
    assert list(table.status) == ["completed", "pruned"], list(table.message)
    assert 0 < table.peak_gpu_mb[0] < 200


@only_on("tensorflow")
def test_without_tensorflows_state_and_shortcuts_trials_start_afresh(monkeypatch):
    checks = "tensorflow.python.framework.op_def_library"
    renaming.rename_in_new_processes(
        monkeypatch,
        ("tensorflow", "_physical_devices", CONTEXT),
        ("tensorflow", "_SatisfiesTypeConstraint", checks),
    )
    output = run_script(
        """
        import os, warnings
        from memtune import backends
        from tests.support import classifier, digits, run_cases

        def train(case):
            loss = classifier().fit(*digits(), verbose=0).history["loss"][0]
            print("trial:", os.getppid() == CALLER, backends.current().has_started())
            return loss

        warnings.simplefilter("always")
        CALLER = os.getpid()
        [row] = run_cases(train).itertuples()
        print("caller:", row.status, row.peak_ram_mb > 0, backends.current().has_started())
        """
    )
    assert "trial: True True" in output
    assert "caller: completed True False" in output
    assert output.count("memtune cannot tell whether TensorFlow has started") == 1
    assert output.count("memtune cannot shorten the start of each trial") == 1


@only_on("tensorflow")
def test_without_late_limits_memtune_run_still_measures_and_limits(monkeypatch):
    renaming.rename_in_new_processes(monkeypatch, ("tensorflow", "Context", CONTEXT))
    Path("train.py").write_text(
        "import numpy, tensorflow as tf\n"
        "print('sum', int(tf.constant(1) + 1), flush=True)\n"
        "held = [numpy.ones(2**27, 'uint8') for _ in range(12)]\n"
    )
    command = [sys.executable, "-m", "memtune", "run", "--max-ram-mb", "500", "train.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "sum 2\n"
    assert done.stderr.count("memtune cannot wait for TensorFlow to start") == 1
    assert done.returncode != 0
    assert "500 MiB" in done.stderr.splitlines()[-1]


@only_on("jax")
def test_without_jaxs_state_it_is_found_out_another_way(monkeypatch):
    renaming.rename_in_new_processes(
        monkeypatch, ("jax", "backends_are_initialized", "jax._src.xla_bridge")
    )
    output = run_script(
        """
        import keras
        from memtune import backends
        from tests.support import observe

        print("trial:", observe(backends.current().has_started))
        print("caller:", backends.current().has_started())
        """
    )
    assert "trial: True\ncaller: False" in output
    assert output.count("memtune cannot ask JAX whether it has started") == 1


@only_on("torch")
def test_without_keras_default_device_a_search_is_refused(rename):
    from memtune.compat.torch import runtime

    rename("DEFAULT_DEVICE", runtime.keras_core().__name__)
    with pytest.raises(MemtuneError, match="cannot choose the device that Keras uses"):
        check_a_search()
    assert list(Path().rglob("trial_*")) == []

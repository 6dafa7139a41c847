"""What only JAX or only PyTorch does. `KERAS_BACKEND` chooses the one that this runs on."""

import importlib
import json
import sys

import keras
import numpy as np
import pytest
from keras import layers

import memtune
from memtune import backends
from memtune.budget.limits import Budget
from memtune.meters.gpu import Gpu
from tests.estimated import compiled, trial_peak
from tests.support import (
    BACKEND,
    MIB,
    Scripted,
    build_small,
    classifier,
    digits,
    needs,
    observe,
    only_on,
    run_cases,
    run_script,
)

pytestmark = pytest.mark.every_backend


@only_on("jax")
def test_jaxs_options_reach_a_trial():
    jax = sys.modules["jax"]
    jax.config.update("jax_default_matmul_precision", "highest")
    try:
        assert observe(lambda: jax.config.jax_default_matmul_precision) == "highest"
    finally:
        jax.config.update("jax_default_matmul_precision", None)


@only_on("torch")
def test_pytorchs_options_reach_a_trial_and_each_draws_its_own_numbers(monkeypatch):
    torch = sys.modules["torch"]
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert observe(lambda: torch.backends.cudnn.benchmark)
    assert run_cases(lambda case: torch.rand(()).item(), [0, 1], overwrite=True).score.is_unique


@only_on("torch")
def test_pytorch_refuses_to_reserve():
    with pytest.raises(ValueError, match=r'PyTorch.*allocation="growth"'):
        memtune.Tuner(build_small, "loss", max_gpu_mb=100, allocation="reserve")


@only_on("torch")
def test_a_pytorch_loop_of_ones_own_finds_the_parameters():
    torch = sys.modules["torch"]

    class OwnLoop(memtune.Tuner):
        def run_trial(self, trial, verbose):
            model = classifier(layers.Dense(512), layers.Dense(512))
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            before = {name: one.clone() for name, one in model.state_dict().items()}
            model(torch.ones(4, 8))[:, 0].sum().backward()
            optimizer.step()
            return -sum(not one.equal(before[name]) for name, one in model.state_dict().items())

    scores = []
    for predict in (True, False):
        tuner = OwnLoop(Scripted([0]), predict=predict, overwrite=True)
        tuner.search(verbose=0)
        scores.append(tuner.memory_table().score[0])
    assert scores[0] == scores[1] <= -6


@only_on("jax")
def test_jax_is_told_its_limit_in_one_way_only():
    output = run_script(
        """
        import os, jax
        from memtune.backends import named
        from memtune.budget.limits import Budget
        from memtune.meters.gpu import Gpu

        os.environ.update(XLA_PYTHON_CLIENT_MEM_FRACTION="0.9", XLA_PYTHON_CLIENT_ALLOCATOR="vmm")
        gpus = Gpu("GPU-a", "a", 4000), Gpu("GPU-b", "b", 8000)
        named("jax").limit(Budget(gpus, (0, 2), (1000, 1000), reserve=True))
        print(sorted(one for one in os.environ.items() if "CLIENT" in one[0]))
        print(named("jax").visible_gpus())
        """
    )
    told = [("XLA_CLIENT_MEM_FRACTION", "0.125"), ("XLA_PYTHON_CLIENT_PREALLOCATE", "true")]
    assert output.endswith(f"{told}\n[0, 2]\n")


@needs("tensorflow")
@pytest.mark.skipif(BACKEND == "tensorflow", reason="Keras is using TensorFlow")
def test_tensorflow_is_shown_no_gpu_where_it_only_reads_data(monkeypatch):
    import tensorflow as tf

    told, backend = [], backends.current()
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda *given: told.append(given))
    monkeypatch.setattr(backend, "limit", lambda gpus: None)
    backend.take_gpus(Budget((Gpu("GPU-a", "a", MIB),), (0,)))
    assert told == [([], "GPU")]


@needs("tensorflow")
@pytest.mark.skipif(BACKEND == "tensorflow", reason="Keras is using TensorFlow")
def test_tensorflow_is_not_charged_to_the_trial_that_imports_it_and_is_imported_once():
    script = """
        import importlib, json, sys
        import numpy as np
        import memtune

        class Importing(memtune.Tuner):
            def run_trial(self, trial):
                trial.hyperparameters.Int("case", 0, 1000)
                was_there = "tensorflow" in sys.modules
                before = np.ones(60 * 2**20, np.uint8)
                importlib.import_module("tensorflow")  # As Keras does.
                after = np.ones(40 * 2**20, np.uint8)
                return float(was_there)

        tuner = Importing(max_trials=2, max_ram_mb=150)
        tuner.search()
        table = tuner.memory_table().sort_values("trial_id")
        print(json.dumps([list(table.score), list(table.peak_ram_mb)]))
    """
    was_there, peaks = json.loads(run_script(script).splitlines()[-1])
    assert was_there == [0, 1]
    assert peaks == pytest.approx([100, 100], abs=15)


@needs("tensorflow")
@only_on("torch")
def test_preprocessing_layers_are_predicted_though_keras_consults_tensorflow_in_them():
    def build(hp):
        importlib.import_module("tensorflow")
        return classifier(layers.Rescaling(0.5), layers.Normalization(mean=1.0, variance=2.0))

    tuner = memtune.Tuner(build, "loss", max_trials=1)
    tuner.search(*digits(), verbose=0)
    assert tuner.memory_table().predicted_ram_mb[0] > 0


@only_on("torch")
def test_a_branch_on_a_tensors_value_is_not_certain():
    class Rarely(layers.Layer):
        def call(self, x, training=False):
            is_due = training and float(x.max()) < 0.6
            return x + keras.ops.sum(keras.ops.ones(2**30)) if is_due else x

    estimate = memtune.estimate(lambda: classifier(Rarely()), batch_size=8)
    assert estimate.lower_bound_mb < 10 < 4096 < estimate.peak_mb


@only_on("torch")
def test_pytorchs_newer_way_to_choose_precision_reaches_a_trial():
    def choose_and_ask():
        torch = sys.modules["torch"]
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        settings = backends.current().settings(None)
        torch.backends.cuda.matmul.fp32_precision = "none"
        backends.current().start(Budget(), settings, 0)
        return torch.backends.cuda.matmul.fp32_precision

    assert observe(choose_and_ask) == "tf32"


@only_on("torch")
def test_the_gaps_that_an_unrolled_recurrent_layer_leaves_in_the_heap_are_likely():
    def build():
        return compiled(keras.Input((80, 16)), layers.SimpleRNN(256), layers.Dense(1))

    x, y = np.ones((3 * 768, 80, 16), np.float32), np.ones((3 * 768, 1), np.float32)
    estimate = memtune.estimate(build, batch_size=768, x=x, y=y)
    assert estimate.peak_mb > 3 * estimate.breakdown["activations"]
    assert estimate.lower_bound_mb < trial_peak(build, x, y, 768) < 1.35 * estimate.peak_mb


@only_on("torch")
@pytest.mark.parametrize("library", ["cuDNN", "oneDNN"])
def test_a_fused_recurrent_kernels_reserve_space_is_likely_and_not_certain(library):
    from memtune.backends.torch import recorder
    from memtune.compat.torch import tracing

    torch = sys.modules["torch"]
    with tracing.fake_mode() as fake_mode, recorder.Recorder(fake_mode) as seen:
        x, state = torch.ones(200, 512, 64), torch.ones(1, 512, 256)
        if library == "cuDNN":
            options = 2, 256, 0, 1, False, 0.0, True, False, [], None
            torch.ops.aten._cudnn_rnn(x, [x], 4, x, state, state, *options)
        else:
            torch.nn.LSTM(64, 256)(x)
    reserve = max((one for each in seen.operations for one in each.writes), key=lambda b: b.size)
    assert reserve.size >= 400 * MIB  # Its four gates.
    assert not reserve.is_certain

"""Compiling for a GPU that is not there. `make test-gpu-compile` runs this on both backends."""

import dataclasses

import keras
import pytest
from keras import layers

import memtune
from memtune.budget.known_gpus import KNOWN_GPUS
from memtune.tools import compiling
from tests.estimated import compiled, wide
from tests.gpu_table import case_named, estimate_again
from tests.support import only_on

pytestmark = [
    pytest.mark.gpu_compile,
    pytest.mark.skipif(not compiling.has_cuda_plugin(), reason="needs JAX's CUDA plugin"),
]
A100 = {"device": "A100-40GB", "method": "compile"}


@pytest.mark.parametrize(
    ("name", "is_mixed"), [("VGG19", False), ("attention-5", True), ("vision_transformer-0", False)]
)
def test_the_table_has_the_compilers_figures_of_today(monkeypatch, name, is_mixed):
    row, estimate = estimate_again(monkeypatch, name, is_mixed, method="compile")
    assert estimate.peak_mb == pytest.approx(row.compiled_mb, rel=0.02)
    assert estimate.lower_bound_mb == pytest.approx(row.bound_with_compiler_mb, rel=0.02)
    assert estimate.method == "compile"
    assert "plan of XLA's compiler for that GPU. Nothing was run on a GPU." in str(estimate)


@pytest.mark.parametrize("name", [gpu.name for gpu in KNOWN_GPUS.values() if gpu.chip])
def test_every_described_gpu_compiles(name):
    estimate = memtune.estimate(wide, batch_size=8000, device=name, method="compile")
    assert 1000 < estimate.peak_mb < 3100


def test_the_largest_batch_compiles_to_within_its_budget():
    rows = memtune.max_batch_size(wide, max_gpu_mb=4000, **A100)
    assert 3400 < memtune.estimate(wide, batch_size=rows, **A100).peak_mb < 4000


def convolutional(normalizes=False, loss="mse"):
    def block():
        convolution = layers.Conv2D(32, 3, padding="same")
        return convolution, *[layers.BatchNormalization()] * normalizes, layers.ReLU()

    blocks = (layer for _ in range(12) for layer in block())
    return compiled(keras.Input((64, 64, 3)), *blocks, layers.Conv2D(1, 1), loss=loss)


def embedding():
    hidden = (layers.Dense(512, "relu") for _ in range(4))
    return compiled(keras.Input((256,), dtype="int32"), layers.Embedding(1000, 64), *hidden)


@pytest.mark.parametrize(
    ("build", "training", "share", "sign"),
    [
        (convolutional, True, 0.6, "micro_batch_size"),
        (embedding, True, 0.6, "micro_batch_size"),
        (lambda: convolutional(loss="dice"), True, 0.2, "segments"),
        (lambda: convolutional(normalizes=True), True, 0.6, "segments"),
        (convolutional, False, 0.6, "micro_batch_size"),
    ],
)
def test_a_plans_saving_survives_the_compiler(build, training, share, sign):
    plain = memtune.estimate(build, batch_size=128, training=training, **A100).peak_mb
    plan = memtune.plan(build, batch_size=128, max_gpu_mb=share * plain, training=training, **A100)
    assert getattr(plan, sign)
    assert plan.plain_peak_mb == pytest.approx(plain, rel=0.02)
    assert share / 6 < plan.peak_mb / plain <= share
    assert plan.method == "compile"


def test_the_compiler_agrees_with_the_prediction_for_stages(monkeypatch):
    case = case_named(monkeypatch, "residual-3")
    options = {"batch_size": case.batch_size, "device": "A100-40GB", "max_gpu_mb": 114}
    estimated, asked = (
        memtune.plan(lambda: case.build("auto"), **options, method=method)
        for method in ("estimate", "compile")
    )
    assert estimated.segments
    assert asked.segments == estimated.segments
    assert asked.peak_mb < 1.2 * estimated.peak_mb


def test_a_budget_that_no_compiled_plan_fits_is_an_error():
    with pytest.raises(memtune.BudgetError, match="plan of XLA's compiler"):
        memtune.plan(convolutional, batch_size=128, max_gpu_mb=8, **A100)


def test_a_model_that_xla_would_not_get_is_refused():
    def build():
        return compiled(keras.Input((8, 8)), layers.LSTM(4, name="memory"))

    with pytest.raises(ValueError, match=r"its layer memory \(LSTM\).*uncalibrated"):
        memtune.estimate(build, batch_size=8, **A100)


@only_on("tensorflow")
@pytest.mark.parametrize(
    ("name", "policy"), [("recurrent-17", "float32"), ("denoiser-2", "mixed_float16")]
)
def test_a_step_that_xla_cannot_compile_is_a_short_error(monkeypatch, name, policy):
    case = dataclasses.replace(case_named(monkeypatch, name), policy=policy)
    with pytest.raises(memtune.MemtuneError, match="could not be compiled for the A100") as caught:
        memtune.estimate(lambda: case.build("auto"), batch_size=case.batch_size, **A100)
    assert len(str(caught.value)) < 600

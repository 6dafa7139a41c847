"""The self-test's checks that train models on a GPU."""

import functools
import tempfile
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

import memtune
from memtune.cli.self_test import Finding
from memtune.errors import BudgetError

_ROWS, _STEPS = 64, 4
# A run holds the next batches too, and JAX's allocator rounds up.
_MOST_OF_PLAN, _ROUNDING_MIB = 1.25, 128


def _compiled(*stack: Any, optimizer: Any = "sgd") -> keras.Model:
    model = keras.Sequential([*stack, layers.Dense(1)])
    model.compile(optimizer, "mse", jit_compile=keras.config.backend() != "torch")
    return model


def _dense(units: int) -> keras.Model:
    hidden = (layers.Dense(units, "relu") for _ in range(4))
    return _compiled(keras.Input((256, 8)), *hidden, layers.GlobalAveragePooling1D())


def _convolutional() -> keras.Model:
    hidden = (layers.Conv2D(16, 3, padding="same", activation="relu") for _ in range(4))
    return _compiled(keras.Input((96, 96, 4)), *hidden, layers.GlobalAveragePooling2D())


def _data(
    shape: tuple[int, ...], rows: int = _ROWS, targets: tuple[int, ...] = ()
) -> tuple[Any, Any]:
    x = np.random.default_rng(0).random((_STEPS * rows, *shape), np.float32)
    return x, np.ones((len(x), *targets), np.float32)


def _train(
    build: Callable[[], keras.Model], plan_for: float | None = None, rows: int = _ROWS
) -> float:
    keras.utils.set_random_seed(0)
    model = build()
    fit = functools.partial(memtune.fit, model, max_gpu_mb=plan_for) if plan_for else model.fit
    data = _data(model.input_shape[1:], rows, model.output_shape[1:-1])
    history = fit(*data, batch_size=rows, shuffle=False, verbose=0)
    return float(history.history["loss"][0])


def search_keeps_to_its_budget() -> Finding:
    """Two trials share the GPU, and the third has activations of several times the budget."""
    with tempfile.TemporaryDirectory() as folder:
        tuner = memtune.GridSearch(
            lambda hp: _dense(hp.Choice("units", [32, 64, 2048])),
            "loss",
            max_gpu_mb=256,
            parallel=3,
            gpus=[0],
            directory=folder,
        )
        tuner.search(*_data((256, 8)), batch_size=_ROWS, verbose=0)
        table = tuner.memory_table().sort_values("parameters", ignore_index=True)
    ends = [str(one) for one in table.reason.fillna(table.status)]
    peaks = " and ".join(f"{peak:.0f}" for peak in table.peak_gpu_mb[:2])
    return ends == ["completed", "completed", "predicted"], f"{', '.join(ends)}; {peaks} MiB"


def plan_matches_the_peak() -> Finding:
    """Autotuning takes several times a small convolution's memory, and must not be in its peak."""
    if keras.config.backend() == "torch":
        return None, "PyTorch does not use XLA"
    passed, seen = True, []
    for build in (functools.partial(_dense, 512), _convolutional):
        planned = memtune.estimate(build, batch_size=_ROWS).peak_mb or 0
        peak = memtune.run_isolated(_train, build).peak_gpu_mb or 0
        passed &= 0.9 * planned <= peak <= _MOST_OF_PLAN * planned + _ROUNDING_MIB
        seen.append(f"{planned:.0f} MiB planned and {peak:.0f} measured")
    return passed, "; ".join(seen)


def scratch_prunes_nothing() -> Finding:
    """The cap leaves room for the step as it is estimated without a GPU, and none for scratch."""
    need = memtune.estimate(_convolutional, batch_size=_ROWS, device="H100").peak_mb or 0
    cap = round(1.4 * need)
    try:
        peak = memtune.run_isolated(_train, _convolutional, max_gpu_mb=cap).peak_gpu_mb
    except BudgetError as error:
        return False, str(error)
    return True, f"{peak:.0f} MiB under a cap of {cap}"


def _trains_within(build: Callable[[], keras.Model], share: float, rows: int = _ROWS) -> Finding:
    plain = memtune.run_isolated(_train, build, None, rows)
    cap = round(share * (plain.peak_gpu_mb or 0))
    lean = memtune.run_isolated(_train, build, 0.8 * cap, rows, max_gpu_mb=cap)
    seen = f"{plain.peak_gpu_mb:.0f} MiB plain, and {lean.peak_gpu_mb:.0f} under a cap of {cap}"
    return abs(lean.value / plain.value - 1) < 0.01, seen


def too_large_a_model_trains() -> Finding:
    """`memtune.fit` reaches the same loss under a cap that the plain step is over."""
    return _trains_within(functools.partial(_dense, 512), 0.6)


def _with_statistics() -> keras.Model:
    pairs = ((layers.Dense(128, "tanh"), layers.BatchNormalization()) for _ in range(12))
    hidden = (layer for pair in pairs for layer in pair)
    return _compiled(keras.Input((512, 8)), *hidden, layers.GlobalAveragePooling1D())


def stages_are_recomputed() -> Finding:
    """Batch statistics rule micro-batches out."""
    return _trains_within(_with_statistics, 0.6)


def _heavy() -> keras.Model:
    hidden = (layers.Dense(1024, "tanh") for _ in range(24))
    return _compiled(
        keras.Input((8,)), *hidden, optimizer=keras.optimizers.Adam(1e-5, global_clipnorm=1)
    )


def the_optimizer_is_offloaded() -> Finding:
    """The weights and Adam's state alone are over the cap."""
    return _trains_within(_heavy, 0.65)


def _with_logits() -> keras.Model:
    stack = [keras.Input((2048, 8)), layers.Dense(16, "tanh"), layers.Dense(2**14)]
    model = keras.Sequential(stack)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("sgd", loss, metrics=["accuracy"], jit_compile=keras.config.backend() != "torch")
    return model


def logits_run_in_chunks() -> Finding:
    """The batch is a single row."""
    return _trains_within(_with_logits, 0.6, rows=1)

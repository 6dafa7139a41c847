"""The memory of a U-Net's training step, plain and recomputed, as XLA compiles it for an A100.

Nothing runs on a GPU, and none is needed. The U-Net has batch statistics, so it cannot be split.
It needs JAX's CUDA build, which `make build/cuda/installed` sets up.

Usage: build/cuda/bin/python benchmarks/compiled_for_a100.py
"""

import os

os.environ.update(
    KERAS_BACKEND="jax",
    JAX_PLATFORMS="cpu",
    XLA_FLAGS="--xla_gpu_autotune_level=0 --xla_gpu_enable_cub_radix_sort=false",
)

import harness
import jax
import keras
import numpy as np
from jax.experimental import topologies
from keras import layers

from memtune import backends
from memtune.backends.steps import Mode
from memtune.estimation.inputs import Inputs
from memtune.executors.budget_request import BudgetRequest
from memtune.training.planner import Planner

ROWS, SIDE, MIB = 16, 256, 2**20
# The figures of an A100 with 80 GiB, from the specifications in openxla/xla.
A100 = """
platform_name: "CUDA" device_description_str: "A100"
dnn_version_info { major: 9 minor: 8 } runtime_version { major: 12 minor: 8 }
gpu_device_info {
  cuda_compute_capability { major: 8 } core_count: 108 fpus_per_core: 64 clock_rate_ghz: 1.41
  device_memory_size: 85100068864 memory_bandwidth: 2039040000000 l2_cache_size: 41943040
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 166912
  shared_memory_per_core: 167936 registers_per_core_limit: 65536 registers_per_block_limit: 65536
}
"""


def unet():
    def convolutions(x, filters):
        for _ in range(2):
            x = layers.Conv2D(filters, 3, padding="same")(x)
            x = layers.ReLU()(layers.BatchNormalization()(x))
        return x

    x = inputs = keras.Input((SIDE, SIDE, 3))
    skips = []
    for filters in (32, 64, 128, 256):
        skips.append(x := convolutions(x, filters))
        x = layers.MaxPooling2D()(x)
    x = convolutions(x, 512)
    for skip in reversed(skips):
        x = layers.Conv2DTranspose(skip.shape[-1], 2, 2)(x)
        x = convolutions(layers.Concatenate()([x, skip]), skip.shape[-1])
    model = keras.Model(inputs, layers.Conv2D(1, 1, activation="sigmoid")(x))
    model.compile("sgd", "binary_crossentropy")
    return model


def compiled_mib(model, step, batch):
    [device] = topologies.get_topology_desc(
        platform="cuda", topology="1x1x1", target_config=A100
    ).devices
    place = jax.sharding.SingleDeviceSharding(device)
    state = (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )
    arguments = jax.tree.map(
        lambda one: jax.ShapeDtypeStruct(one.shape, one.dtype, sharding=place),
        (tuple(map(list, state)), batch),
    )
    lowered = jax.jit(lambda *args: step(*args), donate_argnums=0).lower(*arguments)
    sizes = lowered.compile().memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return (held + sizes.temp_size_in_bytes) / MIB


def compare():
    model, random = unet(), np.random.default_rng(0)
    batch = tuple(random.random((ROWS, SIDE, SIDE, depth), "float32") for depth in (3, 1))
    model.test_on_batch(*(one[:1] for one in batch))  # This builds the metrics.
    model.optimizer.build(model.trainable_variables)
    plain = compiled_mib(model, model.train_step, batch)
    # No plan fits this budget, so the planner gives its leanest.
    budget, steps = BudgetRequest.parse(max_gpu_mb=1).for_absent_gpu(), backends.current().steps()
    planner = Planner(steps, model, Mode.TRAIN, batch, budget, Inputs(), approximate=False)
    way, plan = planner.choose(most=float("inf"))
    lean = compiled_mib(model, planner.recomputer(way).wrap(model.train_step), batch)
    print(f"Plain: compiled to {plain:.0f} MiB, predicted {plan.plain_peak_mb:.0f} MiB")
    print(f"With {plan.summary}: compiled to {lean:.0f} MiB, predicted {plan.peak_mb:.0f} MiB")


if __name__ == "__main__":
    harness.describe_machine()
    compare()

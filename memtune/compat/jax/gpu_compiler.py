"""Compiling a program for a GPU that is not there, with JAX's CUDA plugin.

It serves TensorFlow's steps too, since TensorFlow itself compiles only for devices that it has.
"""

import re
from typing import Any

import jax
import jax.extend
from jax.experimental import topologies

from memtune.budget.known_gpus import KnownGpu
from memtune.compat import versions
from memtune.core.units import MIB

# Both would run something on the GPU while compiling.
_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_cub_radix_sort": False}
# TensorFlow marks each result with a copy, which XLA drops and StableHLO cannot express.
_COPY = re.compile(r"mhlo\.copy (%\S+) (?:\{.*\} )?: (tensor<[^>]*>)")


@versions.needed_to(versions.ESTIMATING)
def compile_for(gpu: KnownGpu, program: str) -> Any:
    """Compiles StableHLO text, and returns an executable that can be inspected and not run."""
    from jax._src.interpreters import mlir
    from jax._src.lib import xla_client

    jax.config.update("jax_platforms", "cpu")
    topology = topologies.get_topology_desc(
        platform="cuda", topology="1x1x1", target_config=_target_config(gpu)
    )
    [device] = topology.devices

    def compile_with(**flags: object) -> Any:
        options = jax.extend.backend.get_compile_options(1, 1, env_options_overrides=flags)
        return device.client.compile(module, xla_client.DeviceList((device,)), options)

    with mlir.make_ir_context():
        module = mlir.ir.Module.parse(_COPY.sub(r"stablehlo.reshape \1 : (\2) -> \2", program))
        try:
            return compile_with(**_OPTIONS)
        except jax.errors.JaxRuntimeError:
            # Triton's default tiles do not suit every matrix. Autotuning would then choose cuBLAS.
            return compile_with(**_OPTIONS, xla_gpu_enable_triton_gemm=False)


def _target_config(gpu: KnownGpu) -> str:
    """Writes XLA's `GpuTargetConfigProto`."""
    chip = gpu.chip
    assert chip is not None
    major, minor = chip.capability
    extension = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
    return f"""
        platform_name: "CUDA" device_description_str: "{gpu.name}"
        dnn_version_info {{ major: 9 minor: 10 }} runtime_version {{ major: 12 minor: 8 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {extension} }}
          core_count: {chip.cores} fpus_per_core: {chip.fpus_per_core} clock_rate_ghz: {chip.ghz}
          device_memory_size: {gpu.total_bytes} memory_bandwidth: {chip.bandwidth * 10**9}
          l2_cache_size: {chip.l2_mib * MIB} threads_per_core_limit: {chip.threads_per_core}
          shared_memory_per_core: {chip.shared_kib[0] * 1024}
          shared_memory_per_block_optin: {chip.shared_kib[1] * 1024}
          shared_memory_per_block: 49152 threads_per_warp: 32 threads_per_block_limit: 1024
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
        }}
    """

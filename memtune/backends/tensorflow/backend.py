"""Starting TensorFlow under a limit, and reading its allocator."""

import contextlib
import importlib
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from memtune.backends.base import Backend, Tracer
from memtune.compat import tf_hooks
from memtune.core.budget import Budget
from memtune.core.importing import Around
from memtune.core.patching import patched
from memtune.core.units import MIB
from memtune.meters.nesting import GpuUse

# tf.data loads these on first use, which would be once in every trial.
_LAZY_MODULES = ("concatenate_op", "flat_map_op", "from_tensors_op", "range_op", "zip_op")


class TensorFlow(Backend):
    """See `Backend`."""

    name = "tensorflow"
    title = "TensorFlow"
    cuda_advice = 'pip install "tensorflow[and-cuda]"'
    array_copies = 2  # One is certain. It usually makes a second as it starts to iterate.

    def warm_up(self) -> None:
        tf_hooks.keep_autograph_in_memory()
        tf_hooks.check_types_quickly()
        tf_hooks.register_kernels()
        self.tracer(lambda: None, need_values=True)
        for name in _LAZY_MODULES:
            with contextlib.suppress(ImportError):
                importlib.import_module(f"tensorflow.python.data.ops.{name}")

    def has_started(self) -> bool:
        return tf_hooks.has_started()

    def around_start(self, around: Around) -> None:
        tf_hooks.around_start(around)

    def has_touched_driver(self) -> bool:
        return tf_hooks.has_listed_devices() or super().has_touched_driver()

    def visible_gpus(self) -> list[int] | None:
        if not tf_hooks.has_listed_devices():
            return None
        physical = tf.config.list_physical_devices("GPU")
        visible = tf.config.get_visible_devices("GPU")
        return None if visible == physical else [physical.index(gpu) for gpu in visible]

    def settings(self, threads: int | None) -> dict[str, Any]:
        private = tf_hooks.private_settings()
        if (
            threads
            and not private["intra_op_threads"]
            and "TF_NUM_INTRAOP_THREADS" not in os.environ
        ):
            private["intra_op_threads"] = threads
            private["inter_op_threads"] = private["inter_op_threads"] or min(threads, 2)
        return {
            "tensor_float_32": tf.config.experimental.tensor_float_32_execution_enabled(),
            "eager_functions": tf.config.functions_run_eagerly(),
            "hides_gpus": self.visible_gpus() == [],
            "logical_cpus": self._count_logical_cpus(),
            **private,
        }

    def _count_logical_cpus(self) -> int:
        if not tf_hooks.has_listed_devices():
            return 1
        cpu = tf.config.list_physical_devices("CPU")[0]
        return len(tf.config.get_logical_device_configuration(cpu) or [cpu])

    def _take_over(self, settings: dict[str, Any], seed: int) -> None:
        tf.config.experimental.enable_tensor_float_32_execution(settings["tensor_float_32"])
        tf.config.run_functions_eagerly(settings["eager_functions"])
        tf_hooks.apply_private_settings(settings)
        if settings["seeded"]:  # A global seed also changes how unseeded operations behave.
            tf.random.set_seed(seed)
        if settings["hides_gpus"]:
            tf.config.set_visible_devices([], "GPU")
        if settings["logical_cpus"] > 1:
            tf.config.set_logical_device_configuration(
                tf.config.list_physical_devices("CPU")[0],
                [tf.config.LogicalDeviceConfiguration()] * settings["logical_cpus"],
            )

    def limit(self, budget: Budget) -> None:
        # `set_memory_growth` and a limit exclude each other, but this variable goes with either.
        os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "false" if budget.reserve else "true"
        if budget.gpu_limits:
            # The other allocators take a limit as a hint, or ignore it.
            os.environ.pop("TF_GPU_ALLOCATOR", None)
        physical = tf.config.list_physical_devices("GPU")
        if not budget.gpus:  # Apple's and AMD's are of the type "GPU" too, and Intel's of another.
            for kind in _accelerator_kinds() if budget.hides_gpus else ():
                tf.config.set_visible_devices([], kind)
            return
        tf_hooks.stop_rounding_up()
        chosen = [physical[index] for index in budget.gpu_indices if index < len(physical)]
        self.check_usable(len(chosen), budget)
        tf.config.set_visible_devices(chosen, "GPU")
        for device, limit in zip(chosen, budget.gpu_limits, strict=False):
            if own := tf.config.get_logical_device_configuration(device):
                if sum(one.memory_limit for one in own) * MIB <= limit:
                    continue
                warnings.warn(
                    "max_gpu_mb replaces a larger limit set with tf.config.", stacklevel=2
                )
            cap = tf.config.LogicalDeviceConfiguration(memory_limit=max(1, limit // MIB))
            tf.config.set_logical_device_configuration(device, [cap])

    def _run_first_operation(self) -> int:
        (tf.zeros([1]) + 1).numpy()
        return len(tf.config.get_visible_devices("GPU"))

    def _accelerator(self) -> str | None:
        return " and ".join(f"its {kind} device" for kind in _accelerator_kinds()) or None

    def _gpus(self) -> list[str]:
        gpus = tf.config.list_logical_devices("GPU") if self.has_started() else []
        return [gpu.name for gpu in gpus]

    def gpu_use(self) -> list[GpuUse]:
        try:
            statistics = list(map(tf.config.experimental.get_memory_info, self._gpus()))
        except ValueError:  # The allocator of a plug-in's device need not keep any.
            return []
        return [GpuUse(one["current"], one["peak"]) for one in statistics]

    def reset_gpu_peaks(self) -> None:
        for gpu in self._gpus():
            with contextlib.suppress(ValueError, tf.errors.OpError):
                tf.config.experimental.reset_memory_stats(gpu)

    def drop_caches(self) -> None:
        """TensorFlow's allocators keep what they have had."""

    @contextlib.contextmanager
    def arrays_on_host(self) -> Iterator[None]:
        from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter

        make_dataset = ArrayDataAdapter.get_tf_dataset

        def make_dataset_on_host(adapter: Any) -> Any:
            # Keras turns each whole array into one tensor, on the default device.
            with tf.device("/CPU:0"):
                return make_dataset(adapter)

        with patched(ArrayDataAdapter, "get_tf_dataset", make_dataset_on_host):
            yield

    def tracer(self, before_allocating: Callable[[], None], need_values: bool) -> Tracer:
        from memtune.backends.tensorflow.tracer import StepTracer

        return StepTracer(before_allocating, need_values)


def _accelerator_kinds() -> list[str]:
    kinds = {device.device_type for device in tf.config.get_visible_devices()}
    return sorted(kind for kind in kinds if "CPU" not in kind)

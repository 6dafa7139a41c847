"""Starting TensorFlow under a limit, and reading its allocator."""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter

from memtune.backends.base import Backend, Carrier, Gpus, Reduction, Tracer
from memtune.backends.tensorflow import transfer, upstream
from memtune.backends.tensorflow.tracer import StepTracer
from memtune.budget import MIB
from memtune.errors import DeviceError
from memtune.patching import patched

# tf.data loads these on first use, which would be once in every trial.
_LAZY_MODULES = ("concatenate_op", "flat_map_op", "from_tensors_op", "range_op", "zip_op")


class TensorFlow(Backend):
    """See `Backend`."""

    name = "tensorflow"

    def warm_up(self) -> None:
        upstream.keep_autograph_in_memory()
        upstream.check_types_quickly()
        for name in _LAZY_MODULES:
            with contextlib.suppress(ImportError):
                importlib.import_module(f"tensorflow.python.data.ops.{name}")

    def has_touched_driver(self) -> bool:
        return upstream.has_listed_devices()

    def visible_gpus(self) -> list[int] | None:
        if not upstream.has_listed_devices():
            return None
        physical = tf.config.list_physical_devices("GPU")
        visible = tf.config.get_visible_devices("GPU")
        return None if visible == physical else [physical.index(gpu) for gpu in visible]

    def settings(self, threads: int | None) -> dict[str, Any]:
        private = upstream.private_settings()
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
            "logical_cpus": self._count_logical_cpus(),
            **private,
        }

    def _count_logical_cpus(self) -> int:
        if not upstream.has_listed_devices():
            return 1
        cpu = tf.config.list_physical_devices("CPU")[0]
        return len(tf.config.get_logical_device_configuration(cpu) or [cpu])

    def reduce(self, value: object, carrier: Carrier) -> Reduction | None:
        return transfer.reduce(value, carrier)

    def start(self, gpus: Gpus, settings: dict[str, Any], seed: int) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(card.uuid for card in gpus.cards)
        # `set_memory_growth` and a limit exclude each other, but this variable goes with either.
        os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "false" if gpus.reserve else "true"
        if gpus.limit_bytes:
            # The other allocators take a limit as a hint, or ignore it.
            os.environ.pop("TF_GPU_ALLOCATOR", None)
        self._apply(settings, seed)
        for device, limit in zip(self._usable(gpus), gpus.limit_bytes, strict=False):
            cap = tf.config.LogicalDeviceConfiguration(memory_limit=max(1, limit // MIB))
            tf.config.set_logical_device_configuration(device, [cap])
        self._run_first_operation()

    def _apply(self, settings: dict[str, Any], seed: int) -> None:
        tf.config.experimental.enable_tensor_float_32_execution(settings["tensor_float_32"])
        tf.config.run_functions_eagerly(settings["eager_functions"])
        upstream.apply_private_settings(settings)
        if settings["seeded"]:  # A global seed also changes how unseeded operations behave.
            tf.random.set_seed(seed)
        if settings["logical_cpus"] > 1:
            tf.config.set_logical_device_configuration(
                tf.config.list_physical_devices("CPU")[0],
                [tf.config.LogicalDeviceConfiguration()] * settings["logical_cpus"],
            )

    def start_in_caller(self, gpus: Gpus) -> None:
        physical = self._usable(gpus)
        try:
            tf.config.set_visible_devices([physical[index] for index in gpus.indices], "GPU")
        except (RuntimeError, IndexError) as error:
            raise DeviceError(
                'With isolation="inline", gpus= cannot take effect: TensorFlow has already started '
                "in this process, on other cards. Create the tuner before the first tensor or "
                'model, or use isolation="process".'
            ) from error
        self._run_first_operation()

    def _usable(self, gpus: Gpus) -> list[Any]:
        physical: list[Any] = tf.config.list_physical_devices("GPU")
        if len(physical) < len(gpus.cards):
            names = ", ".join(card.name for card in gpus.cards)
            raise DeviceError(
                f"TensorFlow can use {len(physical)} of the {len(gpus.cards)} visible GPUs "
                f"({names}). Usually its CUDA libraries are missing: "
                'pip install "tensorflow[and-cuda]". To search on the CPU instead, pass gpus=[] '
                'or set CUDA_VISIBLE_DEVICES="".'
            )
        return physical

    def _run_first_operation(self) -> None:
        (tf.zeros([1]) + 1).numpy()

    def gpu_peaks(self) -> list[int]:
        return [
            tf.config.experimental.get_memory_info(gpu.name)["peak"]
            for gpu in tf.config.list_logical_devices("GPU")
        ]

    def reset_gpu_peaks(self) -> None:
        for gpu in tf.config.list_logical_devices("GPU"):
            tf.config.experimental.reset_memory_stats(gpu.name)

    @contextlib.contextmanager
    def arrays_on_host(self) -> Iterator[None]:
        make_dataset = ArrayDataAdapter.get_tf_dataset

        def make_dataset_on_host(adapter: Any) -> Any:
            # Keras turns each whole array into one tensor, on the default device.
            with tf.device("/CPU:0"):
                return make_dataset(adapter)

        with patched(ArrayDataAdapter, "get_tf_dataset", make_dataset_on_host):
            yield

    def tracer(self, before_allocating: Callable[[], None], need_values: bool) -> Tracer:
        return StepTracer(before_allocating, need_values)

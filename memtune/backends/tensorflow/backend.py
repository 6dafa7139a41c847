"""Starting TensorFlow under a limit, and reading its allocator."""

import contextlib
import importlib
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from memtune.backends.base import Backend, Gpus, Tracer
from memtune.backends.tensorflow import upstream
from memtune.budget import MIB
from memtune.importing import Around
from memtune.meters.nesting import CardUse
from memtune.patching import patched

# tf.data loads these on first use, which would be once in every trial.
_LAZY_MODULES = ("concatenate_op", "flat_map_op", "from_tensors_op", "range_op", "zip_op")


class TensorFlow(Backend):
    """See `Backend`."""

    name = "tensorflow"
    title = "TensorFlow"
    cuda_advice = 'pip install "tensorflow[and-cuda]"'
    array_copies = 2  # One is certain. It usually makes a second as it starts to iterate.

    def warm_up(self) -> None:
        upstream.keep_autograph_in_memory()
        upstream.check_types_quickly()
        upstream.register_kernels()
        self.tracer(lambda: None, need_values=True)
        for name in _LAZY_MODULES:
            with contextlib.suppress(ImportError):
                importlib.import_module(f"tensorflow.python.data.ops.{name}")

    def has_started(self) -> bool:
        return upstream.has_started()

    def around_start(self, around: Around) -> None:
        upstream.around_start(around)

    def has_touched_driver(self) -> bool:
        return upstream.has_listed_devices() or super().has_touched_driver()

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
            "hides_gpus": self.visible_gpus() == [],
            "logical_cpus": self._count_logical_cpus(),
            **private,
        }

    def _count_logical_cpus(self) -> int:
        if not upstream.has_listed_devices():
            return 1
        cpu = tf.config.list_physical_devices("CPU")[0]
        return len(tf.config.get_logical_device_configuration(cpu) or [cpu])

    def _take_over(self, settings: dict[str, Any], seed: int) -> None:
        tf.config.experimental.enable_tensor_float_32_execution(settings["tensor_float_32"])
        tf.config.run_functions_eagerly(settings["eager_functions"])
        upstream.apply_private_settings(settings)
        if settings["seeded"]:  # A global seed also changes how unseeded operations behave.
            tf.random.set_seed(seed)
        if settings["hides_gpus"]:
            tf.config.set_visible_devices([], "GPU")
        if settings["logical_cpus"] > 1:
            tf.config.set_logical_device_configuration(
                tf.config.list_physical_devices("CPU")[0],
                [tf.config.LogicalDeviceConfiguration()] * settings["logical_cpus"],
            )

    def limit(self, gpus: Gpus) -> None:
        # `set_memory_growth` and a limit exclude each other, but this variable goes with either.
        os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "false" if gpus.reserve else "true"
        if gpus.limit_bytes:
            # The other allocators take a limit as a hint, or ignore it.
            os.environ.pop("TF_GPU_ALLOCATOR", None)
        physical = tf.config.list_physical_devices("GPU")
        if not gpus.cards:  # Apple's and AMD's are of the type "GPU" too, and Intel's of another.
            for kind in _accelerator_kinds() if gpus.are_hidden else ():
                tf.config.set_visible_devices([], kind)
            return
        upstream.stop_rounding_up()
        chosen = [physical[index] for index in gpus.indices if index < len(physical)]
        self.check_usable(len(chosen), gpus)
        tf.config.set_visible_devices(chosen, "GPU")
        for device, limit in zip(chosen, gpus.limit_bytes, strict=False):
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

    def _cards(self) -> list[str]:
        cards = tf.config.list_logical_devices("GPU") if self.has_started() else []
        return [card.name for card in cards]

    def gpu_use(self) -> list[CardUse]:
        try:
            statistics = list(map(tf.config.experimental.get_memory_info, self._cards()))
        except ValueError:  # The allocator of a plug-in's device need not keep any.
            return []
        return [CardUse(one["current"], one["peak"]) for one in statistics]

    def reset_gpu_peaks(self) -> None:
        for card in self._cards():
            with contextlib.suppress(ValueError, tf.errors.OpError):
                tf.config.experimental.reset_memory_stats(card)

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

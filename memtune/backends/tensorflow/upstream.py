"""All that memtune uses of TensorFlow's private interfaces."""

import itertools
import linecache
import sys
import types
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.pyct import loader
from tensorflow.python.eager import context
from tensorflow.python.framework import config, ops

_generated = itertools.count()


def has_listed_devices() -> bool:
    """Tells whether TensorFlow has looked for devices, which is what starts the CUDA driver."""
    current = context.context_safe()
    return current is not None and current._physical_devices is not None


def private_settings() -> dict[str, Any]:
    """Reads the settings that have no public getter, or one that looks for devices."""
    current = context.context()
    return {
        "intra_op_threads": current._intra_op_parallelism_threads or 0,
        "inter_op_threads": current._inter_op_parallelism_threads or 0,
        "seeded": context.global_seed() is not None,
        "deterministic": config.is_op_determinism_enabled(),
        "soft_placement": current._soft_device_placement,
        "auto_clustering": current._optimizer_jit,
        "optimizer_options": dict(current._optimizer_experimental_options),
    }


def apply_private_settings(settings: dict[str, Any]) -> None:
    """Applies what `private_settings` read in another process, but for the seed."""
    tf.config.threading.set_intra_op_parallelism_threads(settings["intra_op_threads"])
    tf.config.threading.set_inter_op_parallelism_threads(settings["inter_op_threads"])
    if settings["deterministic"]:
        tf.config.experimental.enable_op_determinism()
    if settings["soft_placement"] is not None:
        tf.config.set_soft_device_placement(settings["soft_placement"])
    if settings["auto_clustering"] is not None:
        tf.config.optimizer.set_jit(settings["auto_clustering"])
    tf.config.optimizer.set_experimental_options(settings["optimizer_options"])


def keep_autograph_in_memory() -> None:
    """Stops AutoGraph from writing temporary files, which a killed trial would leave behind."""
    loader.load_source = _load_source


def _load_source(source: str, delete_on_exit: bool) -> tuple[types.ModuleType, str]:
    module = types.ModuleType(f"__autograph_generated_file{next(_generated)}")
    filename = module.__file__ = f"{module.__name__}.py"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec"), vars(module))
    sys.modules[module.__name__] = module
    return module, filename


def is_eager_tensor(value: object) -> bool:
    """Tells a tensor with a value from a symbolic one."""
    return isinstance(value, ops.EagerTensor)


def view_of(tensor: Any) -> Any:
    """Returns a tensor's value; for one in host memory, without the copy that `numpy()` makes."""
    return tensor._numpy()

"""TensorFlow's start and its settings. Importing this does not import Keras."""

import contextlib
import ctypes
import functools
import itertools
import linecache
import os
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from memtune.compat.features import Feature
from memtune.core.importing import Around
from memtune.core.patching import patched

_MODULE = "tensorflow.python.eager.context"
_CONTEXT = f"{_MODULE}:Context"
_FUNCTIONS = "tensorflow.python.eager.polymorphic_function.concrete_function"

STATE = Feature(
    "tell whether TensorFlow has started, without looking for GPUs",
    (f"{_MODULE}:context", f"_initialized in {_CONTEXT}", f"_physical_devices in {_CONTEXT}"),
    "Each trial starts a new interpreter, which takes some seconds.",
)

LATE_LIMITS = Feature(
    "wait for TensorFlow to start before memtune run sets its limits",
    (f"{_CONTEXT}.ensure_initialized",),
    "They are set as it is imported, so a script must choose its GPUs before that.",
)

SETTINGS = Feature(
    "pass TensorFlow's settings on to trials",
    (
        f"{_MODULE}:context",
        f"{_MODULE}:global_seed",
        "tensorflow.python.framework.config:is_op_determinism_enabled",
        f"_inter_op_parallelism_threads in {_CONTEXT}",
        f"_intra_op_parallelism_threads in {_CONTEXT}",
        f"_optimizer_experimental_options in {_CONTEXT}",
        f"_optimizer_jit in {_CONTEXT}",
        f"_soft_device_placement in {_CONTEXT}",
    ),
    "Trials use its defaults for threads, the global seed, op determinism, soft placement and "
    "graph optimizers.",
)

GPU_SAVINGS = Feature(
    "keep TensorFlow from taking more of a GPU than the model needs",
    (
        f"{_MODULE}:context",
        f"_config in {_CONTEXT}",
        "keras.src.trainers.data_adapters.array_data_adapter:ArrayDataAdapter.get_tf_dataset",
    ),
    "GPU peaks may be higher: large tensors are rounded up, and whole input arrays count.",
)

AUTOTUNING = Feature(
    "leave the scratch memory of autotuning out of a GPU peak",
    (
        f"{_FUNCTIONS}:ConcreteFunction._call_flat",
        f"{_CONTEXT}.get_compiler_ir",
        "keras.src.backend.tensorflow.trainer:TFEpochIterator.__next__",
    ),
    "GPU peaks may be several times what a model needs.",
)

SHORTCUTS = Feature(
    "shorten the start of each trial",
    (
        "tensorflow.python.autograph.pyct.loader:load_source",
        "tensorflow.python.framework.kernels:get_registered_kernels_for_op",
        "tensorflow.python.framework.op_def_library:_SatisfiesTypeConstraint",
    ),
    "Trials take a little longer, and one that is killed may leave AutoGraph's temporary files.",
)

_REGISTER_XLA_KERNELS = "_ZN10tensorflow13XlaOpRegistry26RegisterCompilationKernelsEv"
# Of the allocator's limit: under 1 MiB of 80 GiB. Zero would mean the default, which is 128 MiB.
_MOST_UNUSED_SHARE = 1e-5

_generated = itertools.count()


def current_context() -> Any:
    """Returns the object that holds TensorFlow's settings and devices. Nothing is started."""
    from tensorflow.python.eager import context

    return context.context()


def may_have_listed_devices() -> bool:
    """Tells whether TensorFlow may have looked for devices, which starts the CUDA driver."""
    return not STATE.is_available() or current_context()._physical_devices is not None


def has_started() -> bool:
    """Tells whether TensorFlow has made its devices, which is when it reads their limits."""
    if STATE.is_available():
        return bool(current_context()._initialized)
    threads = tf.config.threading.get_inter_op_parallelism_threads()  # This looks for devices.
    try:
        tf.config.threading.set_inter_op_parallelism_threads(threads + 1)
    except RuntimeError:
        return True
    tf.config.threading.set_inter_op_parallelism_threads(threads)
    return False


def around_start(around: Around) -> None:
    """Has TensorFlow make its devices inside `around()`. The patch removes itself then."""
    from tensorflow.python.eager import context

    start = context.Context.ensure_initialized

    def start_inside(current: Any) -> None:
        context.Context.ensure_initialized = start
        with around():
            start(current)
            if not SHORTCUTS.missing:
                _register_kernels()

    context.Context.ensure_initialized = start_inside


def read_settings() -> dict[str, Any]:
    """Reads the settings that have no public getter, or one that looks for devices."""
    if not SETTINGS.is_available():
        return {}
    from tensorflow.python.eager import context
    from tensorflow.python.framework import config

    current = current_context()
    return {
        "intra_op_threads": current._intra_op_parallelism_threads,
        "inter_op_threads": current._inter_op_parallelism_threads,
        "seeded": context.global_seed() is not None,
        "deterministic": config.is_op_determinism_enabled(),
        "soft_placement": current._soft_device_placement,
        "auto_clustering": current._optimizer_jit,
        "optimizer_options": dict(current._optimizer_experimental_options),
    }


def stop_rounding_up() -> None:
    """Has the allocator split each block to the size that was asked for, once TensorFlow starts.

    By default a tensor may get a block of nearly twice its size, all of which counts as in use:
    towards the peak, and towards the cap.
    """
    if not GPU_SAVINGS.is_available():
        return
    current = current_context()
    config = current._config or tf.compat.v1.ConfigProto()
    options = config.gpu_options.experimental
    if not options.internal_fragmentation_fraction:
        options.internal_fragmentation_fraction = _MOST_UNUSED_SHARE
    current._config = config


def arrays_on_host() -> AbstractContextManager[object]:
    """Keeps Keras from turning each whole input array into one tensor on the GPU."""
    if not GPU_SAVINGS.is_available():
        return contextlib.nullcontext()
    from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter

    make_dataset = ArrayDataAdapter.get_tf_dataset

    def make_dataset_on_host(adapter: Any) -> Any:
        with tf.device("/CPU:0"):
            return make_dataset(adapter)

    return patched(ArrayDataAdapter, "get_tf_dataset", make_dataset_on_host)


@contextlib.contextmanager
def around_autotuning(around: Around) -> Iterator[None]:
    """Has whatever may autotune happen inside `around()`: running a graph, and compiling one."""
    from tensorflow.python.eager.context import Context
    from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction

    def wrapping(owner: type, name: str) -> AbstractContextManager[object]:
        method = getattr(owner, name)

        def call_inside(*args: Any, **kwargs: Any) -> Any:
            with around() if tf.executing_eagerly() else contextlib.nullcontext():
                return method(*args, **kwargs)

        return patched(owner, name, call_inside)

    with wrapping(ConcreteFunction, "_call_flat"), wrapping(Context, "get_compiler_ir"):
        yield


class Batches(NamedTuple):
    """What is certain of the batches of a `fit`, `evaluate` or `predict`.

    Attributes:
        are_alike: Whether they have one shape, but for a last one that is shorter.
        come_again: Whether each epoch goes through all of the data.
    """

    are_alike: bool = False
    come_again: bool = False


def before_batches(
    act: Callable[[Callable[[], Batches]], None],
) -> AbstractContextManager[object]:
    """Calls `act` before each step of Keras's own loops, with what describes that loop's data."""
    from keras.src.backend.tensorflow.trainer import TFEpochIterator

    def describe(epochs: Any, iterator: Any) -> Batches:
        data, specs = epochs.data_adapter, tf.nest.flatten(iterator.element_spec)
        is_fixed = all(
            isinstance(one, tf.TensorSpec) and one.shape[1:].is_fully_defined() for one in specs
        )
        is_whole = epochs.steps_per_epoch in (None, data.num_batches)
        return Batches(is_fixed and data.batch_size is not None, is_whole)

    def next_and_act(epochs: Any) -> Any:
        step = next_step(epochs)
        act(functools.partial(describe, epochs, step[-1]))
        return step

    next_step = TFEpochIterator.__next__
    return patched(TFEpochIterator, "__next__", next_and_act)


@functools.cache
def take_shortcuts() -> None:
    """Saves every trial some time. Only for memtune's own processes: the patches last for good."""
    if not SHORTCUTS.is_available():
        return
    from tensorflow.python.autograph.pyct import loader
    from tensorflow.python.framework import op_def_library

    check = op_def_library._SatisfiesTypeConstraint

    def check_if_need_be(dtype: Any, attribute: Any, *args: Any, **kwargs: Any) -> None:
        """Saves an eighth of all tracing, which goes into wording errors that are never raised."""
        if getattr(dtype, "as_datatype_enum", dtype) not in attribute.allowed_values.list.type:
            check(dtype, attribute, *args, **kwargs)

    op_def_library._SatisfiesTypeConstraint = check_if_need_be
    loader.load_source = _load_without_a_file
    _register_kernels()


def _register_kernels() -> None:
    """Fills the tables of kernels, which the first operation of a process spends 0.1 s on.

    No device is looked for. XLA's table has no Python binding, and a build that does not export
    the function fills it later as usual.
    """
    from tensorflow.python.framework import kernels

    with contextlib.suppress(OSError, AttributeError):
        path = Path(tf.sysconfig.get_lib(), "libtensorflow_cc.so.2")
        ctypes.CDLL(os.fspath(path), os.RTLD_NOLOAD)[_REGISTER_XLA_KERNELS]()
    kernels.get_registered_kernels_for_op("AddV2")


def _load_without_a_file(source: str, delete_on_exit: bool) -> tuple[types.ModuleType, str]:
    """Loads AutoGraph's code without the temporary file, which a killed trial would leave."""
    module = types.ModuleType(f"__autograph_generated_file{next(_generated)}")
    filename = module.__file__ = f"{module.__name__}.py"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec"), vars(module))
    sys.modules[module.__name__] = module
    return module, filename

"""A "GPU" that is TensorFlow's real BFC allocator on the CPU, and the stand-in NVML's state.

memtune's own backend code runs unchanged. Only its view of `tf.config` is replaced, with one that
shows the stand-in GPUs and passes their limit and statistics on to the CPU's allocator.

Left alone, that allocator always grows and rounds up. With `bfc.c` preloaded, it takes the options
that TensorFlow would have given to a GPU's.
"""

import os
from pathlib import Path

import tensorflow as tf
from tensorflow.python.eager import context

from memtune.backends.tensorflow import backend

MIB = 2**20
CONTEXT_MIB = 350


class Driver:
    """Writes the file that the stand-in NVML reads."""

    def __init__(self):
        self.path = Path(os.environ["STAND_IN_NVML"])

    def add_gpu(self, uuid, total_mib, name="StandIn"):
        self._append(f"gpu {uuid} {name} {total_mib * MIB}")

    def hold(self, mib, pid, gpu=0, shown_pid=None, shown_bytes=None):
        shown_bytes = mib * MIB if shown_bytes is None else shown_bytes
        self._append(f"process {gpu} {pid} {mib * MIB} {shown_pid or pid} {shown_bytes}")

    def index_of(self, uuid):
        lines = self.path.read_text().splitlines()
        return [line.split()[1] for line in lines if line.startswith("gpu")].index(uuid)

    def _append(self, line):
        with self.path.open("a") as file:
            print(line, file=file)


class _Overlay:
    def __init__(self, real, **replacements):
        self._real = real
        vars(self).update(replacements)

    def __getattr__(self, name):
        return getattr(self._real, name)


def _uuids():
    return [uuid for uuid in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if uuid]


def _list_physical(kind):
    return _uuids() if kind == "GPU" else tf.config.list_physical_devices(kind)


def _get_visible(kind=None):
    return _uuids() if kind == "GPU" else tf.config.get_visible_devices(kind)


def _list_logical(kind):
    return tf.config.list_logical_devices("CPU")


def _get_limit(device):
    if not isinstance(device, str):
        return tf.config.get_logical_device_configuration(device)
    limit = os.environ.get("TF_CPU_BFC_MEM_LIMIT_IN_MB")
    return limit and [tf.config.LogicalDeviceConfiguration(int(limit))]


def _set_limit(device, configurations):
    [configuration] = configurations
    os.environ["TF_CPU_BFC_MEM_LIMIT_IN_MB"] = str(configuration.memory_limit)


def show_gpus():
    os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"
    config = _Overlay(
        tf.config,
        list_physical_devices=_list_physical,
        list_logical_devices=_list_logical,
        set_logical_device_configuration=_set_limit,
        get_logical_device_configuration=_get_limit,
        set_visible_devices=lambda devices, kind: None,
        get_visible_devices=_get_visible,
    )
    backend.tf = _Overlay(tf, config=config)


class StandInTensorFlow(backend.TensorFlow):
    def __init__(self, **listed_as):
        self.listed_as = listed_as

    def limit(self, budget):
        super().limit(budget)
        if not budget.gpu_limits and "STAND_IN_FREE_MIB" in os.environ:  # A GPU's own limit.
            os.environ["TF_CPU_BFC_MEM_LIMIT_IN_MB"] = os.environ["STAND_IN_FREE_MIB"]
        options = context.context().config.gpu_options.experimental
        os.environ["STAND_IN_FRAGMENTATION"] = repr(options.internal_fragmentation_fraction)

    def start(self, budget, settings, seed):
        show_gpus()
        super().start(budget, settings, seed)
        for uuid in _uuids():
            Driver().hold(CONTEXT_MIB, os.getpid(), Driver().index_of(uuid), **self.listed_as)

"""Other accelerators, unified memory, Windows and Keras 2, as far as Linux on a CPU shows them."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

import memtune
from memtune import backends
from memtune.budget.limits import Budget
from memtune.budget.request import BudgetRequest
from memtune.core import notes
from memtune.errors import DeviceError
from memtune.executors.admission import Admission
from memtune.meters import devices, nvml
from memtune.meters.gpu import Gpu
from memtune.meters.machine import Machine
from memtune.process import interpreter
from tests.support import BACKEND, MIB, build_small, digits, only_on, run_cases, run_script


@pytest.fixture(autouse=True)
def _nothing_said_yet():
    notes.say_once.cache_clear()


def test_the_watched_process_is_the_interpreter_and_not_a_launcher(tmp_path, monkeypatch):
    """Python reads ``__PYVENV_LAUNCHER__`` on Linux too, so only the launcher is a stand-in."""
    launcher = tmp_path / "venv" / "bin" / "python"
    launcher.parent.mkdir(parents=True)
    launcher.write_text(f'#!/bin/sh\n"{sys._base_executable}" "$@"\nexit $?\n')
    launcher.chmod(0o755)
    (tmp_path / "venv" / "pyvenv.cfg").write_text(f"home = {Path(sys._base_executable).parent}\n")
    Path("whoami.py").write_text("import os, sys\ndef main(): print(os.getpid(), sys.prefix)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "executable", str(launcher))
    monkeypatch.setattr(interpreter, "_HAS_LAUNCHER", True)
    with interpreter.start("whoami", [], BACKEND, subprocess.PIPE, subprocess.STDOUT) as process:
        assert process.stdout.read().decode().split() == [str(process.pid), str(tmp_path / "venv")]


@pytest.mark.every_backend
def test_native_windows_is_pointed_to_wsl_2_unless_the_backend_has_a_build_for_it(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    with pytest.raises(DeviceError) as raised:
        backends.current().check_usable(0, Budget((Gpu("GPU-a", "RTX", None),), (0,)))
    assert ("WSL 2" in str(raised.value)) == (BACKEND != "torch")
    assert "pip install" not in str(raised.value)


def test_a_trial_on_another_accelerator_says_so_once_and_one_on_the_cpu_does_not(
    monkeypatch, capsys
):
    run_cases(float, project_name="cpu")
    assert "computes on" not in capsys.readouterr().err

    class OnMetal(type(backends.current())):
        def _accelerator(self):
            return "Metal"

    monkeypatch.setattr(backends, "current", OnMetal)
    run_cases(float, [0, 1])
    assert capsys.readouterr().err.count("computes on Metal, whose memory memtune cannot") == 1


@pytest.mark.every_backend
@only_on("torch")
@pytest.mark.parametrize(("gpus", "device"), [([], "cpu"), (None, "mps")])
def test_no_gpus_takes_pytorch_off_apples_gpu(gpus, device, monkeypatch):
    from memtune.backends.torch import backend
    from memtune.compat.torch import runtime

    monkeypatch.setattr(runtime.keras_module("core"), "DEFAULT_DEVICE", "mps")
    monkeypatch.setattr(backend, "_chosen", None)
    torch = backends.current()
    torch.limit(BudgetRequest.parse(gpus=gpus).resolve(torch))
    assert runtime.default_device() == device
    assert torch._accelerator() == (None if device == "cpu" else "mps")


@only_on("tensorflow")
def test_tensorflow_keeps_a_plug_ins_gpu_unless_no_gpus_are_asked_for():
    output = run_script(
        """
        import tensorflow as tf
        from tensorflow.python.eager import context
        from memtune import backends
        from memtune.budget.request import BudgetRequest

        tf.config.list_physical_devices()
        metal = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
        context.context()._physical_devices.append(metal)
        context.context()._visible_device_list.append(metal)
        backend = backends.current()
        for gpus in (None, []):
            backend.limit(BudgetRequest.parse(gpus=gpus).resolve(backend))
            print(backend._accelerator())
        """
    )
    assert output.splitlines()[-2:] == ["its GPU device", "None"]


@pytest.mark.every_backend
def test_a_backend_that_rounds_its_peaks_up_says_so(capsys):
    backends.current()._say_what_is_measured(Budget((Gpu("GPU-a", "RTX", None),), (0,)))
    assert ("are rounded up" in capsys.readouterr().err) == (BACKEND == "jax")


@pytest.mark.parametrize(
    ("gpu", "at_once"),
    [
        (Gpu("GPU-a", "GB10", 120_000 * MIB, is_integrated=True), 3),
        (Gpu("MIG-a", "Slice", 7000 * MIB), 4),
        (Gpu("GPU-a", "Secretive", None), 1),
    ],
)
def test_trials_share_a_gpu_of_which_nvml_gives_no_free_figure(gpu, at_once, monkeypatch, capsys):
    """A trial needs 1600 MiB of the GPU and 868 of the host, which on the first are one memory."""
    monkeypatch.setattr(nvml, "free_bytes", lambda gpu: None)
    monkeypatch.setattr(Machine, "free_bytes", lambda self: 8000 * MIB + self.spare_bytes)
    budget = Budget((gpu,), (0,), (1000 * MIB,), ram_bytes=100 * MIB)
    admission = Admission(budget, 6, spread=False)
    tickets = [admission.enter(False, False, False) for _ in range(6)]
    admission.admit({})
    assert sum(bool(ticket.promised) for ticket in tickets) == at_once
    assert ("one at a time" in capsys.readouterr().err) == (at_once == 1)


@pytest.mark.parametrize(
    ("setting", "count", "mib"),
    [("1", 1, 80), ("1,0", 1, 80), ("1,0", 2, 16), ("MIG-a,MIG-b", 2, 5), ("MIG-a,MIG-c", 2, None)],
)
def test_a_node_is_sized_by_the_gpus_that_ray_gives_out(setting, count, mib, monkeypatch):
    def ask_cuda():
        first = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[0]  # It shows one MIG instance.
        sizes = {"MIG-a": 10, "MIG-b": 5}
        return [Gpu(first, "Slice", sizes[first] * MIB)] if first in sizes else []

    whole = [Gpu("GPU-a", "Small", 16 * MIB), Gpu("GPU-b", "Large", 80 * MIB)]
    monkeypatch.setattr(nvml, "list_gpus", lambda: whole)
    monkeypatch.setattr(devices, "_ask_cuda", ask_cuda)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert devices.smallest_size(count) == (mib and mib * MIB)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == setting


@only_on("tensorflow")
def test_a_missing_keras_2_is_refused_before_anything_is_written():
    output = run_script(
        """
        import keras, memtune

        for call in (
            lambda: memtune.Tuner(lambda hp: keras.Sequential(), "loss"),
            lambda: memtune.run_isolated(float),
            lambda: memtune.estimate(keras.Sequential, batch_size=1),
        ):
            try:
                call()
            except memtune.MemtuneError as error:
                print(error)
        with memtune.track():
            pass
        """,
        env={"TF_USE_LEGACY_KERAS": "1"},
    )
    assert output.count("TF_USE_LEGACY_KERAS selects Keras 2, which is not installed") == 3
    assert os.listdir() == ["script.py"]


def test_a_model_of_keras_2_is_refused_by_name():
    def build(hp=None):
        return type("Sequential", (), {"__module__": "tf_keras.src.engine.sequential"})()

    for call in (lambda: memtune.Tuner(build), lambda: memtune.estimate(build, batch_size=1)):
        with pytest.raises(memtune.MemtuneError, match=r"Keras 2 .*TF_USE_LEGACY_KERAS.* Unset"):
            call()


@pytest.mark.skipif(BACKEND == "tensorflow", reason="Keras is using TensorFlow")
def test_on_another_backend_the_variable_for_keras_2_does_no_harm(monkeypatch):
    monkeypatch.setenv("TF_USE_LEGACY_KERAS", "1")
    tuner = memtune.Tuner(build_small, "loss", max_trials=1)
    tuner.search(*digits(), verbose=0)
    assert list(tuner.memory_table().status) == ["completed"]

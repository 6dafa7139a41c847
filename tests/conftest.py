import ctypes
import gc
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import hypothesis
import psutil
import pynvml
import pytest

from memtune import backends
from memtune.meters import devices, nvml
from memtune.process.launcher import shared_launcher
from tests.basics import trial_processes, wait_until

INSTALLED = backends.installed()
os.environ.setdefault("KERAS_BACKEND", INSTALLED[0])

if "tensorflow" not in INSTALLED:
    collect_ignore = [
        path
        for path in Path(__file__).parent.rglob("test_*.py")
        if re.search(r"^(import tensorflow|from .*(tensorflow|stand_ins))", path.read_text(), re.M)
    ]

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--without-keras", action="store_true", help="make importing Keras an error")


def pytest_configure(config):
    if config.getoption("--without-keras"):
        sys.modules.update(dict.fromkeys(["keras", "keras_tuner", *backends.NAMES]))


def pytest_ignore_collect(collection_path, config):
    """Spares a run of one marker the other files, some of which import another backend."""
    marker = config.getoption("markexpr")
    if marker.isidentifier() and collection_path.match("test_*.py"):
        return f"mark.{marker}" not in collection_path.read_text() or None
    return None


def pytest_runtest_setup():
    """Keras and keras-tuner often collect garbage, which is slow over all that is imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _one_fork_server():
    """Spares each search the seconds that a fork server of its own would take to start."""
    # The command would set this for one test, and each change of it takes a new fork server.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "0")
    shared_launcher().hold()
    yield
    shared_launcher().release()


@pytest.fixture(autouse=True)
def _clean_folder(request, tmp_path, monkeypatch):
    """Runs each test in an empty folder, off any real GPU, and checks that no trial outlives it."""
    monkeypatch.chdir(tmp_path)
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with mock.patch.dict(os.environ):  # The command sets variables, as for a process of its own.
        yield
    wait_until(lambda: not trial_processes(psutil.Process()))


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c():
    """A background job ignores Ctrl-C, and so would every script that a test starts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["fork", "spawn"])
def start_method(request, monkeypatch):
    monkeypatch.setenv("MEMTUNE_START_METHOD", request.param)
    return request.param


@pytest.fixture(scope="session")
def stand_in_libraries(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("the stand-ins for NVIDIA's libraries need a C compiler")
    paths = {}
    for source, name in (("nvml.c", "libnvidia-ml.so.1"), ("cuda.c", "libcuda.so.1")):
        paths[source] = tmp_path_factory.mktemp("stand-in") / name
        source_path = Path(__file__).parent / "stand_ins" / source
        subprocess.run(["cc", "-shared", "-fPIC", "-o", paths[source], source_path], check=True)
    return paths


@pytest.fixture
def driver(stand_in_libraries, tmp_path, monkeypatch):
    """The stand-in NVML under the real binding, with no GPU yet, and the stand-in backend."""
    from tests.stand_ins.gpu import Driver, StandInTensorFlow

    monkeypatch.setenv("STAND_IN_NVML", str(tmp_path / "nvml.txt"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(os.fspath(stand_in_libraries["nvml.c"])))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(nvml, "_started_in_pid", None)
    monkeypatch.setattr(devices, "_ask_cuda", list)
    monkeypatch.setattr(backends, "current", StandInTensorFlow)
    return Driver()

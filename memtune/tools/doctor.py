"""What this machine has, and which of memtune's meters and features work on it.

No backend is loaded in this process, since that would fail just where there is a problem.
"""

import contextlib
import importlib.metadata
import json
import os
import platform
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

import memtune
from memtune import backends
from memtune.compat import keras_2, versions
from memtune.core.text import as_text
from memtune.core.units import to_mib
from memtune.meters import devices, host, nvml
from memtune.meters.gpu import Gpu
from memtune.meters.machine import Machine, usable_cores
from memtune.process import interpreter, launcher
from memtune.tools import version_checks

_PACKAGES = ("keras", "keras-tuner", *backends.NAMES, "optuna", "ray", "nvidia-ml-py")


def examine() -> dict[str, Any]:
    """Returns the findings, as plain data."""
    machine, visible = Machine(), devices.visible_gpus()
    physical = psutil.virtual_memory().total
    reading = host.read_process(os.getpid())
    has_marks = bool(reading and reading.high_water)
    backend = _active_backend()
    return {
        "versions": {
            "memtune": memtune.__version__,
            "python": platform.python_version(),
            **{name: _version(name) for name in _PACKAGES},
            "nvidia driver": nvml.driver_version(),
        },
        "backend": backend,
        "host": {
            "cores": usable_cores(),
            "total_mb": to_mib(physical),
            "container_limit_mb": to_mib(machine.total_bytes)
            if machine.total_bytes < physical
            else None,
            "free_mb": to_mib(machine.free_bytes()),
        },
        "gpus": [_describe(gpu, visible) for gpu in _all_gpus(visible)],
        "meters": {
            "host memory": reading is not None,
            "host memory without library pages": has_marks,
            "spikes between samples": has_marks and host.reset_high_water(),
            "trials forked from a fork server": launcher.start_method() == "fork",
            "free GPU memory (NVML)": any(nvml.free_bytes(gpu) is not None for gpu in visible),
        },
        "checks": _run_checks(backend["name"]),
    }


def _run_checks(backend: str) -> dict[str, Any]:
    """Returns the "problems" that `version_checks` finds, or the "error" if it cannot run."""
    if backend not in backends.installed() or keras_2.why_missing(backend):
        return {"problems": {}, "error": "the backend cannot be used"}
    pipes = subprocess.PIPE, subprocess.PIPE
    with interpreter.start(version_checks.__name__, [], backend, *pipes) as child:
        try:
            output, log = (one.decode(errors="replace") for one in child.communicate())
        finally:
            child.kill()
    if version_checks.MARK not in output:
        last_line = log.strip().rpartition("\n")[2]
        return {"problems": {}, "error": last_line or f"exit code {child.returncode}"}
    return {"problems": json.loads(output.rpartition(version_checks.MARK)[2]), "error": None}


def _active_backend() -> dict[str, Any]:
    """Reads the settings as Keras does. Importing it would fail just where there is a problem."""
    home = os.path.expanduser("~")
    default = Path(home if os.access(home, os.W_OK) else "/tmp", ".keras")
    file = Path(os.path.expanduser(os.environ.get("KERAS_HOME", default)), "keras.json")
    name, source = "tensorflow", "Keras's default"
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        name, source = str(json.loads(file.read_text())["backend"]), str(file)
    if os.environ.get("KERAS_BACKEND"):
        name, source = os.environ["KERAS_BACKEND"], "KERAS_BACKEND"
    return {"name": name, "chosen_by": source}


def judge(findings: dict[str, Any]) -> dict[str, Any]:
    """Says whether memtune is "ready" here, with a "summary" and the "problems" if it is not."""
    problems = list(_problems(findings))
    backend, gpus = findings["backend"]["name"], findings["gpus"]
    visible = sum(gpu["index"] is not None for gpu in gpus)
    if problems:
        summary = "memtune is not ready."
    elif not visible:
        why = "CUDA_VISIBLE_DEVICES hides every GPU" if gpus else "There is no NVIDIA GPU"
        summary = f"memtune is ready, on {backend}. {why}, so a GPU budget limits RAM instead."
    else:
        them = "1 GPU" if visible == 1 else f"{visible} GPUs"
        summary = f"memtune is ready, on {backend} with {them}."
        if "self_test" not in findings:
            summary += f" To check that {backend} can use a GPU, run memtune doctor --self-test."
    return {"ready": not problems, "summary": summary, "problems": problems}


def _problems(findings: dict[str, Any]) -> Iterator[str]:
    name, installed = findings["backend"]["name"], backends.installed()
    if name not in installed:
        what = "is not installed" if name in backends.NAMES else "memtune does not support"
        remedy = (
            f"Set KERAS_BACKEND to {' or '.join(installed)}"
            if installed
            else f"Install one of {', '.join(backends.NAMES)}"
        )
        yield f"Keras is set to use the backend {name!r}, which {what}. {remedy}."
    elif problem := keras_2.why_missing(name):
        yield problem
    elif error := findings["checks"]["error"]:
        yield f"Keras, keras-tuner or {name} cannot be imported: {error}"
    elif problem := findings["checks"]["problems"][versions.RUNNING]:
        yield problem
    for package in ("keras", "keras-tuner"):
        if findings["versions"][package] is None:
            yield f"{package} is not installed. Run pip install {package}."
    if not findings["meters"]["host memory"]:
        yield (
            "A process's memory cannot be read here, so RAM can be neither measured nor limited. "
            "In a container or sandbox, allow access to /proc."
        )
    for result in findings.get("self_test", ()):
        if result["passed"] is False:
            yield f'On {result["backend"]}, the self-test "{result["check"]}" failed.'


def verdict_in_words(verdict: dict[str, Any]) -> str:
    """Writes what `judge` found."""
    lines = [verdict["summary"], *verdict["problems"]]
    return "\n  ".join(["Verdict", *map(as_text, lines)])


def _version(package: str) -> str | None:
    # Such as tensorflow-cpu.
    for name in (package, f"{package}-cpu", f"{package}-macos"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(name)
    return None


def _all_gpus(visible: list[Gpu]) -> list[Gpu]:
    known = {gpu.uuid for gpu in visible}
    return [*visible, *(gpu for gpu in nvml.list_gpus() if gpu.uuid not in known)]


def _describe(gpu: Gpu, visible: list[Gpu]) -> dict[str, Any]:
    return {
        "index": visible.index(gpu) if gpu in visible else None,
        "name": gpu.name,
        "uuid": gpu.uuid,
        "total_mb": to_mib(gpu.total_bytes),
        "free_mb": to_mib(nvml.free_bytes(gpu)),
        "holders": [
            {"pid": pid, "mb": to_mib(size), "command": _command(pid)}
            for pid, size in sorted(nvml.holders(gpu).items(), key=lambda item: -item[1])
        ],
    }


def _command(pid: int) -> str | None:
    with contextlib.suppress(psutil.Error):
        return " ".join(psutil.Process(pid).cmdline()[:3])
    return None


def in_words(findings: dict[str, Any]) -> str:
    """Writes what `examine` found."""
    machine, backend = findings["host"], findings["backend"]
    limit = machine["container_limit_mb"]
    lines = ["Versions"]
    lines += [f"  {name:14} {one or 'not found'}" for name, one in findings["versions"].items()]
    lines += [
        "Backend",
        f"  {as_text(backend['name'])}, chosen by {as_text(backend['chosen_by'])}",
        "Host",
        f"  {machine['cores']} cores, {_mib(machine['total_mb'])}, {_mib(machine['free_mb'])} free",
        f"  The container allows {_mib(limit)}." if limit else "  No container limits its memory.",
        "GPUs",
    ]
    for gpu in findings["gpus"]:
        place = "hidden by CUDA_VISIBLE_DEVICES" if gpu["index"] is None else gpu["index"]
        sizes = f"{_mib(gpu['free_mb'])} free of {_mib(gpu['total_mb'])}"
        lines += [f"  {place}: {as_text(gpu['name'])}, {sizes}", f"     {gpu['uuid']}"]
        for holder in gpu["holders"]:
            command = as_text(holder["command"] or "not in this container")[:60]
            lines.append(f"     process {holder['pid']} holds {_mib(holder['mb'])}: {command}")
    if not findings["gpus"]:
        lines.append("  None of NVIDIA's.")
    lines.append("Meters")
    lines += [
        f"  {'yes' if works else 'no':3} {name}" for name, works in findings["meters"].items()
    ]
    lines.append("With these versions, memtune can")
    if error := findings["checks"]["error"]:
        lines.append(f"  Not checked: {as_text(error)}")
    for purpose, problem in findings["checks"]["problems"].items():
        lines += (
            [f"  no  {purpose}", f"      {as_text(problem)}"] if problem else [f"  yes {purpose}"]
        )
    return "\n".join(lines)


def _mib(size: float | None) -> str:
    return "an unknown amount" if size is None else f"{size:.0f} MiB"

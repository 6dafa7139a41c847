"""Starting a new interpreter in one of memtune's modules, never in the user's script."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import IO, Any

# In a virtual environment on Windows, `sys.executable` only starts the real one, as its child.
_HAS_LAUNCHER = sys.platform == "win32"

_BOOT = """\
import json, os, sys
module, path, handles = json.loads(sys.argv[1])
sys.path[:] = path
if sys.platform == "win32":
    import msvcrt
    handles = [msvcrt.open_osfhandle(handle, os.O_BINARY) for handle in handles]
__import__(module, fromlist=["main"]).main(*handles)
"""


def start(
    module: str,
    descriptors: Sequence[int],
    backend_name: str,
    stdout: int | IO[bytes],
    stderr: int | IO[bytes],
    *labels: str,
) -> "subprocess.Popen[bytes]":
    """Runs `module.main(*descriptors)` in a process that Ctrl-C at the terminal does not reach."""
    return start_attached(
        module,
        descriptors,
        *labels,
        # On PyTorch, importing Keras looks for a GPU. Through CUDA, no fork could then use one.
        env={**os.environ, "KERAS_BACKEND": backend_name, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def start_attached(
    module: str, descriptors: Sequence[int], *labels: str, **options: Any
) -> "subprocess.Popen[bytes]":
    """Runs `module.main(*descriptors)`, by default with this process's terminal and streams."""
    if sys.platform == "win32":
        import msvcrt

        handles = [msvcrt.get_osfhandle(descriptor) for descriptor in descriptors]
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        options["startupinfo"] = subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles})
    else:
        handles = options["pass_fds"] = list(descriptors)
    path = [os.path.abspath(entry) for entry in sys.path]
    flags = ["-P", *["-O"] * sys.flags.optimize, *["-B"] * sys.dont_write_bytecode]
    python = sys.executable
    if _HAS_LAUNCHER and (real := getattr(sys, "_base_executable", python)) != python:
        # As `multiprocessing` does, so that the process that is watched is the one that computes.
        options["env"] = {**options.get("env", os.environ), "__PYVENV_LAUNCHER__": python}
        python = real
    command = [python, *flags, "-c", _BOOT, json.dumps([module, path, handles]), *labels]
    return subprocess.Popen(command, **options)

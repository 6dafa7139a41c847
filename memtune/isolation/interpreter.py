"""Starting a new interpreter in one of memtune's modules, never in the user's script."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import IO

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
) -> "subprocess.Popen[bytes]":
    """Runs `module.main(*descriptors)` in a process that Ctrl-C at the terminal does not reach."""
    if sys.platform == "win32":
        import msvcrt

        handles = [msvcrt.get_osfhandle(descriptor) for descriptor in descriptors]
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        inherited, flags = [], subprocess.CREATE_NEW_PROCESS_GROUP
        startup = subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles})
    else:
        handles = inherited = list(descriptors)
        flags, startup = 0, None
    path = [os.path.abspath(entry) for entry in sys.path]
    options = ["-P", *["-O"] * sys.flags.optimize, *["-B"] * sys.dont_write_bytecode]
    return subprocess.Popen(
        [sys.executable, *options, "-c", _BOOT, json.dumps([module, path, handles])],
        # On PyTorch, importing Keras looks for a card. Through CUDA, no fork could then use one.
        env={**os.environ, "KERAS_BACKEND": backend_name, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
        pass_fds=inherited,
        start_new_session=True,
        creationflags=flags,
        startupinfo=startup,
    )

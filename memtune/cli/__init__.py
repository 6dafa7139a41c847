"""The ``memtune`` command. It exits with 0, with 1 if the work failed, or with 2 for bad usage."""

import contextlib
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from memtune.cli.parser import make_parser
from memtune.core import spelling
from memtune.errors import MemtuneError

# A shell reports these exit codes after SIGINT and SIGPIPE.
_INTERRUPTED, _PIPE_CLOSED = 130, 141

FLAGS = {
    "max_gpu_mb": "--max-gpu-mb",
    "max_ram_mb": "--max-ram-mb",
    "device": "--device",
    "directory": "--directory",
    "input_shape=": "--input-shape",
    "training=False": "--inference",
    "approximate=True": "--approximate",
    'allocation="growth"': "--allocation growth",
    'allocation="reserve"': "--allocation reserve",
    'method="compile"': "--method compile",
    'method="estimate"': "--method estimate",
    "gpus=": "CUDA_VISIBLE_DEVICES",
    "pass gpus=[] or set": "set",
    " To use the CPU, pass gpus=[].": "",  # It is said of devices that no variable hides.
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit code."""
    arguments = make_parser().parse_args(argv)
    with spelling.using(FLAGS):
        return _run_command(arguments)


def _run_command(arguments: Namespace) -> int:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            code: int | None = arguments.command(arguments)
        sys.stdout.flush()
    except MemtuneError as error:
        print(f"memtune: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        with contextlib.suppress(OSError):  # Python would otherwise flush again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    return code or 0


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    print(f"memtune: warning: {message}", file=sys.stderr)

"""Adjusts what a command writes to standard error."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, TextIO

from memtune.core.flags import in_flags


class FlagNamingStream:
    """A stream that rewrites keywords in memtune's messages as flags, such as --max-gpu-mb."""

    def __init__(self, command: str, stream: TextIO) -> None:
        self._command = command
        self._stream = stream

    def write(self, text: str) -> int:
        """Writes text. Text that is not memtune's own, such as a model's output, is not changed."""
        is_own = text.startswith("memtune: ")
        self._stream.write(in_flags(self._command, text) if is_own else text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def quiet_unless_failing() -> Iterator[None]:
    """Holds back what a block writes to standard error, and shows it only if the block raises.

    TensorFlow logs CUDA errors as it loads and starts on a machine without a GPU, and some
    versions do so before they read ``TF_CPP_MIN_LOG_LEVEL``.
    """
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as log:
        try:
            os.dup2(log.fileno(), 2)
            yield
        except Exception:
            log.seek(0)
            os.write(original, log.read())
            raise
        finally:
            os.dup2(original, 2)
            os.close(original)

"""Keeps a backend's start-up noise off a command's standard error."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator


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

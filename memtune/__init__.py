"""keras-tuner with memory under control.

Importing memtune loads no backend. Its one side effect is to default the backends to taking GPU
memory as needed, because otherwise the first tensor in the user's own script would take the whole
GPU from the trials. Set ``MEMTUNE_GROWTH=0`` to switch that off.
"""

import os

import lazy_loader

from memtune import errors  # noqa: F401 - tracebacks show this name, so programs use it

__version__ = "0.1.0"

# The public names are listed in `__init__.pyi`. Each is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

if os.environ.get("MEMTUNE_GROWTH", "").lower() not in ("0", "false", "off", "no"):
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

"""keras-tuner with memory under control.

Importing memtune loads no backend. Its one side effect is to default the backends to taking GPU
memory as needed, because otherwise the first tensor in the user's own script would take the whole
GPU from the trials. Set ``MEMTUNE_GROWTH=0`` to switch that off.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from memtune.errors import BudgetError, MemtuneError

if TYPE_CHECKING:
    from memtune.reporting.project import load_table
    from memtune.tools.batch_size import max_batch_size
    from memtune.tools.callback import MemoryCallback
    from memtune.tools.configuring import configure
    from memtune.tools.estimating import estimate
    from memtune.tools.isolated import min_budget, run_isolated
    from memtune.tools.releasing import release
    from memtune.tools.tracking import track
    from memtune.tuning.algorithms import BayesianOptimization, GridSearch, Hyperband, RandomSearch
    from memtune.tuning.optuna_search import OptunaSearch
    from memtune.tuning.oracles.base import Oracle
    from memtune.tuning.tuner import Tuner

__version__ = "0.1.0"

__all__ = [
    "BayesianOptimization",
    "BudgetError",
    "GridSearch",
    "Hyperband",
    "MemoryCallback",
    "MemtuneError",
    "OptunaSearch",
    "Oracle",
    "RandomSearch",
    "Tuner",
    "configure",
    "estimate",
    "load_table",
    "max_batch_size",
    "min_budget",
    "release",
    "run_isolated",
    "track",
]

_HOMES = {
    "BayesianOptimization": "memtune.tuning.algorithms",
    "GridSearch": "memtune.tuning.algorithms",
    "Hyperband": "memtune.tuning.algorithms",
    "MemoryCallback": "memtune.tools.callback",
    "OptunaSearch": "memtune.tuning.optuna_search",
    "Oracle": "memtune.tuning.oracles.base",
    "RandomSearch": "memtune.tuning.algorithms",
    "Tuner": "memtune.tuning.tuner",
    "configure": "memtune.tools.configuring",
    "estimate": "memtune.tools.estimating",
    "load_table": "memtune.reporting.project",
    "max_batch_size": "memtune.tools.batch_size",
    "min_budget": "memtune.tools.isolated",
    "release": "memtune.tools.releasing",
    "run_isolated": "memtune.tools.isolated",
    "track": "memtune.tools.tracking",
}

if os.environ.get("MEMTUNE_GROWTH", "").lower() not in ("0", "false", "off", "no"):
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'memtune' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

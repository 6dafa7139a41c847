"""Probing every feature, for ``memtune doctor``, which runs `main` in a process of its own."""

import importlib
import importlib.util
import json
import os
import pkgutil

from memtune import compat
from memtune.compat.features import Feature

MARK = "memtune-hooks:"

_BACKENDS = ("tensorflow", "jax", "torch")


def all_features(backend: str) -> list[Feature]:
    """Returns the features of this package that matter while Keras uses that backend."""
    skipped = set(_BACKENDS) - {backend}
    if not importlib.util.find_spec("tensorflow"):
        skipped.add("tf_objects")
    if not importlib.util.find_spec("mlflow"):
        skipped.add("mlflow_state")
    names = [one.name for one in pkgutil.walk_packages(compat.__path__, f"{compat.__name__}.")]
    modules = [importlib.import_module(name) for name in names if name.split(".")[2] not in skipped]
    values = (value for module in modules for value in vars(module).values())
    return list(dict.fromkeys(value for value in values if isinstance(value, Feature)))


def main() -> None:
    """Prints what each feature lacks, as JSON on one line after `MARK`."""
    findings = [
        {
            "feature": feature.name,
            "hooks": [hook.replace(":", ".") for hook in feature.missing],
            "otherwise": feature.otherwise,
        }
        for feature in all_features(os.environ["KERAS_BACKEND"])
    ]
    print(f"\n{MARK}{json.dumps(findings)}", flush=True)
    os._exit(0)  # Unloading a backend takes a second.

"""MLflow's settings, active runs and autologging, which a trial takes over from its caller."""

import atexit
import importlib
import sys
from dataclasses import dataclass
from typing import Any, Self

from memtune.compat import versions

_FLUENT, _AUTOLOGGING = "mlflow.tracking.fluent", "mlflow.utils.autologging_utils"


@dataclass(frozen=True)
class MlflowState:
    """That state of one process, at one moment.

    Attributes:
        autologging: The arguments of `autolog`, by the module that it is of, in the order of calls.
    """

    tracking_uri: str | None
    registry_uri: str | None
    experiment_id: str | None
    runs: list[Any]
    autologging: dict[str, dict[str, Any]]

    @classmethod
    @versions.needed_to(versions.COPYING)
    def capture(cls, with_autologging: bool) -> Self | None:
        """Reads this process's state; `None` if it has not used MLflow."""
        if (fluent := sys.modules.get(_FLUENT)) is None:
            return None
        mlflow = sys.modules["mlflow"]
        tracking = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
        registry = mlflow.get_registry_uri()
        state = cls(
            tracking,
            None if registry == mlflow.get_tracking_uri() else registry,
            fluent._active_experiment_id,
            list(_active_runs()),
            _autologging() if with_autologging else {},
        )
        return state if any(vars(state).values()) else None

    @property
    def imports(self) -> list[str]:
        """The modules that `take_over` needs."""
        return ["mlflow", *self.autologging]

    def take_over(self) -> None:
        """Applies it in a fresh process. The caller's runs stay open when that process ends."""
        mlflow = importlib.import_module("mlflow")
        if self.tracking_uri:
            mlflow.set_tracking_uri(self.tracking_uri)
        if self.registry_uri:
            mlflow.set_registry_uri(self.registry_uri)
        vars(sys.modules[_FLUENT])["_active_experiment_id"] = self.experiment_id
        runs = _active_runs()
        runs[:] = self.runs
        atexit.register(self._let_go, runs)  # It runs before MLflow's own, which ends the last run.
        for module, arguments in self.autologging.items():
            importlib.import_module(module).autolog(**arguments)

    def _let_go(self, runs: list[Any]) -> None:
        runs[:] = [run for run in runs if not any(run is one for one in self.runs)]


def _active_runs() -> list[Any]:
    runs: list[Any] = sys.modules[_FLUENT]._active_run_stack.get()
    return runs


def _autologging() -> dict[str, dict[str, Any]]:
    """`mlflow.autolog()` comes first. Of two that patch one method, the later one holds."""
    settings = importlib.import_module(_AUTOLOGGING).AUTOLOGGING_INTEGRATIONS
    patched = list(importlib.import_module(f"{_AUTOLOGGING}.safety")._AUTOLOGGING_PATCHES)
    calls = {}
    for name in dict.fromkeys(
        ["mlflow", *(one for one in settings if one not in patched), *patched]
    ):
        module = "mlflow" if name == "mlflow" else f"mlflow.{name}"
        if (arguments := dict(settings.get(name, {}))) and module in sys.modules:
            arguments.pop("globally_configured", None)
            calls[module] = arguments
    return calls

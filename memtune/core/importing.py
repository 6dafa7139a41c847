"""Acting when a library is imported, without being the one to import it."""

import contextlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from types import ModuleType

from memtune.core.patching import patched

Around = Callable[[], AbstractContextManager[object]]


def around_import(name: str, around: Around) -> None:
    """Runs a module's first import inside `around()`; if that is over, just the context."""
    if name in sys.modules:
        with around():
            return
    sys.meta_path.insert(0, _Finder(name, around))


def after_import(name: str, act: Callable[[], None]) -> None:
    """Calls `act` once a module has been imported, which may be at once."""

    @contextlib.contextmanager
    def around() -> Iterator[None]:
        yield
        act()

    around_import(name, around)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, around: Around) -> None:
        self._name: str | None = name
        self._around = around

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != self._name:
            return None
        with patched(self, "_name", None):
            spec = importlib.util.find_spec(fullname)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_inside(module: ModuleType) -> None:
            self._name = None
            with self._around():
                execute(module)

        spec.loader.exec_module = execute_inside  # type: ignore[method-assign]
        return spec

"""Renaming a library's private name in a running process, as a new release of it might.

The library's own code is renamed too, so it goes on working, and only memtune is left behind.
"""

import inspect
import os
import pkgutil
import sys
import types
from pathlib import Path

import pytest

from memtune.compat import features
from memtune.core import importing

SUFFIX = "_renamed"


def rename(patch, name, *paths):
    """Renames `name` in these modules, classes or functions, and in the objects that they hold."""
    for owner in {id(one): one for path in paths for one in _parts(_find(path))}.values():
        if isinstance(owner, types.FunctionType):
            patch.setattr(owner, "__code__", _renamed(owner.__code__, name))
        elif name in vars(owner):
            patch.setattr(owner, name + SUFFIX, vars(owner)[name], raising=False)
            patch.delattr(owner, name)
    forget_probes()


def _find(path):
    return pkgutil.resolve_name(path)


def _parts(owner):
    if isinstance(owner, property):
        for function in (owner.fget, owner.fset):
            yield from _parts(function)
    elif isinstance(owner, types.FunctionType):
        yield from (one for one in (owner, inspect.unwrap(owner)) if inspect.isfunction(one))
    elif isinstance(owner, type):
        for base in owner.__mro__[:-1]:
            yield base
            for member in list(vars(base).values()):
                if not isinstance(member, type):
                    yield from _parts(member)
    elif isinstance(owner, types.ModuleType):
        yield owner
        for member in list(vars(owner).values()):
            if getattr(member, "__module__", None) == owner.__name__:
                yield from _parts(member)
                if type(member).__module__ == owner.__name__ and hasattr(member, "__dict__"):
                    yield member


def _renamed(code, name):
    def new(one):
        if isinstance(one, types.CodeType):
            return _renamed(one, name)
        return name + SUFFIX if isinstance(one, str) and one == name else one

    names, constants = tuple(map(new, code.co_names)), tuple(map(new, code.co_consts))
    return code.replace(co_names=names, co_consts=constants)


def forget_probes():
    """Makes this process probe and warn again, as a new one would."""
    features._warn_once.cache_clear()
    features._quiet.clear()
    for name, module in list(sys.modules.items()):
        if name.startswith("memtune.compat"):
            for value in vars(module).values():
                if isinstance(value, features.Feature):
                    vars(value).pop("missing", None)


def rename_on_import(library, name, *paths):
    importing.after_import(library, lambda: rename(pytest.MonkeyPatch(), name, *paths))


def rename_in_new_processes(patch, *renames):
    """Has each new interpreter call `rename_on_import` with each of these tuples."""
    folder = Path("site").absolute()
    folder.mkdir()
    calls = "".join(f"rename_on_import(*{one!r})\n" for one in renames)
    source = f"from {__name__} import rename_on_import\n{calls}"
    (folder / "sitecustomize.py").write_text(source)
    patch.setenv("PYTHONPATH", os.pathsep.join([str(folder), str(Path(__file__).parents[2])]))

"""Loading a model from a file, to estimate it."""

import contextlib
import functools
import importlib
import json
import os
import re
import sys
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import keras

from memtune.core.text import as_text
from memtune.errors import ArgumentError, MemtuneError

_KINDS = re.compile("layer|loss|metric|optimizer|activation|initializer|regularizer|constraint")
_IN_PYTHON = "load it in Python, and pass the model to memtune.estimate"


@dataclass(frozen=True)
class _Custom:
    """A class or function that a file refers to, and that is not Keras's own.

    Attributes:
        key: What Keras looks it up by: its name, or "package>name" if it was registered.
        kind: What the model uses it as, such as "layer" or "loss".
        module: Where it was defined, if the file says.
    """

    key: str
    name: str
    kind: str
    module: str | None = None

    def __str__(self) -> str:
        return f"the {self.kind} {as_text(self.name)}"


def loader(path: Path, training: bool, modules: Sequence[str] = ()) -> Callable[[], keras.Model]:
    """Returns a function that loads a ``.keras`` file, in which no code is run.

    Args:
        modules: Those that define its custom objects, by name or as the paths of Python files.

    Raises:
        MemtuneError: If the file cannot be loaded so.
    """
    if not zipfile.is_zipfile(path):
        raise MemtuneError(
            f"Keras cannot load {as_text(path.name)}, because it is damaged or is no Keras 3 "
            'model. Write it again with model.save("model.keras").'
        )
    return functools.partial(_load, path.resolve(), training, modules)


def _load(path: Path, training: bool, names: Sequence[str]) -> keras.Model:
    modules = [_import(name) for name in names]
    needed = list(dict.fromkeys(_customs_in(_read_config(path, training), "model")))
    # Only those that the file names: a module's `tanh` from NumPy must not replace Keras's.
    found = {
        one.key: getattr(module, one.name)
        for one in needed
        for module in sorted(modules, key=lambda module: module.__name__ == one.module)
        if callable(getattr(module, one.name, None))
    }
    try:
        with warnings.catch_warnings():  # An estimate needs no values.
            warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
            model = keras.saving.load_model(path, found, compile=training, safe_mode=True)
    except Exception as error:
        missing = [one for one in needed if not keras.saving.get_registered_object(one.key, found)]
        raise MemtuneError(_explain(as_text(path.name), missing, names, error)) from None
    if not isinstance(model, keras.Model):
        raise ArgumentError(_not_a_model(as_text(path.name), model))
    if training and not model.compiled:
        raise ArgumentError(
            f"{as_text(path.name)} was saved without a loss and an optimizer. Save it after "
            "model.compile, or pass --inference."
        )
    return model


def _import(given: str) -> ModuleType:
    name, folder = given.strip(), os.getcwd()
    absent = ArgumentError(
        "--import takes a module that is installed or in the current directory, or a Python "
        f"file; there is no {as_text(given) or 'name'}."
    )
    if name.endswith(".py") and os.path.isfile(name):
        folder, name = os.path.split(os.path.abspath(name).removesuffix(".py"))
    elif name.endswith(".py") or not all(name.split(".")):
        raise absent
    sys.path[:0] = [folder, os.getcwd()]
    importlib.invalidate_caches()
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Standard output may have to be JSON.
            return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise absent from None
        raise MemtuneError(
            f"Importing {as_text(given)} raised {type(error).__name__}: {_one_line(error)}. "
            'Correct that, or move the code that it runs under if __name__ == "__main__".'
        ) from None


def _read_config(path: Path, training: bool) -> Any:
    """Returns `None` for a damaged file, of which Keras has more to say."""
    with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:
        config = json.loads(archive.read("config.json"))
        return config if training else {**config, "compile_config": None}
    return None


def _customs_in(config: Any, kind: str) -> Iterator[_Custom]:
    if isinstance(config, list):
        for one in config:
            yield from _customs_in(one, kind)
    if not isinstance(config, dict):
        return
    if custom := _as_custom(config, kind):
        yield custom
    for key, value in config.items():
        match = _KINDS.search(key)
        yield from _customs_in(value, match[0] if match else kind if key == "config" else "object")


def _as_custom(config: dict[str, Any], kind: str) -> _Custom | None:
    name, inner, module = config.get("class_name"), config.get("config"), config.get("module")
    if not isinstance(name, str) or inner is None:
        return None
    if name == "Lambda" and '"__lambda__"' in json.dumps(inner):
        return _Custom("", str(inner.get("name")), "Lambda layer")
    if name.startswith("__") or str(module).partition(".")[0] == "keras":
        return None
    if name != "function":
        return _Custom(str(config.get("registered_name") or name), name, kind, module)
    name = str(inner).rpartition(">")[2]
    if module == "builtins":  # Up to Keras 3.15 every function is said to be from there.
        if any(hasattr(home, name) for home in (keras.activations, keras.losses, keras.metrics)):
            return None
        module = None
    return _Custom(str(inner), name, "function" if kind == "object" else kind, module)


def _explain(file: str, missing: list[_Custom], imported: Sequence[str], error: Exception) -> str:
    if lambdas := [one for one in missing if not one.key]:
        return (
            f"Keras cannot load {file} in safe mode, because there is Python code in "
            f"{_listed(lambdas)}. If you trust the file, {_IN_PYTHON}."
        )
    if not missing:
        cause: BaseException = error
        while inner := cause.__cause__ or (not cause.__suppress_context__ and cause.__context__):
            cause = inner
        return f"Keras cannot load {file}: {_one_line(cause)}. If your own code can, {_IN_PYTHON}."
    homes = [one.module for one in missing if one.module not in (None, "__main__", *imported)]
    flags = " ".join(f"--import {as_text(home)}" for home in dict.fromkeys(homes))
    tried = f" or of {', '.join(map(as_text, imported))}" if imported else ""
    return (
        f"Keras cannot load {file}, because it needs code that is not part of Keras{tried}: "
        f"{_listed(missing)}. Name each module that defines such code, with "
        f"{flags or '--import MODULE'}."
    )


def _not_a_model(file: str, saved: object) -> str:
    name = as_text(type(saved).__name__)
    if isinstance(saved, keras.Layer):
        return (
            f"{file} holds a single layer, {name}, and not a model. Save a model that contains it, "
            "such as keras.Sequential([keras.Input(shape), layer])."
        )
    return f"{file} holds an object of type {name}, and not a model. Save one with model.save."


def _listed(customs: list[_Custom]) -> str:
    *others, last = dict.fromkeys(map(str, customs))
    return f"{', '.join(others)} and {last}" if others else last


def _one_line(error: BaseException) -> str:
    """Leaves out the whole configuration, which Keras appends to many of its errors."""
    text = re.split(r"Full (?:object )?config|config=\{|List of objects", str(error))[0]
    return as_text(" ".join(text.split())).rstrip(".: ") or type(error).__name__

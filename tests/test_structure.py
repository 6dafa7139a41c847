"""Imports point down the list of layers, and libraries stay behind their one gateway."""

import ast

import pytest

from tests.support import ROOT

LAYERS = (
    "__main__ cli tuning tools reporting executors estimation serialize backends compat process "
    "meters storage core errors"
)
MODULES = sorted((ROOT / "memtune").rglob("*.py"))


def name_of(path):
    return path.relative_to(ROOT / "memtune").as_posix()


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    rank = LAYERS.split().index
    upward = [
        (name_of(path), imported)
        for path in MODULES
        if name_of(path) != "__init__.py"
        for imported in imports_of(path)
        if imported.startswith("memtune.")
        and rank(imported.split(".")[1]) < rank(name_of(path).split("/")[0].removesuffix(".py"))
    ]
    assert upward == []


@pytest.mark.parametrize(
    ("library", "allowed"),
    [
        ("tensorflow", ("backends/tensorflow/", "serialize/tensorflow/", "compat/")),
        ("jax", ("backends/jax/", "serialize/jax_objects.py", "compat/")),
        ("torch", ("backends/torch/", "serialize/torch_objects.py", "compat/")),
        ("ray", ("executors/ray/",)),
        ("keras_tuner.src", ("compat/",)),
        ("keras_tuner", ("tuning/", "compat/", "tools/hypermodels.py", "cli/demo.py")),
        (
            "keras",
            (
                *("tuning/", "tools/", "estimation/", "serialize/", "backends/", "compat/"),
                *("executors/inline.py", "cli/demo.py"),
            ),
        ),
        ("pynvml", ("meters/nvml.py",)),
    ],
)
def test_a_library_is_imported_only_where_it_belongs(library, allowed):
    users = {
        name_of(path)
        for path in MODULES
        for imported in imports_of(path)
        if f"{imported}.".startswith(f"{library}.")
    }
    assert users
    assert [name for name in users if not name.startswith(allowed)] == []

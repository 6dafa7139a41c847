"""Imports point down the list of layers, and other libraries' internals stay in `compat`."""

import ast
import graphlib
import re

import pytest

from tests.basics import ROOT

LAYERS = (
    "__main__ cli tuning trial descriptions tools reporting executors training estimation "
    "serialize backends compat process storage budget meters core errors"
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


def test_no_modules_import_each_other():
    names = {f"memtune.{name_of(path)[:-3]}".replace("/", "."): path for path in MODULES}
    graph = {
        name: {one if one in names else one.rpartition(".")[0] for one in imports_of(path)}
        & {*names}
        for name, path in names.items()
        if not name.startswith("memtune.backends.")  # The interface names what it returns.
    }
    graphlib.TopologicalSorter(graph).prepare()  # It raises, and names the cycle.


def test_no_module_names_a_higher_layer_in_text():
    rank = LAYERS.split().index
    upward = [
        (name_of(path), node.value)
        for path in MODULES
        if "/" in name_of(path)
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        if (named := re.match(rf"memtune\.({LAYERS.replace(' ', '|')})\b", node.value))
        and rank(named[1]) < rank(name_of(path).split("/")[0])
    ]
    assert upward == []


def test_running_a_task_does_not_depend_on_how_it_trains():
    own = (path for path in MODULES if name_of(path).startswith("executors/"))
    imported = {name for path in own for name in imports_of(path)}
    assert not [one for one in imported if one.startswith(("memtune.training", "memtune.estim"))]


@pytest.mark.parametrize(
    ("library", "allowed"),
    [
        ("tensorflow", ("backends/tensorflow/", "serialize/tensorflow/", "compat/")),
        ("jax", ("backends/jax/", "serialize/jax_objects.py", "compat/")),
        ("torch", ("backends/torch/", "serialize/torch_objects.py", "compat/")),
        ("ray", ("executors/ray/",)),
        ("keras_tuner.src", ("compat/",)),
        (
            "keras_tuner",
            (
                "tuning/",
                "trial/",
                "descriptions/arguments.py",
                "descriptions/declarations.py",
                "compat/",
                "tools/hypermodels.py",
                "cli/demo.py",
            ),
        ),
        (
            "keras",
            (
                *(
                    "tuning/",
                    "trial/",
                    "descriptions/",
                    "tools/",
                    "training/",
                    "estimation/",
                    "serialize/",
                    "backends/",
                    "compat/",
                ),
                *("executors/inline.py", "cli/demo.py", "cli/self_test/"),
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


LIBRARIES = ("keras", "keras_tuner", "tensorflow", "jax", "jaxlib", "torch")
PRIVATE_NAME = r"_(?!_)\w+"
PRIVATE_MODULE = re.compile(
    rf"(keras|keras_tuner)\.src\b|tensorflow\.(python|compiler|core|__internal__)\b"
    rf"|({'|'.join(LIBRARIES)})(\.\w+)*\.{PRIVATE_NAME}"
)
# memtune's own objects, and the user's Optuna study.
MAY_BE_PATCHED = ("self", "in_use", "recorder", "self.study")
ALLOWED = {
    "atexit._run_exitfuncs",
    "sys._base_executable",
    "os._exit",
    "_asdict",
    "_fields",
    "_make",
    "_replace",
    "torch.backends.cudnn",  # Assigning to its attributes is how PyTorch is configured.
}


def own_names():
    """Returns the private names that memtune defines outside `compat`."""
    names = set()
    for path in MODULES:
        for node in (
            ast.walk(ast.parse(path.read_text())) if not name_of(path).startswith("compat/") else ()
        ):
            if isinstance(node, ast.FunctionDef):
                names.add(node.name)
            elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store):
                names.add(ast.unparse(node).removeprefix("self."))
    return names


def hooks_in(source, own):
    """Yields each private import, private attribute and patch in some source code."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                imported[alias.asname or alias.name.partition(".")[0]] = prefix + alias.name

    def in_full(node):
        first, dot, rest = ast.unparse(node).partition(".")
        return imported.get(first, first) + dot + rest

    def is_of_library(node):
        return in_full(node).partition(".")[0] in LIBRARIES and in_full(node) not in ALLOWED

    def is_private(owner, name):
        if not isinstance(name, str) or not re.fullmatch(PRIVATE_NAME, name):
            return False
        is_own = ast.unparse(owner) in ("self", "cls", "super()", "vars(self)") and name in own
        return not (is_own or {name, f"{in_full(owner)}.{name}"} & ALLOWED)

    yield from filter(PRIVATE_MODULE.match, imported.values())
    for node in nodes:
        is_hook = False
        if isinstance(node, ast.Constant):
            is_hook = isinstance(node.value, str) and PRIVATE_MODULE.match(node.value)
        elif isinstance(node, ast.Attribute):
            is_written = not isinstance(node.ctx, ast.Load)
            is_hook = is_private(node.value, node.attr) or PRIVATE_MODULE.fullmatch(in_full(node))
            is_hook = is_hook or (is_written and is_of_library(node.value))
            is_hook = is_hook or (is_written and node.attr == "__class__")
        elif isinstance(node, ast.Subscript):
            is_hook = is_private(node.value, getattr(node.slice, "value", None))
        elif isinstance(node, ast.Dict):
            is_hook = any(is_private(node, getattr(key, "value", None)) for key in node.keys)
        elif isinstance(node, ast.Call) and node.args:
            call, owner = ast.unparse(node.func), node.args[0]
            names = [getattr(one, "value", None) for one in node.args[:2]]
            if call in ("getattr", "hasattr", "setattr", "delattr", "patched"):
                is_hook = is_private(owner, names[-1])
            elif call.endswith((".get", ".pop", ".setdefault", "attrgetter", "methodcaller")):
                is_hook = is_private(getattr(node.func, "value", node.func), names[0])
            if call in ("setattr", "delattr"):
                is_hook = is_hook or is_of_library(owner)
            elif re.search(r"\b(patched|patch(\.\w+)?)$", call):
                is_hook = is_hook or ast.unparse(owner) not in MAY_BE_PATCHED
        if is_hook:
            yield ast.unparse(node)


def test_private_names_and_patches_of_other_libraries_stay_in_compat():
    own = own_names()
    found = {
        (name_of(path), hook)
        for path in MODULES
        if not name_of(path).startswith(("compat/", "core/patching.py"))
        for hook in hooks_in(path.read_text(), own)
    }
    assert sorted(found) == []


@pytest.mark.parametrize(
    "source",
    [
        "from keras.src.utils import tracking",
        "from keras_tuner.src.engine import trial",
        "import tensorflow.python.eager.context",
        "from jax._src import xla_bridge",
        "from torch.utils import _pytree",
        "importlib.import_module('keras.src.backend')",
        "import keras; keras.src.backend",
        "model._flatten_layers()",
        "self._populate_initial_space()",
        "getattr(dataset, '_tensors', ())",
        "vars(variable)['_value']",
        "vars(variable).get('_trainable')",
        "{**vars(loader), '_iterator': None}",
        "patched(model, 'train_step', step)",
        "mock.patch.object(keras.Model, 'fit', fit)",
        "import keras; keras.Model.fit = fit",
        "import tensorflow as tf; setattr(tf.data.Dataset, 'map', wrapped)",
        "variable.__class__ = Deferred",
    ],
)
def test_each_kind_of_hook_would_be_found(source):
    assert list(hooks_in(source, own=set()))

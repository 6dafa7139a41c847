"""Each hook is there, its removal is noticed, and no private name is used without a probe."""

import ast
import dataclasses
import json
import pkgutil
import re
import types

import pytest

from memtune.cli import main
from memtune.compat import survey
from memtune.compat.features import Feature
from memtune.errors import MemtuneError
from memtune.tools import doctor
from tests.compat import renaming
from tests.support import BACKEND, ROOT, run_script

FEATURES = survey.all_features(BACKEND)
HOOKS = [pytest.param(one, hook, id=hook) for one in FEATURES for hook in one.hooks]


@pytest.fixture(autouse=True)
def _probed_afresh():
    yield
    renaming.forget_probes()


def remove(patch, hook):
    mentioned, _, path = hook.rpartition(" in ")
    if mentioned:
        renaming.rename(patch, mentioned, path)
        return
    owner_path, separator, name = re.split(r"([:.])(?=\w+$)", path)
    try:
        owner = pkgutil.resolve_name(owner_path + ":" * (separator == ":"))
    except ImportError:  # Its place in another release.
        return
    for holder in getattr(owner, "__mro__", [owner]):
        if name in vars(holder):
            patch.delattr(holder, name)
    if hasattr(owner, name):  # Its owner makes attributes on demand.
        parent, _, last = owner_path.rpartition(".")
        patch.setattr(pkgutil.resolve_name(parent), last, types.SimpleNamespace())


@pytest.mark.parametrize(("feature", "hook"), HOOKS)
def test_the_removal_of_each_hook_is_noticed(feature, hook):
    assert feature.missing == []
    with pytest.MonkeyPatch.context() as patch:
        for alternative in hook.split(" or "):
            remove(patch, alternative)
        missing = dataclasses.replace(feature).missing
    assert hook in missing


def test_a_feature_warns_once_with_the_versions_or_refuses():
    optional = Feature("fly", ("json:loads", "json:_gone", "no_such_module:x"), "It walks.")
    with pytest.warns(UserWarning, match="memtune cannot fly") as caught:
        assert [optional.is_available(), optional.is_available()] == [False, False]
    [warning] = caught
    expected = r"because json._gone, no_such_module.x are missing with keras 3\..*\. It walks\."
    assert re.search(expected, str(warning.message))
    with pytest.raises(MemtuneError, match=r"cannot fly, because json\._gone is missing"):
        Feature("fly", ("json:_gone",)).is_available()


COMPAT = sorted((ROOT / "memtune" / "compat").rglob("*.py"))


@pytest.mark.parametrize("path", COMPAT, ids=lambda path: path.relative_to(ROOT).as_posix())
def test_no_private_module_is_needed_to_import_a_module_of_hooks(path):
    imports = []
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            imports += [f"{getattr(node, 'module', '')}.{one.name}" for one in node.names]
    private = r"^\.?(keras\.src|keras_tuner\.src|tensorflow\.(python|compiler)|(jax|torch).*\._)"
    assert [name for name in imports if re.search(private, name)] == []


def test_every_private_attribute_that_is_used_is_probed():
    nodes = [node for path in COMPAT for node in ast.walk(ast.parse(path.read_text()))]
    texts = [one.value for one in nodes if isinstance(one, ast.Constant)]
    probed = {
        name
        for text in texts
        if isinstance(text, str) and re.fullmatch(r"[\w.:]+( in [\w.:]*| or [\w.:]+)?", text)
        for name in re.findall(r"\w+", text)
    }
    used = {
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute)
        and re.fullmatch(r"_[^_]\w*", node.attr)
        and ast.unparse(node.value) not in ("self", "os")
    }
    assert used - probed == set()


def test_probing_does_not_start_the_backend():
    output = run_script(
        """
        from memtune import backends
        from memtune.compat import survey

        backend = backends.current()
        missing = [hook for one in survey.all_features(backend.name) for hook in one.missing]
        print(missing, backend.has_touched_driver())
        """
    )
    assert output.endswith("[] False\n")


def test_the_doctor_lists_the_hooks_that_are_missing(monkeypatch, capsys):
    hook = ("keras", "_initialize_with_initializer", "keras:Variable")
    renaming.rename_in_new_processes(monkeypatch, hook)
    assert main(["doctor", "--json"]) == 0
    findings = json.loads(capsys.readouterr().out)
    [missing] = findings["hooks"]["missing"]
    assert missing["hooks"] == ["keras.Variable._initialize_with_initializer"]
    shown = doctor.in_words(findings)
    assert "memtune cannot estimate memory before training. Every trial trains" in shown
    assert "missing: keras.Variable._initialize_with_initializer" in shown
    missing["otherwise"] = None
    assert "cannot estimate memory" in doctor.judge(findings)["problems"][0]

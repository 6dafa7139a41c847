"""A keras-tuner that lacks one of the private names that memtune uses."""

import os
import pkgutil
import re
import shutil
import warnings
from pathlib import Path

import keras
import keras_tuner
import pytest

import memtune
from memtune.compat import chief_hooks, features, oracle_hooks, tuner_files, tuner_hooks
from tests.support import ROOT, Scripted, classifier, digits, run_script, scoring

FEATURES = [
    one
    for module in (oracle_hooks, tuner_files, tuner_hooks)
    for one in vars(module).values()
    if isinstance(one, features.Feature)
]
OPTIONAL = [feature for feature in FEATURES if feature.otherwise]
REQUIRED = [feature for feature in FEATURES if not feature.otherwise]


def each_hook(chosen):
    cases = [pytest.param(one, hook, id=hook) for one in chosen for hook in one.hooks]
    return pytest.mark.parametrize(("feature", "hook"), cases)


def owner_of(hook):
    """Returns the module, class or instance that defines a hook, and the hook's name there."""
    path, name = re.fullmatch(r"(.*)[.:](\w+)", hook).groups()
    owner = pkgutil.resolve_name(path)
    return next(one for one in getattr(owner, "__mro__", [owner]) if name in vars(one)), name


@pytest.fixture
def probe_without(feature):
    """Has a feature probed while a hook is gone. It comes back, as keras-tuner itself needs it."""

    def probe(hook):
        vars(feature).pop("missing", None)
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(*owner_of(hook))
            assert hook in feature.missing

    yield probe
    vars(feature).pop("missing", None)


def test_the_installed_keras_tuner_has_every_hook():
    assert [feature.name for feature in (*FEATURES, chief_hooks.WAITING) if feature.missing] == []


@each_hook(REQUIRED)
def test_without_a_required_hook_the_tuner_refuses_and_writes_nothing(feature, hook, probe_without):
    probe_without(hook)
    expected = rf"cannot {feature.name}.*{owner_of(hook)[1]} is missing.*keras-tuner \d"
    with pytest.raises(memtune.MemtuneError, match=expected):
        memtune.Hyperband(lambda hp: classifier(), "loss")
    with pytest.raises(memtune.MemtuneError, match=expected):
        memtune.Tuner(keras_tuner.oracles.HyperbandOracle("loss"), lambda hp: classifier())
    assert os.listdir() == []


@each_hook([oracle_hooks.BRACKETS])
def test_only_hyperband_needs_its_brackets(feature, hook, probe_without):
    probe_without(hook)
    tuner = scoring(lambda hp: 1.0)(max_trials=1, isolation="inline")
    tuner.search(verbose=0)
    assert list(tuner.memory_table().score) == [1]


class Untrained(keras_tuner.HyperModel):
    def build(self, hp):
        hp.Int("x", 0, 99)
        return keras.Sequential()

    def fit(self, hp, model, **kwargs):
        return float(hp["x"])


@each_hook(OPTIONAL)
def test_without_an_optional_hook_a_search_runs_with_one_warning(feature, hook, probe_without):
    probe_without(hook)
    with warnings.catch_warnings(record=True, action="always") as seen:
        tuner = memtune.Tuner(Untrained(), max_trials=2, isolation="inline", overwrite=True)
        tuner.search()
    [message] = [str(one.message) for one in seen if "memtune cannot" in str(one.message)]
    assert re.search(rf"cannot {feature.name}.*{owner_of(hook)[1]} .*keras-tuner \d", message)
    assert list(tuner.memory_table().status) == ["completed"] * 2


def keras_tuner_with_renamed(*names):
    """Copies keras-tuner with other spellings of some names, and returns how to import the copy."""
    copy = Path("renamed", "keras_tuner").absolute()
    source = Path(keras_tuner.__file__).parent
    shutil.copytree(source, copy, ignore=shutil.ignore_patterns("__pycache__"))
    pattern = re.compile(rf"(?<!shutil\.)(?<!gfile\.)\b({'|'.join(names)})\b")
    for path in copy.rglob("*.py"):
        path.write_text(pattern.sub(r"\1_renamed", path.read_text()))
    return {"PYTHONPATH": os.pathsep.join([str(copy.parent), str(ROOT)])}


def test_with_every_optional_hook_renamed_a_search_still_trains_measures_and_prunes():
    env = keras_tuner_with_renamed(
        *("Display", "_display", "SaveBestEpoch", "save_json", "load_json", "rmtree"),
        *("_try_build", "_build_and_fit_model", "_register", "validate_trial_results"),
        "_get_best_value_and_best_epoch_from_history",
    )
    output = run_script(
        """
        import memtune
        from tests.support import classifier, digits, touch

        def build(hp):
            touch(hp.Choice("mib", [1, 600, 2]))
            return classifier()

        tuner = memtune.GridSearch(build, "loss", max_ram_mb=300, overwrite=True)
        tuner.search(*digits())
        table = tuner.memory_table()
        print(list(table.status), table.peak_ram_mb.notna().all(), len(tuner.get_best_models(9)))
        """,
        env=env,
    )
    assert "['completed', 'pruned', 'completed'] True 2" in output
    assert [output.count(f"cannot {one.name}") for one in OPTIONAL] == [1] * len(OPTIONAL), output


def test_with_every_required_hook_renamed_memtune_imports_and_then_refuses():
    names = [owner_of(hook)[1] for feature in REQUIRED for hook in feature.hooks]
    output = run_script(
        """
        import memtune
        for create in (memtune.Tuner, memtune.Oracle):
            try:
                create()
            except memtune.MemtuneError as error:
                print(error)
        """,
        env=keras_tuner_with_renamed(*names),
    )
    assert f"cannot {tuner_hooks.TRIALS.name}" in output
    assert f"cannot {oracle_hooks.BOOKKEEPING.name}" in output


def test_no_patch_outlives_a_search():
    def current():
        places = [owner_of(hook) for feature in FEATURES for hook in feature.hooks]
        places += [(keras.Model, "load_weights"), (keras.backend, "clear_session")]
        return [getattr(*place) for place in places]

    before = current()
    oracle = Scripted([0], objective=keras_tuner.Objective("peak_ram_mb", "min"))
    tuner = memtune.Tuner(oracle, lambda hp: classifier(), isolation="inline", overwrite=True)
    build = tuner.hypermodel.build
    tuner.search(*digits(), verbose=0)
    tuner.get_best_models()
    assert current() == before
    assert tuner.hypermodel.build == build
    assert [name for name, value in vars(oracle).items() if callable(value)] == []

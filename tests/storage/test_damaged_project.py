"""Each file of a project missing or damaged, and projects that another algorithm wrote."""

import json
import re
import shutil
import warnings
from pathlib import Path

import keras
import keras_tuner
import pytest

import memtune
from memtune.cli import main
from tests.support import ROOT, build_small, digits, run_cases, scoring, tuner_for

PROJECT = Path("untitled_project")
IDS = ["0000", "0001", "0002", "0003"]
NONSENSE = ["", '{"trial_id": "0', "[]", "null", "{}", "\0\0\0"]
WRONG_FIELDS = {
    "oracle.json": [{"start_order": None}, {"hyperparameters": 3}],
    "trial_0000/trial.json": [{"score": None}, {"score": "1"}, {"status": "?"}, {"trial_id": 0}],
    "trial_0000/memtune.json": [
        {"seconds": "long"},
        {"device": 3},
        {"peak_ram_bytes": -1},
        {"reason": "\x1b[2J"},
        {"timeline": [["a", "b"]]},
        {"format": "1"},
    ],
}


def damages(*names):
    cases = [(name, damage) for name in names for damage in NONSENSE + WRONG_FIELDS[name]]
    return pytest.mark.parametrize(("name", "damage"), cases, ids=ascii)


def spoil(name, damage):
    """Copies a project, and deletes one file, replaces its text, or changes some of its fields."""
    shutil.copytree(ROOT / "tests" / "projects" / "format-1", PROJECT)
    path = PROJECT / name
    if damage is None:
        path.unlink()
    elif isinstance(damage, dict):
        path.write_text(json.dumps(json.loads(path.read_text()) | damage))
    else:
        path.write_text(damage)


def search(kind=memtune.RandomSearch, values=1000, **options):
    hp = keras_tuner.HyperParameters()
    hp.Int("x", 1, values)
    if issubclass(kind, memtune.Tuner):
        options["isolation"] = "inline"
    tuner = scoring(lambda hp, **_: float(hp["x"]), kind)(hyperparameters=hp, seed=1, **options)
    tuner.search(verbose=0)
    return tuner


@damages(*WRONG_FIELDS)
def test_the_table_warns_of_a_damaged_file_and_loses_only_what_that_file_held(name, damage):
    spoil(name, damage)
    with pytest.warns(UserWarning, match=rf"{name} is damaged.*Restore") as seen:
        table = memtune.load_table(PROJECT)
    assert [str(one.message).isprintable() for one in seen] == [True]
    assert list(table.trial_id) == IDS[name.endswith("trial.json") :]
    if name.endswith("memtune.json"):
        assert (table.status[0], table.score[0], table.hp_case[0]) == ("completed", -1, 1)
        assert list(table.peak_ram_mb.isna()[:2]) == [True, False]


@pytest.mark.parametrize(
    ("name", "damage", "warning", "totals"),
    [
        ("oracle.json", None, "is missing", "1 completed, 1 pruned"),
        ("oracle.json", "", "is damaged", "1 completed, 1 pruned"),
        ("trial_0000/trial.json", None, "is missing", "\n1 pruned"),
        ("trial_0000/trial.json", "", "is damaged", "\n1 pruned"),
        ("trial_0001/memtune.json", "", "is damaged", "figures of 1 of the 4 trials are missing"),
        ("trial_0000/memtune.json", {"format": 99}, "has format 99", "1 completed, 1 pruned"),
    ],
)
def test_the_commands_name_the_file_and_go_on(name, damage, warning, totals, capsys):
    spoil(name, damage)
    assert main(["table", "."]) == 0
    shown = capsys.readouterr()
    assert f"{name} {warning}" in shown.err
    assert totals in shown.out
    assert main(["report", "."]) == 0
    assert f"{name} {warning}" in capsys.readouterr().err
    assert f"{name} {warning}" in Path("report.html").read_text()


@damages("oracle.json", "trial_0000/trial.json")
def test_a_tuner_refuses_a_damaged_file_that_it_needs_with_a_remedy(name, damage):
    spoil(name, damage)
    with pytest.raises(memtune.MemtuneError, match=rf"{re.escape(name)} is damaged.*Restore"):
        tuner_for(float)


@damages("trial_0000/memtune.json")
def test_a_tuner_keeps_a_trial_whose_record_is_damaged(name, damage):
    spoil(name, damage)
    with pytest.warns(UserWarning, match="kept without its memory figures"):
        tuner = tuner_for(float, max_ram_mb=100)
    assert tuner.oracle.best_trial_id == "0000"


@pytest.mark.parametrize(
    ("kind", "lost", "remove"),
    [
        (memtune.RandomSearch, "1", lambda folder: (folder / "trial.json").unlink()),
        (memtune.GridSearch, "1", shutil.rmtree),
        (memtune.OptunaSearch, "3", shutil.rmtree),
    ],
)
def test_a_trial_whose_file_is_missing_is_named_and_replaced(kind, lost, remove):
    options = {"storage": "sqlite:///study.db"} if kind is memtune.OptunaSearch else {}
    before = search(kind, 4, max_trials=4, **options).memory_table().set_index("trial_id")
    remove(PROJECT / f"trial_{lost}")
    with pytest.warns(UserWarning, match=rf"trial_{lost}/trial.json is missing"):
        assert len(memtune.load_table(PROJECT)) == 3
    with pytest.warns(UserWarning, match="does not count towards max_trials"):
        search(kind, 4, max_trials=4, **options)

    shutil.rmtree(PROJECT / f"trial_{lost}", ignore_errors=True)
    with warnings.catch_warnings(action="error", category=UserWarning):
        tuner = search(kind, 4, max_trials=4, **options)
        table = tuner.memory_table().set_index("trial_id")
    kept = before.index.drop(lost)
    assert list(table.index) == [*kept, "4"]
    assert list(table.seconds[kept]) == list(before.seconds[kept])
    assert [hp["x"] for hp in tuner.get_best_hyperparameters(9)] == [1, 2, 3, 4]
    if options:
        assert sorted(one.value for one in tuner.study.trials) == [1, 2, 3, 4]


def test_a_tuner_that_is_already_open_replaces_it_too():
    tuner = search(max_trials=2)
    shutil.rmtree(PROJECT / "trial_0")
    with pytest.warns(UserWarning, match="trial 0 is left out"):
        tuner.search(verbose=0)
    assert list(tuner.memory_table().trial_id) == ["1", "2"]


def test_a_file_that_is_restored_later_brings_its_trial_back():
    search(max_trials=2)
    (PROJECT / "trial_0/trial.json").rename("backup.json")
    with pytest.warns(UserWarning, match="Restore the file"):
        search(max_trials=2)
    Path("backup.json").rename(PROJECT / "trial_0/trial.json")
    assert len(search(max_trials=2).get_best_hyperparameters(9)) == 3


def test_hyperband_fills_the_place_of_a_lost_trial():
    class Stopping(memtune.Hyperband):
        def pre_create_trial(self):
            if len(self.oracle.trials) == 2:
                raise KeyboardInterrupt

    options = {"max_epochs": 2, "factor": 2}
    whole = search(memtune.Hyperband, project_name="whole", **options).memory_table()
    with pytest.raises(KeyboardInterrupt):
        search(Stopping, **options)
    shutil.rmtree(PROJECT / "trial_0001")
    with pytest.warns(UserWarning, match="trial 0001 is left out"):
        table = search(memtune.Hyperband, **options).memory_table()
    assert list(table["hp_tuner/round"]) == list(whole["hp_tuner/round"])


def test_deleting_a_damaged_trial_as_advised_loses_no_other():
    seconds = run_cases(float, [1, 2], isolation="inline").seconds[1]
    shutil.rmtree(PROJECT / "trial_0000")
    with pytest.warns(UserWarning, match="trial 0000 is left out"):
        table = run_cases(float, [1, 2, 3], isolation="inline")
    assert list(table.hp_case) == [2, 3]
    assert table.seconds[0] == seconds


@pytest.mark.parametrize("names", [["oracle.json"], ["oracle.json", "tuner0.json"]])
def test_without_its_oracles_file_a_search_goes_on_from_its_trials(names):
    # More trials than keras-tuner will draw again before it gives up.
    before = search(keras_tuner.RandomSearch, max_trials=25).oracle.trials.values()
    for name in names:
        (PROJECT / name).unlink()
    with pytest.warns(
        UserWarning, match="oracle.json is missing, so the search goes on from the 25"
    ):
        table = search(max_trials=26).memory_table()
    assert list(table.hp_x[:25]) == [trial.hyperparameters["x"] for trial in before]
    assert (table.hp_x.nunique(), table.seconds.count()) == (26, 1)


def test_without_both_state_files_a_tuner_knows_its_trials_before_it_searches():
    spoil("oracle.json", None)
    (PROJECT / "tuner0.json").unlink()
    with pytest.warns(UserWarning, match="oracle.json is missing"):
        assert sorted(tuner_for(float).oracle.trials) == IDS


def unbuilt(hp):
    """It has no `Input`, so loading it takes ``build_config.json``."""
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse", run_eagerly=True)
    return model


def test_each_file_of_a_saved_model_is_named_with_a_remedy():
    tuner = memtune.Tuner(unbuilt, "loss", max_trials=1, isolation="inline")
    tuner.search(*digits(8), verbose=0)
    for name in ("checkpoint.weights.h5", "build_config.json"):
        path = PROJECT / "trial_0" / name
        whole = path.read_bytes()
        for length in (0, 10, len(whole) // 2):
            path.write_bytes(whole[:length])
            with pytest.raises(memtune.MemtuneError, match=rf"{name} is damaged.*Restore"):
                tuner.get_best_models()
        path.unlink()
        with pytest.raises(memtune.MemtuneError, match=rf"{name} is missing.*Restore") as raised:
            tuner.get_best_models()
        assert isinstance(raised.value, FileNotFoundError)
        path.write_bytes(whole)
    assert tuner.get_best_models()[0].built


@pytest.mark.parametrize("kind", [memtune.BayesianOptimization, memtune.Hyperband])
def test_another_algorithms_project_is_refused_as_keras_tuner_refuses_it(kind):
    search(keras_tuner.RandomSearch, max_trials=1)
    saved = (PROJECT / "oracle.json").read_bytes()
    expected = "^Error reloading `Oracle`.*another search algorithm.*pass `overwrite=True`"
    with pytest.raises(RuntimeError, match=expected) as raised:
        kind(build_small, "loss")
    assert isinstance(raised.value, memtune.MemtuneError)
    assert (PROJECT / "oracle.json").read_bytes() == saved

"""`overwrite=True` deletes only what a search wrote, and only once every argument is right."""

import os
import traceback
from pathlib import Path

import keras_tuner
import numpy as np
import pytest

import memtune
from tests.support import build_small, scoring

PROJECT = Path("untitled_project")


def unit(hp):
    return hp.Float("x", 0, 1)


def tuner(base=None, **options):
    limit = {"max_epochs": 1} if base is memtune.Hyperband else {"max_trials": 1}
    return scoring(unit, base)(**{**limit, "isolation": "inline", **options})


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def contents(folder="."):
    paths = (one for one in Path(folder).rglob("*") if one.is_file() and one.suffix != ".lock")
    return {one.as_posix(): one.read_text() for one in paths}


@pytest.mark.parametrize("name", ["mnist", "."])
def test_the_users_files_stay_in_a_project_and_in_a_folder_that_never_was_one(name):
    names = ("train.py", "images/0.png", "trial_notes/a.txt", "trial_7/eeg.csv", "labels.json")
    write({f"{name}/{one}": "mine" for one in names})
    mine = contents()
    for _ in range(2):
        searcher = tuner(project_name=name, overwrite=True)
        assert len(searcher.memory_table()) == 0
        searcher.search(verbose=0)
        assert len(searcher.memory_table()) == 1
        assert mine.items() <= contents().items()


@pytest.mark.parametrize("name", ["search.json", "oracle.json", "trial_0/trial.json"])
def test_a_file_of_the_users_with_one_of_a_searchs_names_is_refused(name):
    write({f"data/{name}": '{"query": "cats"}'})
    before = contents()
    with pytest.raises(memtune.MemtuneError, match=f"{name} is not a file of memtune's"):
        tuner(project_name="data", overwrite=True)
    with pytest.raises(memtune.MemtuneError, match=name):
        tuner(project_name="data").search()
    assert contents() == before


def test_a_new_trial_does_not_find_an_old_trials_files_and_none_of_them_is_lost():
    class Saving(memtune.Tuner):
        def run_trial(self, trial, verbose):
            path = Path(self.get_trial_dir(trial.trial_id), "model.pkl")
            found = path.exists()
            path.write_text("saved")
            return float(found) + 0 * unit(trial.hyperparameters)

    Saving(max_trials=2).search(verbose=0)
    (PROJECT / "trial_1").rename("elsewhere")
    (PROJECT / "trial_1").symlink_to(Path("elsewhere").absolute())
    write({PROJECT / "trial_0/notes.txt": "mine"})
    linked = contents("elsewhere")

    second = Saving(max_trials=2, overwrite=True)
    second.search(verbose=0)
    assert list(second.memory_table().score) == [0, 0]
    assert (PROJECT / "overwritten/1/trial_0/model.pkl").read_text() == "saved"
    assert (PROJECT / "trial_0/notes.txt").read_text() == "mine"
    assert contents("elsewhere") == linked


def test_a_wrong_argument_is_refused_before_anything_is_deleted():
    tuner().search(verbose=0)
    before = contents()
    for_any = {
        "overwrite": ["False", "no", 2],
        "max_trials": ["2", 0, -1, 1.5, True],
        "seed": ["3", 0.5],
        "objective": [3, [], keras_tuner.Objective("loss", "lowest")],
        "executions_per_trial": [0, "2", None],
        "hyperparameters": [{"x": 1}],
        "tune_new_entries": ["False"],
        "max_retries_per_trial": [None, -1],
        "max_consecutive_failed_trials": ["3"],
        "max_model_size": ["1M"],
        "optimizer": ["adamm", 0.1],
        "loss": ["mean_error", 3],
        "metrics": ["accuracy", ["acuracy"]],
        "distribution_strategy": ["mirrored"],
        "tuner_id": ["a/b"],
    }
    wrong = [(None, name, one) for name, values in for_any.items() for one in values]
    wrong += [(memtune.Hyperband, name, "3") for name in ("factor", "max_epochs")]
    wrong += [(memtune.Hyperband, "hyperband_iterations", 1.5), (memtune.GridSearch, "seed", "1")]
    wrong += [(memtune.BayesianOptimization, name, "3") for name in ("num_initial_points", "beta")]
    wrong += [(memtune.OptunaSearch, "storage", "sqlite:///no/such/folder.db")]
    for base, name, value in wrong:
        with pytest.raises(memtune.MemtuneError, match=name):
            tuner(base, **{"overwrite": True, name: value})
    with pytest.raises(ValueError, match="max_trials takes a whole number"):
        scoring(unit)(keras_tuner.oracles.RandomSearchOracle(max_trials="2"), overwrite=True)
    with pytest.raises(ValueError, match="objective is missing"):
        memtune.Tuner(build_small, overwrite=True)
    with pytest.raises(TypeError, match=r"must return a keras\.Model, and returned None"):
        memtune.Tuner(lambda hp: None, "loss", overwrite=True)
    assert contents() == before


def test_numpys_scalars_work_as_pythons_do():
    def values(searcher):
        searcher.search(verbose=0)
        return list(searcher.memory_table().hp_x)

    expected = values(tuner(seed=3, max_trials=2))
    given = {"seed": np.int64(3), "max_trials": np.int32(2)}
    assert values(tuner(**given, overwrite=np.True_)) == expected
    oracle = keras_tuner.oracles.RandomSearchOracle(**given)
    assert values(scoring(unit)(oracle, overwrite=True, isolation="inline")) == expected


def test_on_a_read_only_disk_a_project_opens_and_a_new_one_is_refused():
    tuner(directory="disk").search(verbose=0)
    folders = [Path("disk"), *(one for one in Path("disk").rglob("*") if one.is_dir())]
    for folder in folders:
        folder.chmod(0o555)
    user = os.geteuid()
    Path().chmod(0o755)
    os.seteuid(user or 65534)  # Root can write anywhere.
    try:
        assert tuner(directory="disk").get_best_hyperparameters()[0].values == {"x": 0}
        with pytest.raises(memtune.MemtuneError, match="Cannot create the project disk/new: Perm"):
            tuner(directory="disk", project_name="new")
    finally:
        os.seteuid(user)
        for folder in folders:
            folder.chmod(0o755)


def test_a_project_cannot_be_created_below_a_file():
    Path("disk").touch()
    with pytest.raises(memtune.MemtuneError, match="Cannot create the project disk/"):
        tuner(directory="disk")


@pytest.mark.parametrize(
    "url",
    [
        "nosuch:/me:s3cret@host/db",
        "no such://me:s3cret@host/db",
        "nosuch://me:a@b:s3cret/c@host/db",
        "nosuch://host/db?password=s3cret",
        "sqlite://me:s3cret@/x.db?password=s3cret",
    ],
)
def test_no_error_holds_the_password_of_a_storage(url, capfd):
    with pytest.raises(memtune.MemtuneError, match="storage") as caught:
        tuner(memtune.OptunaSearch, storage=url).search()
    assert caught.value.__context__ is None
    said = [*traceback.format_exception(caught.value), *capfd.readouterr(), *contents().values()]
    assert "s3cret" not in "".join(said)

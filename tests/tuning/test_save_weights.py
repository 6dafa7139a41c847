"""Models that save their weights in their own way."""

import os
from pathlib import Path

import keras
import numpy as np
import pytest

import memtune
from tests.support import digits


def tuner_of(save, load=None, **options):
    class Own(keras.Sequential):
        def save_weights(self, filepath, **kwargs):
            save(self, filepath)

        def load_weights(self, filepath, **kwargs):
            load(self, filepath)

    def build(hp):
        model = Own([keras.Input((8,)), keras.layers.Dense(hp.Int("units", 2, 3), "softmax")])
        model.compile("sgd", "sparse_categorical_crossentropy", run_eagerly=True)
        return model

    return memtune.GridSearch(build, "val_loss", predict=False, **options)


def search(tuner):
    tuner.search(*digits(8), validation_data=digits(8), epochs=2, verbose=0)
    return tuner.memory_table()


def in_a_folder(path):
    os.makedirs(path, exist_ok=True)
    return f"{path}/all.npz"


@pytest.mark.parametrize(
    ("name", "options"),
    [("{}.npz".format, {"keep_checkpoints": 2}), (in_a_folder, {"keep_checkpoints": 1})],
)
def test_weights_under_another_name_come_back(name, options):
    tuner = tuner_of(
        lambda model, path: np.savez(name(path), *model.get_weights()),
        lambda model, path: model.set_weights(list(np.load(name(path)).values())),
        **options,
    )
    table = search(tuner)
    assert list(table.status) == ["completed"] * 2
    loss = tuner.get_best_models()[0].evaluate(*digits(8), verbose=0)
    assert loss == pytest.approx(table.score.min())
    assert len(list(Path().rglob("*.npz"))) == options["keep_checkpoints"]


def test_a_model_may_save_nothing():
    assert list(
        search(tuner_of(lambda model, path: None, max_trials=1, isolation="inline")).status
    ) == ["completed"]


def test_a_bug_in_it_fails_the_trial_and_only_a_full_disk_is_called_one():
    table = search(tuner_of(lambda model, path: Path("no/such").write_text(""), max_trials=1))
    assert "FileNotFoundError" in table.message[0]
    tuner = tuner_of(lambda model, path: Path("/dev/full").write_text("x"), overwrite=True)
    with pytest.raises(memtune.MemtuneError, match=r"No space left on device\. Make room"):
        search(tuner)


def test_keep_checkpoints_deletes_weights_under_another_name():
    tuner = tuner_of(
        lambda model, path: np.savez(f"{path}.npz", 0), keep_checkpoints=1, isolation="inline"
    )
    search(tuner)
    assert len(list(Path(tuner.project_dir).glob("trial_*/checkpoint*"))) == 1

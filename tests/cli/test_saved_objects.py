"""A .keras file may hold something other than a model."""

import json
import zipfile

import keras
import pytest

import memtune
from memtune.cli import main
from tests.support import classifier


def save(saved, name):
    """Writes what `keras.saving.save_model` does, also for the objects that it refuses."""
    classifier().save("model.keras")
    with zipfile.ZipFile("model.keras") as model, zipfile.ZipFile(name, "w") as file:
        file.writestr("config.json", json.dumps(keras.saving.serialize_keras_object(saved)))
        for part in ("metadata.json", "model.weights.h5"):
            file.writestr(part, model.read(part))


def test_a_file_that_holds_no_model_gets_a_message(capsys):
    layer = keras.layers.Dense(2)
    layer.build((None, 3))
    keras.saving.save_model(layer, "layer.keras")
    save(keras.optimizers.SGD(), "optimizer.keras")
    save(keras.losses.Huber(), "loss.keras")
    for arguments, message in [
        (["layer.keras"], "layer.keras holds a single layer, Dense, and not a model. Save a model"),
        (["layer.keras", "--inference"], "holds a single layer"),
        (["optimizer.keras"], "holds an object of type SGD, and not a model"),
        (["loss.keras"], "holds an object of type Huber, and not a model"),
    ]:
        assert main(["estimate", *arguments, "--batch-size", "8"]) == 2
        assert message in capsys.readouterr().err


def test_a_layer_is_not_taken_for_a_function_that_builds_a_model():
    with pytest.raises(ValueError, match="build takes a function that returns a compiled model"):
        memtune.estimate(keras.layers.Dense(2), batch_size=8)

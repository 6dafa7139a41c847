"""`estimate` and `max_batch_size`, given a hypermodel."""

import keras
import keras_tuner
import pytest

import memtune
from tests.estimated import compiled, wide
from tests.support import MIB


def build(hp):
    units = hp.Int("units", 2, 64)
    with_bias = hp.Boolean("bias")
    hp.Choice("kind", ["plain", "deep"])
    with hp.conditional_scope("kind", ["deep"]):
        more = [keras.layers.Dense(1, use_bias=False) for _ in range(hp.Int("depth", 1, 3) or 0)]
    return compiled(keras.Input((10,)), keras.layers.Dense(units, use_bias=with_bias), *more)


class Space(keras_tuner.HyperModel):
    def build(self, hp):
        return build(hp)


def fixed(**values):
    hp = keras_tuner.HyperParameters()
    for name, value in values.items():
        hp.Fixed(name, value)
    return hp


def parameters(hypermodel, values):
    return memtune.estimate(hypermodel, batch_size=8, hyperparameters=values).parameters


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("hypermodel", "values", "expected"),
    [
        (build, {"units": 500}, 5000),
        (Space(), {"units": 7, "kind": "deep", "depth": 2, "tuner/epochs": 3}, 78),
        (Space(tunable=False), fixed(units=7, bias=True), 77),
        (lambda hp=None: build(hp), {}, 20),
        (lambda hp: compiled(keras.Input((1,)), keras.layers.Dense(hp["n"])), {"n": 3}, 6),
        (build, fixed(units=7, bias=False, kind="plain", read_by_fit=32), 70),
    ],
)
def test_the_model_has_the_values_given(hypermodel, values, expected):
    assert parameters(hypermodel, values) == expected


def test_without_values_the_defaults_are_named():
    with pytest.warns(UserWarning, match="default values: units=2, bias=False, kind=plain"):
        assert parameters(build, None) == 20


def test_a_value_that_changes_nothing_is_pointed_out():
    with pytest.warns(UserWarning, match="'epochs', which build did not ask for"):
        assert parameters(build, {"units": 7, "bias": False, "kind": "plain", "epochs": 3}) == 70


@pytest.mark.parametrize(
    ("hypermodel", "values", "message"),
    [
        (build, {"unit": 64}, "'unit', which build did not ask for.*Did you mean 'units'"),
        (Space(tunable=False), fixed(Units=64, bias=True), "Did you mean 'units'"),
        (build, {"depth": 3}, "'depth', which build did not ask for"),
        (build, {"kind": "depe"}, "'kind' takes 'plain' or 'deep'; got 'depe'"),
        (build, {"bias": "false"}, "'bias' takes False or True"),
        (build, [("units", 64)], "hyperparameters takes"),
        (wide, {"units": 64}, "needs a hypermodel"),
        (lambda hp: wide(), {"units": 64}, "It asked for none"),
        (lambda a, b: wide(), None, "must take no arguments"),
    ],
)
def test_values_that_would_not_take_effect_are_refused(hypermodel, values, message):
    with pytest.raises(ValueError, match=message):
        parameters(hypermodel, values)


@pytest.mark.parametrize("method", ["estimate", "run"])
def test_the_largest_batch_is_that_of_the_chosen_model(method):
    units = 32768
    rows = memtune.max_batch_size(
        Space(), hyperparameters={"units": units}, max_ram_mb=150, method=method
    )
    assert 32 < rows < 150 * MIB / (4 * units)

"""Keras objects that a script makes before the search are the same objects in a trial."""

import contextlib
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support import classifier, digits, observe, tuner_for


class Scaled(keras.losses.Loss):
    def __init__(self, scale=1.0):
        super().__init__()
        self.scale = scale

    def call(self, y_true, y_pred):
        return self.scale * keras.ops.ones_like(y_pred)


class Fixed(keras.metrics.Mean):
    def __init__(self, value):
        super().__init__(name="fixed")
        self.value = value

    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(self.value)


class Encoder(keras.Model):
    def __init__(self, widths):
        super().__init__()
        self.stack = [keras.layers.Dense(width) for width in widths]
        self.by_name = {"last": self.stack[-1]}

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return x


@pytest.mark.oldest
def test_arguments_that_get_config_leaves_out_arrive():
    loss, metric = Scaled(100.0), Fixed(7.0)

    def evaluate():
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
        model.compile("sgd", loss, metrics=[metric])
        return model.evaluate(*digits(), verbose=0)

    assert observe(evaluate) == [100.0, 7.0]


@pytest.mark.oldest
def test_a_subclassed_model_with_no_config_and_attributes_of_its_users():
    x, _ = digits()
    encoder = Encoder(np.array([4, 3]).tolist())
    encoder.labels = ["a", "b"]
    expected = encoder(x).numpy()

    def look():
        return encoder(x), list(encoder.labels), encoder.by_name["last"] is encoder.layers[-1]

    output, labels, is_shared = observe(look)
    np.testing.assert_array_equal(output, expected)
    assert (labels, is_shared) == (["a", "b"], True)


@pytest.mark.oldest
def test_a_layer_that_two_objects_share_is_still_shared():
    base = classifier(keras.layers.Dense(3))
    base.trainable = False
    top = base.layers[-1]

    def unfreeze():
        top.trainable = True
        return [layer.trainable for layer in base.layers]

    assert observe(unfreeze) == [False, True]


@pytest.mark.oldest
def test_a_model_can_be_built_on_symbolic_tensors_from_the_script():
    x, y = digits()
    inputs = keras.Input((8,))
    normalize = keras.layers.Normalization()
    normalize.adapt(x)
    features = keras.layers.Lambda(lambda one: tf.nn.relu(one))(normalize(inputs) * 2)

    def train():
        model = keras.Model(inputs, keras.layers.Dense(1)(features))
        model.compile("sgd", "mse")
        model.fit(x, y, verbose=0)
        return keras.Model(inputs, features)(x)

    np.testing.assert_allclose(observe(train), keras.Model(inputs, features)(x))


@pytest.mark.oldest
def test_a_trained_model_goes_on_training_as_it_would_have_here():
    x, y = digits()
    optimizer = keras.optimizers.AdamW(weight_decay=10.0)
    model = classifier(keras.layers.Dense(4), keras.layers.Dropout(0.5), optimizer=optimizer)
    optimizer.exclude_from_weight_decay([model.layers[0].kernel])
    model.fit(x, y, verbose=0)

    def go_on():
        model.fit(x, y, shuffle=False, verbose=0)
        model.save("again.keras")
        return keras.saving.load_model("again.keras").get_weights()

    for there, here in zip(observe(go_on), go_on(), strict=True):
        np.testing.assert_allclose(there, here, rtol=1e-5)


def test_a_model_deeper_than_the_recursion_limit_allows_pickle():
    x = inputs = keras.Input((2,))
    for _ in range(300):
        x = keras.layers.Rescaling(1.0, 1.0)(x)
    deep = keras.Model(inputs, x)
    assert observe(lambda: float(deep(np.zeros((1, 2)))[0, 0])) == 300


@pytest.mark.oldest
def test_a_layer_that_holds_what_cannot_cross_is_made_again_from_its_config():
    class Guarded(keras.layers.Dense):
        def __init__(self, units, **kwargs):
            super().__init__(units, **kwargs)
            self.lock = threading.Lock()

    x, _ = digits()
    layer = Guarded(2)
    expected = layer(x)
    np.testing.assert_array_equal(observe(lambda: layer(x)), expected)


@pytest.mark.oldest
def test_a_saved_model_as_a_layer():
    x, _ = digits()
    classifier().export("exported", verbose=False)
    layer = keras.layers.TFSMLayer("exported")
    np.testing.assert_array_equal(observe(lambda: layer(x)), layer(x))


@pytest.mark.oldest
def test_every_layer_loss_metric_and_optimizer_that_keras_can_make_without_arguments():
    made = []
    for module in (keras.layers, keras.losses, keras.metrics, keras.optimizers):
        for kind in vars(module).values():
            with contextlib.suppress(TypeError, ValueError, ImportError, NotImplementedError):
                made.append(kind().get_config() and kind())

    def configs():
        return [repr(one.get_config()) for one in made]

    assert len(made) > 100
    assert observe(configs) == configs()


@pytest.mark.oldest
def test_adapted_lookup_layers():
    words = keras.layers.TextVectorization(output_mode="tf_idf")
    words.adapt(["a b b", "b c"])
    numbers = keras.layers.IntegerLookup()
    numbers.adapt([5, 5, 9])

    def look():
        return words(["c b d"]).numpy().tolist(), numbers([9, 5, 1]).numpy().tolist()

    assert observe(look) == look()


@pytest.mark.parametrize("width", [1, 50_000])
def test_a_hook_that_changes_a_captured_models_weights_is_seen(width):
    teacher = keras.Sequential([keras.Input((1,)), keras.layers.Dense(width)])
    bias = teacher.layers[0].bias

    class Hooked(type(tuner_for(lambda case: float(bias[-1])))):
        def on_trial_begin(self, trial):
            bias.assign(bias + 10)

    tuner = Hooked(tuner_for(float, [0, 1]).oracle)
    tuner.search(verbose=0)
    assert list(tuner.memory_table().score) == [10, 20]

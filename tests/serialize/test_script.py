"""What only a script's own top level can do. One script does it all, since each takes seconds."""

import contextlib
from pathlib import Path

import pytest

from tests.support import needs, run_script

pytestmark = needs("tensorflow")

START = """
    import os, shutil
    from memtune.process.launcher import shared_launcher

    shared_launcher().hold()  # One fork server serves all the searches.
    CALLER = os.getpid()
"""

BETWEEN = """
    shutil.rmtree("untitled_project", ignore_errors=True)
"""

NEW_NAMES = """
    import collections.abc, keras, memtune, numpy as np

    np.float, np.product, collections.Iterable = float, np.prod, collections.abc.Iterable
    keras.backend.sum, keras.utils.generic_utils = keras.ops.sum, keras.utils

    def use():
        total = np.float(keras.backend.sum(np.ones(2))) + np.product([3]).item()
        names = collections.Iterable.__name__, keras.utils.generic_utils.__name__
        return total, *names, hasattr(np, "alltrue")

    print(memtune.run_isolated(use).value)
"""

GLOBALS = """
    import importlib, memtune, late, state

    best, made = 0, {}
    exec("n = 0\\ndef step():\\n    global n\\n    n += 1", made)
    step = made["step"]

    class Saving(memtune.GridSearch):
        def run_trial(self, trial, **kwargs):
            global best
            score = trial.hyperparameters.Choice("score", [9, 5])
            best = max(best, score)
            state.step(), step()
            importlib.import_module("late").seen.append(state.count)
            return score

    Saving().search(verbose=0)
    print(best, state.count, made["n"], late.seen)
"""

ASSIGNMENTS = """
    import math, keras, memtune, numpy as np, PIL.ImageFile

    PIL.ImageFile.LOAD_TRUNCATED_IMAGES = True
    math.tau = 6
    losses = []

    def set_up():
        import string as text
        from textwrap import TextWrapper as Wrapper
        text.octdigits, Wrapper.unicode_whitespace_trans = "7", {}

    set_up()

    def build(hp):
        import string, textwrap
        assert string.octdigits == "7" and not textwrap.TextWrapper.unicode_whitespace_trans
        print("seen", PIL.ImageFile.LOAD_TRUNCATED_IMAGES, math.tau)
        model = keras.Sequential([keras.layers.Dense(hp.Int("units", 1, 9))])
        model.compile("sgd", "mse")
        return model

    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: losses.append(logs))
    tuner = memtune.Tuner(build, "loss", max_trials=2)
    tuner.search(np.ones((4, 2)), np.ones((4, 1)), callbacks=[note], verbose=0)
    print("losses", len(losses))
"""

PATCHES = """
    import colorsys, functools, math, mimetypes, ssl, statistics, tracker
    import keras, matplotlib, memtune, numpy as np, pandas, PIL.Image, PIL.ImageFile

    for name, value in {"LOAD_TRUNCATED_IMAGES": True, "MAXBLOCK": 7}.items():
        setattr(PIL.ImageFile, name, value)
    PIL.Image.MAX_IMAGE_PIXELS = None
    ssl._create_default_https_context = ssl._create_unverified_context
    tracker.scale(math, "gamma", 3)
    tracker.scale(keras.layers.Identity, "call", 5)
    mean = statistics.mean
    statistics.mean = functools.wraps(mean)(lambda values: -mean(values))
    pandas.set_option("display.precision", 2)
    matplotlib.use("svg")
    matplotlib.rcParams["lines.linewidth"] = 9
    colorsys.ONE_THIRD = 0.3
    PIL.Image.init(), mimetypes.init()  # These libraries change themselves.

    def look():
        colorsys = __import__("colorsys")
        PIL.Image.new("L", (1, 1)).save("a.png")
        return (
            PIL.ImageFile.LOAD_TRUNCATED_IMAGES, PIL.ImageFile.MAXBLOCK,
            PIL.Image.MAX_IMAGE_PIXELS, ssl._create_default_https_context().check_hostname,
            math.gamma(1), float(keras.layers.Identity()(np.ones(1))[0]), statistics.mean([2]),
            pandas.get_option("display.precision"), matplotlib.get_backend(),
            matplotlib.rcParams["lines.linewidth"], colorsys.ONE_THIRD,
            PIL.Image.open("a.png").size, mimetypes.guess_type("a.png")[0],
        )

    class Looking(memtune.Tuner):
        def run_trial(self, trial, **kwargs):
            print(*look())
            return trial.hyperparameters.Float("a", 0, 1)

    Looking(max_trials=2).search(verbose=0)
"""

TENSORFLOW = """
    import memtune, tensorflow as tf
    from tensorflow.python.framework import config

    tf.config.experimental.enable_op_determinism()
    tf.config.threading.set_intra_op_parallelism_threads(3)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    tf.config.experimental.enable_tensor_float_32_execution(False)

    class Looking(memtune.Tuner):
        def run_trial(self, trial):
            print(
                config.is_op_determinism_enabled(),
                tf.config.threading.get_intra_op_parallelism_threads(),
                tf.config.threading.get_inter_op_parallelism_threads(),
                tf.config.experimental.tensor_float_32_execution_enabled(),
                os.getpid() == CALLER,
            )
            return 0.0

    Looking(max_trials=1).search()
    config.disable_op_determinism()
"""

MIRRORED = """
    import os, keras, memtune, numpy as np, tensorflow as tf

    [cpu] = tf.config.list_physical_devices("CPU")
    halves = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(cpu, halves)
    x, y, scale = np.ones((8, 3)), np.ones(8), keras.layers.Rescaling(0.5)

    def build(hp):
        replicas = tf.distribute.get_strategy().num_replicas_in_sync
        print("replicas", replicas, os.getpid() == CALLER)
        model = keras.Sequential([keras.Input((3,)), scale, keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    tuner = memtune.Tuner(build, "val_loss", max_trials=1, distribution_strategy=strategy)
    tuner.search(x, y, validation_data=(x, y), verbose=0)
    [model] = tuner.get_best_models()
    print(model.count_params(), list(tuner.memory_table().status))
    is_close = np.isclose(model.evaluate(x, y, verbose=0), tuner.memory_table().score[0])
    print("loaded", is_close, model.fit(x, y, verbose=0).epoch, model.layers[0] is scale)
"""


def write_modules():
    Path("state.py").write_text("count = 0\ndef step():\n    global count\n    count += 1\n")
    Path("late.py").write_text("seen = []\n")
    Path("tracker-1.0.dist-info").mkdir()
    Path("tracker-1.0.dist-info/RECORD").write_text("tracker.py,,\n")
    Path("tracker.py").write_text(
        "import functools, threading\n"
        "LOCK = threading.Lock()\n"
        "def scale(owner, name, factor):\n"
        "    original = getattr(owner, name)\n"
        "    @functools.wraps(original)\n"
        "    def scaled(*args):\n"
        "        with LOCK:\n"
        "            return factor * original(*args)\n"
        "    setattr(owner, name, scaled)\n"
    )


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    parts = START, NEW_NAMES, GLOBALS, ASSIGNMENTS, PATCHES, TENSORFLOW, MIRRORED
    with contextlib.chdir(tmp_path_factory.mktemp("script")):
        write_modules()
        return run_script(BETWEEN.join(parts), env={"CUDA_VISIBLE_DEVICES": ""})


def test_nothing_is_warned_of(output):
    assert "Warning" not in output


def test_names_that_a_script_adds_to_libraries_reach_a_trial(output):
    assert "(5.0, 'Iterable', 'keras.utils', False)" in output


def test_a_script_and_its_module_get_their_globals_back(output):
    assert "9 2 2 [1, 2]" in output


def test_a_script_that_assigns_to_a_library_and_appends_to_a_global(output):
    assert output.count("seen True 6") == output.count("seen ") == 3
    assert "losses 2" in output


def test_patches_and_options_reach_every_trial(output):
    assert output.count("True 7 None False 3.0 5.0 -2 2 svg 9.0 0.3 (1, 1) image/png\n") == 2


def test_tensorflows_settings_go_in(output):
    assert "True 3 1 False False" in output


def test_a_mirrored_strategy_reaches_a_trial_and_its_best_model_shares_no_layer(output):
    assert "replicas 2 False" in output
    assert "4 ['completed']" in output
    assert "loaded True [0] False" in output

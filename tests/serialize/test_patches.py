"""A trial's libraries are as the caller has left them, whoever changed them and however."""

import json
from pathlib import Path

from tests.support import needs, run_script


def test_names_that_a_script_adds_to_libraries_reach_a_trial():
    output = run_script(
        """
        import collections.abc, keras, memtune, numpy as np

        np.float, np.product, collections.Iterable = float, np.prod, collections.abc.Iterable
        keras.backend.sum, keras.utils.generic_utils = keras.ops.sum, keras.utils

        def use():
            total = np.float(keras.backend.sum(np.ones(2))) + np.product([3]).item()
            names = collections.Iterable.__name__, keras.utils.generic_utils.__name__
            return total, *names, hasattr(np, "alltrue")

        print(memtune.run_isolated(use).value)
        """
    )
    assert "(5.0, 'Iterable', 'keras.utils', False)" in output


def test_patches_and_options_reach_every_trial():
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
    output = run_script(
        """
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
    )
    assert output.count("True 7 None False 3.0 5.0 -2 2 svg 9.0 0.3 (1, 1) image/png\n") == 2, (
        output
    )
    assert "Warning" not in output


@needs("mlflow")
def test_mlflow_logs_a_run_for_each_trial_and_keeps_the_callers_run():
    output = run_script(
        """
        import json, keras, keras_tuner, memtune, mlflow, numpy as np, pathlib
        from memtune.process.launcher import shared_launcher

        shared_launcher().hold()  # One fork server serves all the searches.

        def build(hp):
            model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(hp.Int("n", 1, 99))])
            model.compile("sgd", "mse")
            return model

        class Nesting(keras_tuner.HyperModel):
            def build(self, hp):
                return build(hp)

            def fit(self, hp, model, *args, **kwargs):
                mlflow.log_metric("trials", 1)
                with mlflow.start_run(nested=True):
                    return model.fit(*args, **kwargs)

        def search(name, hypermodel, trials):
            tuner = memtune.Tuner(hypermodel, "loss", trials, project_name=name)
            data = np.ones((4, 2)), np.ones((4, 1))
            if name == "keras":
                tuner.preview(*data, num_samples=1, verbose=0)
            tuner.search(*data, epochs=2, verbose=0)
            assert len(tuner.epoch_table()) == 2 * trials

        def runs():
            found = mlflow.search_runs(output_format="list", order_by=["start_time"])
            parents = [one.data.tags.get("mlflow.parentRunId") for one in found]
            return [
                (one.info.status, sorted(one.data.metrics), above == found[0].info.run_id)
                for one, above in zip(found, parents)
            ]

        mlflow.set_tracking_uri(pathlib.Path("store"))
        seen = {}
        for name, library in {"keras": mlflow.keras, "tensorflow": mlflow.tensorflow}.items():
            mlflow.set_experiment(name)
            library.autolog(log_models=False)
            search(name, build, 2)
            library.autolog(disable=True)
            seen[name] = runs()
        mlflow.set_experiment("nested")
        mlflow.autolog(log_models=False)
        mlflow.keras.autolog(log_models=False)
        with mlflow.start_run():
            search("nested", Nesting(), 2)
            seen["nested"] = runs()
        print("seen", json.dumps(seen))
        """,
        env={
            "MLFLOW_ALLOW_FILE_STORE": "true",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "DO_NOT_TRACK": "true",
        },
    )
    [seen] = [json.loads(line[5:]) for line in output.splitlines() if line.startswith("seen ")]
    assert seen["keras"] == seen["tensorflow"] == [["FINISHED", ["loss"], False]] * 2
    assert seen["nested"] == [["RUNNING", ["trials"], False], *[["FINISHED", ["loss"], True]] * 2]
    assert "UserWarning" not in output

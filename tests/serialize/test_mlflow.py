"""MLflow goes on in a trial as the caller has set it up."""

import json

from tests.support import needs, run_script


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

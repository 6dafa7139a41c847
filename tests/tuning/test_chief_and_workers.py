import contextlib
import socket

from tests.support import start_script

SCRIPT = """
    import os, keras, memtune, numpy as np
    from tensorflow.python.eager import context

    def build(hp):
        print("built with GPUs:", repr(os.environ["CUDA_VISIBLE_DEVICES"]), os.getpid() == CALLER)
        hp.Choice("mib", [400, 1, 2, 3, 401])
        return keras.Sequential()

    class Using(memtune.GridSearch):
        def run_trial(self, trial, **kwargs):
            assert os.getpid() != CALLER
            mib = trial.hyperparameters["mib"]
            assert mib != 3, "a real bug"
            return {"val_accuracy": np.ones(mib * 2**20, np.uint8).size / 2**22}

    CALLER = os.getpid()
    folder = os.environ["KERASTUNER_TUNER_ID"].rstrip("01")
    tuner = Using(build, "val_accuracy", max_ram_mb=100, directory=folder, overwrite=True)
    tuner.search()
    assert context.context()._physical_devices is None
    if folder == "chief":
        table = tuner.memory_table()
        print(list(table.reason), list(table.peak_ram_mb > 100), table.peak_ram_mb.notna().all())
        print("a real bug" in table.message[3], tuner.get_best_hyperparameters()[0].values)
"""


TIMED = """
    import os, time, memtune

    class Slow(memtune.Tuner):
        def run_trial(self, trial, **kwargs):
            time.sleep(600)

    name = os.environ["KERASTUNER_TUNER_ID"]
    tuner = Slow(directory=name, search_timeout=SECONDS)
    began = time.monotonic()
    tuner.search()
    if name == "chief":
        print(time.monotonic() - began < SECONDS + 5, list(tuner.memory_table().status))
"""


def run_together(**scripts):
    """Runs a script under each tuner id, and returns what the chief printed."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {"KERASTUNER_ORACLE_IP": "127.0.0.1", "KERASTUNER_ORACLE_PORT": str(port)}
    with contextlib.ExitStack() as stack:
        processes = {}
        for name, script in scripts.items():
            own = {"KERASTUNER_TUNER_ID": name, "no_grpc_proxy": "127.0.0.1"}
            process = start_script(script, env=env | own, name=f"{name}.py")
            processes[name] = stack.enter_context(process)
            stack.callback(process.kill)
        for process in reversed(processes.values()):
            output = process.communicate()[0]
            assert process.returncode == 0, output
    return output


def test_a_chief_without_workers_ends_on_time():
    assert "True []" in run_together(chief=TIMED.replace("SECONDS", "1"))


def test_a_worker_that_runs_out_of_time_gives_its_trial_back_and_leaves():
    chief = run_together(
        chief=TIMED.replace("SECONDS", "600"), tuner0=TIMED.replace("SECONDS", "8")
    )
    assert "True ['interrupted']" in chief


def test_peaks_pruning_and_messages_reach_the_chief_with_no_shared_directory():
    chief = run_together(chief=SCRIPT, tuner0=SCRIPT)
    reasons = ["over_budget", None, None, "error", "over_budget"]
    assert f"{reasons} {[True, False, False, False, True]} True" in chief, chief
    assert "True {'mib': 2}" in chief
    assert "built with GPUs: '' False" in chief

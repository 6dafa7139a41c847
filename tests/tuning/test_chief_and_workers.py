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
    # keras-tuner's chief looks only every 20 s for its workers to have left.
    if "chief" in os.environ["KERASTUNER_TUNER_ID"]:
        import time
        time.sleep = lambda seconds, sleep=time.sleep: sleep(min(seconds, 0.5))

    folder = os.environ["KERASTUNER_TUNER_ID"].rstrip("01")
    tuner = Using(build, "val_accuracy", max_ram_mb=100, directory=folder, overwrite=True)
    tuner.search()
    assert context.context()._physical_devices is None
    if folder == "chief":
        table = tuner.memory_table()
        print(list(table.reason), list(table.peak_ram_mb > 100), table.peak_ram_mb.notna().all())
        print("a real bug" in table.message[3], tuner.get_best_hyperparameters()[0].values)
"""


def test_peaks_pruning_and_messages_reach_the_chief_with_no_shared_directory():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {"KERASTUNER_ORACLE_IP": "127.0.0.1", "KERASTUNER_ORACLE_PORT": str(port)}
    with contextlib.ExitStack() as stack:
        processes = []
        for name in ("chief", "tuner0"):
            own = {"KERASTUNER_TUNER_ID": name, "no_grpc_proxy": "127.0.0.1"}
            processes.append(
                stack.enter_context(start_script(SCRIPT, env=env | own, name=f"{name}.py"))
            )
            stack.callback(processes[-1].kill)
        worker = processes[1].communicate()[0]
        assert processes[1].returncode == 0, worker
        chief = processes[0].communicate()[0]
    reasons = ["over_budget", None, None, "error", "over_budget"]
    assert f"{reasons} {[True, False, False, False, True]} True" in chief, chief
    assert "True {'mib': 2}" in chief
    assert "built with GPUs: '' False" in chief

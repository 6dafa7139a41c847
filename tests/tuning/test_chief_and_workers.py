import contextlib
import socket

import pytest

from tests.support import start_script

SCRIPT = """
    import os, sys, time, keras, memtune, numpy as np
    from tensorflow.python.eager import context
    from memtune.process.launcher import shared_launcher

    shared_launcher().hold()  # One fork server serves all the searches.
    CALLER, NAME, ports = os.getpid(), os.environ["KERASTUNER_TUNER_ID"], iter(sys.argv[1:])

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

    class Slow(memtune.Tuner):
        def run_trial(self, trial, **kwargs):
            time.sleep(600)

    def search_for(seconds, project_name):
        os.environ["KERASTUNER_ORACLE_PORT"] = next(ports)
        tuner = Slow(directory=NAME, project_name=project_name, search_timeout=seconds)
        began = time.monotonic()
        tuner.search()
        if NAME == "chief":
            is_on_time = time.monotonic() - began < seconds + 5
            print(project_name, is_on_time, list(tuner.memory_table().status))

    os.environ["KERASTUNER_ORACLE_PORT"] = next(ports)
    tuner = Using(build, "val_accuracy", max_ram_mb=100, directory=NAME, overwrite=True)
    tuner.search()
    assert context.context()._physical_devices is None
    if NAME == "chief":
        table = tuner.memory_table()
        print(list(table.reason), list(table.peak_ram_mb > 100), table.peak_ram_mb.notna().all())
        print("a real bug" in table.message[3], tuner.get_best_hyperparameters()[0].values)
        search_for(600, "left")
        search_for(1, "alone")
    else:
        search_for(2, "left")
"""


def free_ports(count):
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [str(probe.getsockname()[1]) for probe in probes]


@pytest.fixture(scope="module")
def chief(tmp_path_factory):
    """What a chief has printed, over two searches with a worker and one without."""
    ports = free_ports(3)
    env = {"KERASTUNER_ORACLE_IP": "127.0.0.1", "no_grpc_proxy": "127.0.0.1"}
    with contextlib.chdir(tmp_path_factory.mktemp("chief")), contextlib.ExitStack() as stack:
        processes = []
        for name in ("chief", "tuner0"):
            own = {"KERASTUNER_TUNER_ID": name, "CUDA_VISIBLE_DEVICES": ""}
            process = start_script(SCRIPT, *ports, env=env | own, name=f"{name}.py")
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        for process in reversed(processes):
            output = process.communicate()[0]
            assert process.returncode == 0, output
    return output


def test_a_chief_without_workers_ends_on_time(chief):
    assert "alone True []" in chief


def test_a_worker_that_runs_out_of_time_gives_its_trial_back_and_leaves(chief):
    assert "left True ['interrupted']" in chief


def test_peaks_pruning_and_messages_reach_the_chief_with_no_shared_directory(chief):
    reasons = ["over_budget", None, None, "error", "over_budget"]
    assert f"{reasons} {[True, False, False, False, True]} True" in chief, chief
    assert "True {'mib': 2}" in chief
    assert "built with GPUs: '' False" in chief

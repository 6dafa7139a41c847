"""How long a search of small trials takes, start-up included. memtune's overhead shows most here.

One trial at a time, memtune is compared with keras-tuner. With several at a time, memtune's
parallel="auto" is compared with keras-tuner's own chief and two workers, which talk over loopback.
Each worker gets an equal share of the cores, as each of memtune's parallel trials does. The chief
sleeps for up to 20 s at its end, so that search is timed to the exit of its last worker.

Usage: python benchmarks/small_trials.py [ROUNDS [TRIALS [PARALLEL]]]
With PARALLEL as 0, it leaves out the searches with several trials at a time.
"""

import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
from pathlib import Path

import harness

LOOPBACK, WORKERS = "127.0.0.1", 2
CHIEF = f"keras-tuner with a chief and {WORKERS} workers"
PARALLEL = 'memtune with parallel="auto"'
OPTIONS = {"memtune": {}, PARALLEL: {"parallel": "auto"}}
RATIOS = (("memtune", "keras-tuner"), (PARALLEL, "keras-tuner"), (PARALLEL, CHIEF))


def search(library, trials):
    # These are imported in the order of an ordinary script, which loads Keras before memtune.
    import keras
    import keras_tuner
    import numpy as np

    def build(hp):
        units = hp.Int("units", 16, 128, step=8)
        hidden = [keras.layers.Dense(units, "relu") for _ in range(hp.Int("layers", 1, 3))]
        model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10, "softmax")])
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
        return model

    random = np.random.default_rng(0)
    x, y = random.random((1000, 64), np.float32), random.integers(0, 10, 1000)
    arguments = {"objective": "val_accuracy", "max_trials": trials, "seed": 1}
    if library == "keras-tuner":
        tuner = keras_tuner.RandomSearch(build, **arguments)
    else:
        import memtune

        tuner = memtune.Tuner(build, max_gpu_mb=1024, **OPTIONS[library], **arguments)
    tuner.search(x, y, epochs=2, validation_split=0.2, verbose=0)


def search_with_chief(trials):
    """Starts keras-tuner's chief and workers together, and returns when the workers have exited."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    threads = str(max(1, len(os.sched_getaffinity(0)) // WORKERS))
    environment = {
        **os.environ,
        "KERASTUNER_ORACLE_IP": LOOPBACK,  # The chief's gRPC server binds this address alone.
        "KERASTUNER_ORACLE_PORT": str(port),
        "no_grpc_proxy": LOOPBACK,
        "TF_NUM_INTRAOP_THREADS": threads,
        "TF_NUM_INTEROP_THREADS": threads,
    }
    command = [sys.executable, __file__, "--side", "keras-tuner", str(trials)]
    with contextlib.ExitStack() as stack:

        def start(name):
            own = {**environment, "KERASTUNER_TUNER_ID": name}
            process = subprocess.Popen(command, env=own, stdout=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        start("chief")
        for worker in [start(f"tuner{number}") for number in range(WORKERS)]:
            # Without a timeout, a worker whose chief has died would wait for an hour.
            assert worker.wait(timeout=120 + 20 * trials) == 0, "a worker failed"


def side(library, trials):
    if library == CHIEF:
        search_with_chief(int(trials))
    else:
        search(library, int(trials))
    if "KERASTUNER_TUNER_ID" not in os.environ:
        files = sorted(Path("untitled_project").glob("trial_*/trial.json"))
        saved = [json.loads(file.read_text()) for file in files]
        completed = [one for one in saved if one["status"] == "COMPLETED"]
        harness.report(values=[one["hyperparameters"]["values"] for one in completed])


def compare(rounds=5, trials=30, parallel=1):
    ratios, runs = RATIOS if parallel else RATIOS[:1], []
    sides = list(dict.fromkeys(one for pair in ratios for one in pair))
    for number in range(rounds):
        order = sides if number % 2 == 0 else sides[::-1]
        runs.append({library: harness.run_side(__file__, library, trials) for library in order})
        expected = runs[-1]["keras-tuner"]["values"]
        assert len(expected) == trials
        assert all(run["values"] == expected for run in runs[-1].values())
        print("; ".join(f"{one}: {runs[-1][one]['wall']:.1f} s" for one in sides), flush=True)
    for over, under in ratios:
        wall, cpu = (
            [run[over][clock] / run[under][clock] for run in runs] for clock in ("wall", "cpu")
        )
        print(
            f"{over} / {under}, median of {rounds}: {statistics.median(wall):.2f} in time "
            f"({min(wall):.2f} to {max(wall):.2f}), {statistics.median(cpu):.2f} in CPU time"
        )


if __name__ == "__main__":
    harness.main(compare, side)

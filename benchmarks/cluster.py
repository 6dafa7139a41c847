"""How much longer a trial takes on Ray than locally, and how many trials one caller can handle.

The trials do nothing, so that all of the time is overhead. The cluster is one node on this machine.
The caller handles trials one after another, so its CPU time for a trial limits the rate on any
cluster. The CPU time of the Ray actor that forwards the trials' calls is measured too.

Usage: python tests/private_network.py python benchmarks/cluster.py [TRIALS]
"""

import statistics
import tempfile
import time

import harness
import psutil
import ray

import memtune
from memtune.executors.ray.node import CallRelay
from memtune.process.launcher import shared_launcher

WARM_UP = 6


def relay_seconds():
    actors = [
        one
        for one in psutil.Process().children(True)
        if CallRelay.__name__ in one.name() + "".join(one.cmdline())
    ]
    return sum(sum(one.cpu_times()[:2]) for one in actors)


def search(trials, **options):
    """Returns the wall time, the caller's CPU time and the actor's, in seconds for each trial."""
    marks = []

    class Idle(memtune.Tuner):
        def run_trial(self, trial, verbose):
            return trial.hyperparameters.Float("x", 0, 1)

        def on_trial_end(self, trial):
            super().on_trial_end(trial)
            if len(self.oracle.end_order) in (WARM_UP, WARM_UP + trials):
                marks.append((time.perf_counter(), time.process_time(), relay_seconds()))

    with tempfile.TemporaryDirectory() as folder:
        Idle(max_trials=WARM_UP + trials, directory=folder, **options).search(verbose=0)
    return [(last - first) / trials for first, last in zip(*marks, strict=True)]


def compare(trials=40):
    shared_launcher().hold()
    ray.init(include_dashboard=False, object_store_memory=200 * 2**20)
    rounds = [(search(trials)[0], search(trials, cluster="ray")[0]) for _ in range(3)]
    local, remote = (1000 * statistics.median(side) for side in zip(*rounds, strict=True))
    print(
        f"A trial: {local:.0f} ms here, {remote:.0f} ms on Ray, {remote / local:.2f} times as much"
    )
    wall, caller, actor = search(3 * trials, cluster="ray", parallel="auto")
    print(
        f"In parallel: {1 / wall:.1f} trials a second, for which the caller works "
        f"{1000 * caller:.0f} ms each and its actor {1000 * actor:.0f} ms"
    )


if __name__ == "__main__":
    harness.main(compare, side=None)

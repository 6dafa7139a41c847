"""What trials predict against what they then measure, on any backend and device.

Each architecture runs once, as a search would run it. `KERAS_BACKEND` chooses the backend, and a
GPU is used if there is one. Seeds from 1000 on are those that no overhead was fitted on.

SOURCE is 0 for `architectures.py`, 1 for `layer_families.py` and 2 for `unseen.py`.

Usage: python benchmarks/trial_estimates.py [ARCHITECTURES [FIRST_SEED [PROCESSES [SOURCE]]]]
"""

import functools
import multiprocessing
from typing import NamedTuple

import architectures
import harness
import layer_families
import numpy as np
import unseen

from memtune.core.patching import patched
from memtune.core.result import TrialResult
from memtune.estimation.result import Estimate
from memtune.process.launcher import shared_launcher
from memtune.tuning.trial_server import TrialServer

MIB = 2**20
SMALLEST_MIB = 250
# On a GPU, autotuning borrows whatever it may. A cap lets several processes share it.
CAP_MIB = 6144
SOURCES = (architectures, layer_families, unseen)


class Run(NamedTuple):
    name: str
    record: TrialResult
    estimate: Estimate | None


def step_mb(estimate):
    return sum(estimate.breakdown[name] for name in ("gradients", "activations", "backward pass"))


def run_one(seed, xla=False, source=0):
    shared_launcher().hold()
    case, estimates = SOURCES[source].draw(seed), [None]
    judge = TrialServer.judge

    def note(server, budget, estimate):
        estimates.append(estimate)
        return judge(server, budget, estimate)

    with patched(TrialServer, "judge", note):
        record = architectures.run_trial(case, xla, max_gpu_mb=CAP_MIB)
    return Run(case.name, record, next(filter(None, estimates), None))


def run_all(seeds, processes=1, xla=False, source=0):
    """Returns the runs that completed with an estimate, and prints a line for every run."""
    runs = []
    with multiprocessing.get_context("spawn").Pool(processes) as pool:
        for run in pool.imap_unordered(functools.partial(run_one, xla=xla, source=source), seeds):
            record, estimate = run.record, run.estimate
            if record.reason or not estimate or estimate.reason:
                print(f"{run.name}: {record.reason or 'unknown'} {(record.message or '')[-300:]}")
                continue
            runs.append(run)
            print(
                f"{run.name}: {estimate.peak_mb:.0f} MiB, at least {estimate.lower_bound_mb:.0f}, "
                f"against {record.model_peak_bytes / MIB:.0f}; step {step_mb(estimate):.0f} MiB, "
                f"{estimate.operations} operations; host {record.peak_ram_bytes / MIB:.0f}, "
                f"process {(record.gpu_process_bytes or 0) / MIB:.0f}, {record.seconds:.0f} s",
                flush=True,
            )
    return runs


def compare(count=26, first_seed=1000, processes=1, source=0):
    runs = run_all(range(first_seed, first_seed + count), processes, source=source)
    peaks = np.array([run.record.model_peak_bytes for run in runs])
    errors = np.abs([run.estimate.peak_bytes for run in runs] / peaks - 1)
    bounds = [run.estimate.least_bytes for run in runs] / peaks
    print(f"\n{len(runs)} of {count} have an estimate and a peak, on {runs[0].record.device}.")
    for name, chosen in (
        ("All", peaks > 0),
        (f"Over {SMALLEST_MIB} MiB", peaks > SMALLEST_MIB * MIB),
    ):
        if not chosen.any():
            continue
        median, ninetieth, worst = np.percentile(errors[chosen], [50, 90, 100])
        print(
            f"{name} ({chosen.sum()}): median error {median:.1%}, 90th percentile {ninetieth:.1%}, "
            f"worst {worst:.1%}"
        )
    print(f"The bound is {np.median(bounds):.2f} of the peak, and at most {max(bounds):.2f}.")


if __name__ == "__main__":
    harness.main(compare, side=None)

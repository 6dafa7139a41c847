"""Fits the estimator's overheads, on architectures that no benchmark reports on.

It prints figures for `memtune/estimation/overheads.py`, for the backend that it runs on, and
the CPU. TensorFlow has three sets: with TF_ENABLE_ONEDNN_OPTS=1, with that 0, and with XLA=1.
ARCHITECTURES come from `architectures.py`, and FAMILIES more from `layer_families.py`.

Usage: python benchmarks/fit_overheads.py [ARCHITECTURES [XLA [PROCESSES [FAMILIES]]]]
"""

import dataclasses

import harness
import keras
import numpy as np
import trial_estimates
from scipy.optimize import nnls

from memtune.backends.dataflow import Runtime
from memtune.estimation import overheads

NAMES = (
    *("fixed", "per_operation", "per_weight"),
    *("per_step_byte", "per_largest_byte", "per_list_byte"),
)


def fit(runs, present):
    """Prints the overheads with the least relative error, with less weight on outliers."""
    peaks = np.array([run.record.model_peak_bytes for run in runs])
    terms = np.array([[run.estimate.overhead_terms[name] for name in NAMES] for run in runs])
    constants = [dataclasses.asdict(present)[name] for name in NAMES]
    unexplained = peaks - ([run.estimate.peak_bytes for run in runs] - terms @ constants)
    weights = 1 / peaks
    for _ in range(10):
        constants, _ = nnls(terms * weights[:, None], unexplained * weights)
        errors = (terms @ constants - unexplained) / peaks
        weights = 1 / peaks / np.sqrt(np.maximum(np.abs(errors), 0.04))
    low, high = np.percentile(1 / (1 + errors), [5, 95])
    print(", ".join(f"{name} {one:.2f}" for name, one in zip(NAMES, constants, strict=True)))
    print(f"median error {np.median(np.abs(errors)):.1%}; nine in ten within {low:.2f}, {high:.2f}")


def pools_host_memory():
    """oneDNN is on by default only on some CPUs."""
    from memtune.compat.tensorflow import tracing

    return tracing.pools_host_memory()


def compare(count=78, xla=0, processes=1, families=72):
    runs = trial_estimates.run_all(range(count), processes, bool(xla))
    runs += trial_estimates.run_all(range(families), processes, bool(xla), source=1)
    runtime = Runtime[keras.config.backend().upper()]
    if runtime is Runtime.TENSORFLOW and pools_host_memory():
        runtime = Runtime.TENSORFLOW_POOLED
    if runs[0].record.on_gpu:
        raise SystemExit("These trials ran on a GPU. Hide it with CUDA_VISIBLE_DEVICES=''.")
    fit(runs, overheads.on_host(runtime, bool(xla)))


if __name__ == "__main__":
    harness.main(compare, side=None)

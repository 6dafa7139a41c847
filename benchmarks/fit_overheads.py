"""Fits the estimator's overheads, on architectures that no benchmark reports on.

It prints figures for `memtune/estimation/overheads.py`, for the back end and device that it runs
on. TensorFlow has three sets: as it is, with TF_ENABLE_ONEDNN_OPTS=0, and with XLA=1.

Usage: python benchmarks/fit_overheads.py [ARCHITECTURES [XLA [PROCESSES]]]
"""

import dataclasses
import os

import harness
import keras
import numpy as np
import trial_estimates
from scipy.optimize import nnls

from memtune.backends.dataflow import Runtime
from memtune.estimation import overheads

NAMES_ON_HOST = ("fixed", "per_operation", "per_step_byte")
NAMES_ON_CARD = ("fixed_on_card", "per_step_byte")


def fit(runs, present, names):
    """Prints the overheads with the least relative error, outliers counting for less."""
    peaks = np.array([run.record.model_peak_bytes for run in runs])
    terms = np.array([[terms_of(run.estimate)[name] for name in names] for run in runs])
    constants = [dataclasses.asdict(present)[name] for name in names]
    unexplained = peaks - ([run.estimate.peak_bytes for run in runs] - terms @ constants)
    weights = 1 / peaks
    for _ in range(10):
        constants, _ = nnls(terms * weights[:, None], unexplained * weights)
        errors = (terms @ constants - unexplained) / peaks
        weights = 1 / peaks / np.sqrt(np.maximum(np.abs(errors), 0.04))
    low, high = np.percentile(1 / (1 + errors), [5, 95])
    print(", ".join(f"{name} {one:.2f}" for name, one in zip(names, constants, strict=True)))
    print(f"median error {np.median(np.abs(errors)):.1%}; nine in ten within {low:.2f}, {high:.2f}")


def terms_of(estimate):
    step_bytes = trial_estimates.step_mb(estimate) * 2**20
    return {
        "fixed": 1,
        "fixed_on_card": 1,
        "per_operation": estimate.operations,
        "per_step_byte": step_bytes,
    }


def compare(count=78, xla=0, processes=1):
    runs = trial_estimates.run_all(range(count), processes, bool(xla))
    runtime = Runtime[keras.config.backend().upper()]
    if runtime is Runtime.TENSORFLOW and os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "0":
        runtime = Runtime.TENSORFLOW_POOLED
    if runs[0].record.on_gpu:
        fit(runs, overheads.on_card(runtime), NAMES_ON_CARD)
    else:
        fit(runs, overheads.on_host(runtime, bool(xla)), NAMES_ON_HOST)


if __name__ == "__main__":
    harness.main(compare, side=None)

"""Fits the estimator's overheads, on architectures that `estimates.py` never reports on.

It prints three numbers for `memtune/estimation/forecast.py`. Run it as it is for `_POOLED`, with
TF_ENABLE_ONEDNN_OPTS=0 for `_UNPOOLED`, and with XLA=1 for `_COMPILED`.

Usage: python benchmarks/fit_overheads.py [ARCHITECTURES [XLA]]
"""

import os

import architectures
import harness
import numpy as np
from scipy.optimize import nnls

from memtune.estimation import forecast
from memtune.isolation.launcher import shared_launcher


def fit(estimates, peaks, present):
    """Returns the overheads with the least relative error, outliers counting for less."""
    step_bytes = [
        (e.breakdown["gradients"] + e.breakdown["activations"]) * 2**20 for e in estimates
    ]
    terms = np.array([np.ones(len(peaks)), [e.operations for e in estimates], step_bytes]).T
    constants = (present.fixed, present.per_operation, present.per_step_byte)
    unexplained = peaks - (np.array([e.peak_bytes for e in estimates]) - terms @ constants)
    weights = 1 / peaks
    for _ in range(10):
        constants, _ = nnls(terms * weights[:, None], unexplained * weights)
        errors = (terms @ constants - unexplained) / peaks
        weights = 1 / peaks / np.sqrt(np.maximum(np.abs(errors), 0.04))
    low, high = np.percentile(1 / (1 + errors), [5, 95])
    print("fixed {:.0f}, per_operation {:.0f}, per_step_byte {:.2f}".format(*constants))
    print(f"median error {np.median(np.abs(errors)):.1%}; nine in ten within {low:.2f}, {high:.2f}")


def compare(count=78, xla=0):
    shared_launcher().hold()
    cases = [architectures.draw(seed) for seed in range(count)]
    peaks = [architectures.run_trial(case, bool(xla)).peak_ram_bytes for case in cases]
    estimates = [architectures.estimate(case, bool(xla)) for case in cases]
    name = "_UNPOOLED" if os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "0" else "_POOLED"
    fit(estimates, np.array(peaks), getattr(forecast, "_COMPILED" if xla else name))


if __name__ == "__main__":
    harness.main(compare, side=None)

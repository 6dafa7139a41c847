"""Estimates against measured peaks, on architectures that the estimator was not fitted on.

From each family, it takes the first architectures from seed 1000 on whose peak is over 250 MiB. The
measured peak is the median of three real trials. Those take half an hour, so they are kept in
build/peaks.json. Delete that file to measure again.

Usage: python benchmarks/estimates.py [PER_FAMILY]
"""

import itertools
import json
import math
import statistics
import time
from pathlib import Path

import architectures
import harness
import keras
import numpy as np
from matplotlib.figure import Figure

from memtune.core.patching import patched
from memtune.process.launcher import shared_launcher

MIB = 2**20
ROOT = Path(__file__).parent.parent
PEAKS = ROOT / "build" / "peaks.json"
FIRST_SEED, SMALLEST_MIB, RUNS = 1000, 250, 3
BUDGETS = (128, 192, 256, 384, 512, 768, 1024)


def measure(case, run, xla=False):
    """Returns a trial's peak in MiB."""
    kept = json.loads(PEAKS.read_text()) if PEAKS.exists() else {}
    key = f"{case.name} run {run}" + " with XLA" * xla
    if key not in kept:
        record = architectures.run_trial(case, xla)
        assert record.reason is None, record.message
        kept[key] = record.peak_ram_bytes / MIB
        PEAKS.parent.mkdir(exist_ok=True)
        PEAKS.write_text(json.dumps(kept))
    return kept[key]


def choose(per_family):
    families = len(architectures.FAMILIES)
    for offset in range(families):
        drawn = map(architectures.draw, itertools.count(FIRST_SEED + offset, families))
        large = (case for case in drawn if measure(case, 0) > SMALLEST_MIB)
        yield from itertools.islice(large, per_family)


def usual_guesses(case):
    """Returns, in MiB, the parameters alone, and those with a batch of every layer's output."""
    model, outputs, call = case.build(), [], keras.Layer.__call__

    def note(layer, *args, **kwargs):
        result = call(layer, *args, **kwargs)
        if not isinstance(layer, keras.Model):
            outputs.extend(keras.tree.flatten(result))
        return result

    row = keras.tree.map_structure(lambda one: one[:1], case.data(1)[0])
    model(row)
    with patched(keras.Layer, "__call__", note):
        model(row)
    weights = 4 * model.count_params()
    # A recurrent layer's cell is called on symbolic tensors, and is no layer of the model.
    per_row = sum(math.prod(one.shape) * one.dtype.size for one in outputs if hasattr(one, "numpy"))
    keras.backend.clear_session()
    return weights / MIB, (weights + per_row * case.batch_size) / MIB


def print_errors(name, guesses, truth):
    median, ninetieth, worst = np.percentile(np.abs(guesses / truth - 1), [50, 90, 100])
    print(f"{name}: median error {median:.1%}, 90th percentile {ninetieth:.1%}, worst {worst:.1%}")


def bounds_of(cases, estimates):
    """Returns the lower bounds that a trial computes, which leave out the validation batch."""
    held_out = [sum(one.nbytes for one in keras.tree.flatten(case.data(1))) for case in cases]
    return np.array([one.lower_bound_mb for one in estimates]) - np.array(held_out) / MIB


def print_pruning(name, bounds, truth, least):
    """A candidate is pruned before training exactly if its lower bound is over the budget."""
    budgets = np.array(BUDGETS)[:, None]
    far_over = truth > 1.5 * budgets
    pruned = bounds > budgets
    print(
        f"{name}: {(pruned & far_over).sum()} of {far_over.sum()} pairs of a model and a budget "
        f"that it needs over 1.5 times are pruned ({pruned[far_over].mean():.0%}); "
        f"{(bounds > truth / 1.5).mean():.0%} at exactly 1.5 times. The bound is "
        f"{np.median(bounds / truth):.2f} of the peak, and at most {max(bounds / least):.2f} of "
        f"the smallest; {(bounds > least).sum()} could be pruned wrongly."
    )


def plot(truth, series):
    figure = Figure((6, 5), layout="constrained")
    axes = figure.subplots()
    ends = np.array([0.8 * min(truth), 1.25 * max(truth)])
    axes.fill_between(ends, 0.8 * ends, 1.2 * ends, color="0.9", label="within 20%")
    for (name, values), marker in zip(series.items(), "o+x", strict=True):
        axes.scatter(truth, values, s=20, marker=marker, label=name)
    axes.set(xscale="log", yscale="log", xlim=ends, ylim=(1, 20_000))
    axes.set(xlabel="Measured peak (MiB)", ylabel="Predicted peak (MiB)")
    axes.set_xticks([250, 500, 1000, 2000], ["250", "500", "1000", "2000"])
    axes.tick_params("x", which="minor", labelbottom=False)
    axes.legend(loc="upper left")
    figure.savefig(ROOT / "docs" / "estimates.png", dpi=110)


def compare(per_family=4):
    shared_launcher().hold()
    cases = list(choose(per_family))
    compiled = cases[::per_family]
    runs = np.array([[measure(case, run) for run in range(RUNS)] for case in cases])
    is_large = np.median(runs, 1) > SMALLEST_MIB  # A first run may have been a high one.
    cases, runs = list(itertools.compress(cases, is_large)), runs[is_large]
    truth, least = np.median(runs, 1), runs.min(1)
    compiled_truth = np.array([measure(case, 0, xla=True) for case in compiled])

    architectures.estimate(cases[0])  # Warms the fork server.
    estimates, seconds = [], []
    for case, peak in zip(cases, truth, strict=True):
        data = case.data()
        began = time.perf_counter()
        estimates.append(architectures.estimate(case, data=data))
        seconds.append(time.perf_counter() - began)
        print(f"{case.name}: {estimates[-1].peak_mb:.0f} MiB against {peak:.0f}", flush=True)
    with_xla = [architectures.estimate(case, xla=True) for case in compiled]
    parameters, outputs = np.array([usual_guesses(case) for case in cases]).T
    series = {
        "memtune.estimate": np.array([one.peak_mb for one in estimates]),
        "sum of layer outputs": outputs,
        "parameter count": parameters,
    }
    print(f"\n{len(cases)} architectures of {min(truth):.0f} to {max(truth):.0f} MiB")
    for name, values in series.items():
        print_errors(name, values, truth)
    inside = [
        one.range_mb[0] <= t <= one.range_mb[1] for one, t in zip(estimates, truth, strict=True)
    ]
    print(f"The range contains the measured peak for {sum(inside)}.")
    print(f"The median estimate takes {statistics.median(seconds):.2f} s.")
    print_pruning("Pruning", bounds_of(cases, estimates), truth, least)
    name = f"With XLA ({len(compiled)}, one run each)"
    print_errors(name, np.array([one.peak_mb for one in with_xla]), compiled_truth)
    print_pruning(name, bounds_of(compiled, with_xla), compiled_truth, compiled_truth)
    plot(truth, series)


if __name__ == "__main__":
    harness.main(compare, side=None)

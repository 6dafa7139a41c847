"""The peak and the time of `memtune.fit`, beside `Model.fit` and Keras's gradient accumulation.

Each run is a fresh process under `run_isolated`, which builds or loads a model and trains three
steps on one batch. Its peak is the weights and all that the call of `fit` takes. That of the whole
process, with the backend's start and the loading, is given beside it. Its time is that of the
quicker of the last two steps. Its error is the distance of its weights from the plain run's, as a
share of how far the plain run has moved them. If a target is refused, the budget that the refusal
names is tried.

It needs keras-hub, which `make build/hub/installed` puts in build/hub.

Usage: PYTHONPATH=build/hub python benchmarks/making_it_fit.py [OPTION]... [MODEL]...
"""

import argparse
import contextlib
import functools
import os
import re
import tempfile
import time
from pathlib import Path

import fine_tuning
import h5py
import harness
import keras
import numpy as np
import psutil

import memtune
from memtune import backends
from memtune.backends.keras_weights import model_bytes
from memtune.training import planner

STEPS = 3
WORK = fine_tuning.TARGETS | fine_tuning.FURTHER
CONTROLS = {
    "accumulation": "plain, on single rows with gradient_accumulation_steps",
    "reversed": "plain, with the rows in reverse order, to show how two orders of summation agree",
    "uncached": "memtune, with its files written out and dropped from the cache at every step",
}


class Clock(keras.callbacks.Callback):
    def __init__(self, drops_cache):
        super().__init__()
        self.drops_cache, self.times, self.written = drops_cache, [time.perf_counter()], []

    def on_epoch_end(self, epoch, logs=None):
        for link in list(Path("/proc/self/fd").iterdir()) * self.drops_cache:
            if link.is_file() and os.readlink(link).endswith("(deleted)"):
                os.fsync(int(link.name))
                os.posix_fadvise(int(link.name), 0, 0, os.POSIX_FADV_DONTNEED)
        self.times.append(time.perf_counter())
        self.written.append(psutil.Process().io_counters().write_chars)


def save(model, name):
    with h5py.File(f"{name}.h5", "w") as file:
        for place, weight in enumerate(model.weights):
            for start in range(0, weight.shape[0] if weight.ndim else 0, 2048):
                part = weight.value[start : start + 2048]
                file[f"{place} {start}"] = keras.ops.convert_to_numpy(part)


def distance(first, second):
    with h5py.File(f"{first}.h5") as one, h5py.File(f"{second}.h5") as other:
        return (
            sum(np.square(one[key][()] - other[key][()], dtype=float).sum() for key in one) ** 0.5
        )


def timed(method, figures):
    def run(*args):
        began = time.perf_counter()
        plan = method(*args)
        figures["planning"] += time.perf_counter() - began
        if plan:
            figures.update(plan=plan.summary, predicted=plan.peak_mb)
        return plan

    return run


def train(name, way, budget=None):
    work, figures = WORK[name], {"planning": 0.0, "plan": None}
    keras.utils.set_random_seed(0)
    parts = work.rows if way == "accumulation" else 1
    model = work.build(gradient_accumulation_steps=parts if parts > 1 else None)
    data = work.data(work.rows)
    if way == "reversed":
        data = keras.tree.map_structure(lambda one: one[::-1].copy(), data)
    if way == "plain":
        save(model, "before")
    clock = Clock(way == "uncached")
    arguments = dict(zip(("x", "y", "sample_weight"), data, strict=False))
    arguments |= {"batch_size": work.rows // parts, "epochs": STEPS, "callbacks": [clock]}
    if budget:
        for method in ("__init__", "choose"):
            setattr(planner.Planner, method, timed(getattr(planner.Planner, method), figures))
    fit = functools.partial(memtune.fit, model, max_ram_mb=budget) if budget else model.fit
    backends.current().steps().return_free_memory()  # What loading has left would hide some of it.
    with memtune.track() as usage:
        fit(**arguments, shuffle=False, verbose=0)
    figures["peak"] = usage.peak_ram_mb + model_bytes(model) / 2**20
    save(model, way)
    seconds = np.diff(clock.times)
    written = (clock.written[-1] - clock.written[-2]) / 2**20
    return {**figures, "first": seconds[0], "step": min(seconds[1:]), "written": written}


def compare(name, shares, controls):
    work = WORK[name]
    if work.pretrained:
        memtune.run_isolated(fine_tuning.convert, work.pretrained)
    plain = memtune.run_isolated(train, name, "plain")
    peak, step, moved = plain.value["peak"], plain.value["step"], distance("plain", "before")
    print(f"{name}: plain {peak:.0f} MiB, {step:.2f} s a step, {plain.value['first']:.0f} s first")
    target = work.share * (4 / 3 if keras.config.backend() == "jax" else 1)
    runs = [("memtune", share) for share in shares or [target]]
    runs += [(one, target if one == "uncached" else None) for one in controls]
    while runs:
        way, share = runs.pop(0)
        if work.rows == 1 and not share:
            continue
        label = f"  {way} under {share:.2f}" if share else f"  {way}"
        try:
            run = memtune.run_isolated(train, name, way, share and int(share * peak))
        except memtune.BudgetError as error:
            print(f"{label}: REFUSED. {' '.join(str(error).split())}", flush=True)
            enough = int(re.search(r"budget of (\d+) MiB", str(error))[1]) / peak
            runs[:0] = [(way, enough)] * (not shares and share == target)
            continue
        found = run.value
        line = f"{label}: peak {found['peak'] / peak:.3f} ({found['peak']:.0f} MiB), "
        line += f"whole process {run.peak_ram_mb / plain.peak_ram_mb:.3f}, "
        line += f"time {found['step'] / step:.2f}, error {distance('plain', way) / moved:.1e}"
        if share:
            line += (
                f", predicted {found['predicted']:.0f} MiB, {found['planning']:.0f} s planning, "
            )
            line += f"{found['first']:.0f} s first, {found['written']:.0f} MiB written a step; "
            line += str(found["plan"])
        print(line + " OVER" * bool(share and found["peak"] > share * peak), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("models", nargs="*", default=list(fine_tuning.TARGETS))
    parser.add_argument("--shares", type=lambda text: list(map(float, text.split(","))))
    for control, meaning in CONTROLS.items():
        parser.add_argument(f"--{control}", action="store_true", help=f"also run {meaning}")
    given = parser.parse_args()
    harness.describe_machine()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for one in given.models:
            compare(one, given.shares, [each for each in CONTROLS if getattr(given, each)])

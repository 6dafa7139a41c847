"""The estimate and the lower bound for a GPU, beside what XLA's compiler plans for that GPU.

Nothing runs on a GPU. The compiler's figure is a step's arguments, results and temporary buffer,
with autotuning off. The figures are kept in tests/data/gpu_compiler.csv, of which this prints a
summary. Each model of `published_models.py` is compiled in float32 and in mixed precision for the
A100 and the H100, two of those four on each backend, and for inference on both.

--estimate refreshes memtune's columns, in about 20 minutes, and compiles only the rows that the
table lacks. --compile compiles every row again, in about two hours. Compiling needs JAX's CUDA
plugin, which `make build/cuda/installed build/hub/installed` installs.

Usage: PYTHONPATH=build/hub build/cuda/bin/python benchmarks/gpu_compiler.py
       [--estimate | --compile] [MODEL]...
"""

import argparse
import dataclasses
import fcntl
import importlib.metadata
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pandas as pd

TABLE = Path(__file__).parent.parent / "tests" / "data" / "gpu_compiler.csv"
KEY = ["backend", "model", "precision", "step"]
# The GPU for float32, and that for mixed precision.
GPUS = {"tensorflow": ("A100-40GB", "H100"), "jax": ("H100", "A100-40GB")}
PACKAGES = ("jax", "jax-cuda12-plugin", "tensorflow", "keras", "keras-hub")
MIB = 2**20


def jobs(backend):
    """Yields each row's description, and its case."""
    import published_models as models

    cases = [(family, case) for family, group in models.CASES.items() for case in group]
    for number, (family, case) in enumerate(cases):
        plain, mixed = models.variants(case, number)
        steps = zip((plain, mixed, plain), (*GPUS[backend], "A100-40GB"), strict=True)
        for step, (variant, gpu) in zip(("train", "train", "predict"), steps, strict=True):
            row = dict(zip(KEY, (backend, case.name, variant.policy, step), strict=True))
            kinds = {"is_published": family in models.PUBLISHED}
            kinds["is_held_out"] = family not in models.CALIBRATED_ON
            yield {**row, "family": family, **kinds, "gpu": gpu, "rows": case.batch_size}, variant


def measure(number, known):
    """Returns a row of the table. `known` has the compiler's figures, if they are kept."""
    import keras

    from memtune import backends
    from memtune.backends.dataflow import Compiled
    from memtune.backends.keras_weights import state_of
    from memtune.budget.known_gpus import KNOWN_GPUS
    from memtune.budget.limits import Budget
    from memtune.compat import keras_xla
    from memtune.estimation import forecast
    from memtune.estimation.inputs import Inputs
    from memtune.meters.gpu import Gpu
    from memtune.tools import examples

    row, case = list(jobs(keras.config.backend()))[number]
    training = row["step"] == "train"
    tracer = backends.current().tracer(lambda: None, need_values=False)
    with tracer.deferring():
        model = keras_xla.build_as_on_a_gpu(lambda: case.build("auto"))
        if keras_xla.layer_outside_xla(model):
            return {**row, "missing": "cuDNN runs its recurrent layer"}
        example = examples.Example.parse(None, *dataclasses.replace(case, batch_size=1).data(1))
        batch = examples.symbolic(example.one_row(model, training), case.batch_size)
        step = tracer.trace(model, batch, training)
        try:
            compiled = Compiled(*known) if known else step.ask_compiler(KNOWN_GPUS[row["gpu"]])
        except Exception as error:
            # Later lines name the files of this machine.
            return {**row, "missing": str(error).splitlines()[0][:100]}
    weights = [one for group in state_of(model, tracer.alive(), training) for one in group]
    total = sum(one.size for one in weights) + step.batch_bytes + compiled.size
    step = dataclasses.replace(step, ask_compiler=lambda gpu: compiled)

    def as_in_a_trial(limit):
        budget = Budget((Gpu("GPU-0", "present", None),), (0,), (int(limit),))
        estimate = forecast.of_step(model, weights, step, Inputs(), budget.device, budget)
        return estimate.why_too_large(budget) is not None

    estimated, asked = (
        forecast.of_step(model, weights, step, Inputs(), row["gpu"], compiles=compiles)
        for compiles in (False, True)
    )
    return {
        **row,
        "step_bytes": compiled.size,
        "scratch_bytes": compiled.scratch,
        "compiled_mb": round(total / MIB, 2),
        "estimate_mb": round(estimated.peak_mb, 2),
        "bound_mb": round(estimated.lower_bound_mb, 2),
        "bound_with_compiler_mb": round(asked.lower_bound_mb, 2),
        "is_pruned_if_it_fits": as_in_a_trial(total),
        "is_pruned_if_over": as_in_a_trial(total / 1.1),
    }


def measure_all(backend, compiles, names):
    """Runs in a process of its own, which imports Keras and forks once for each row."""
    os.environ.update(KERAS_BACKEND=backend, JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
    import keras_hub  # noqa: F401 - so that no fork has to

    table = read().set_index(KEY)
    for number, (row, _) in enumerate(jobs(backend)):
        key = tuple(row[name] for name in KEY)
        old = table.loc[key] if key in table.index and not compiles else None
        if (names and row["model"] not in names) or (old is not None and pd.notna(old.missing)):
            continue
        known = None if old is None else (int(old.step_bytes), int(old.scratch_bytes))
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
            fresh = fork.submit(measure, number, known).result()
        keep(fresh, is_compiled=known is None)
        print(*key, fresh.get("compiled_mb"), fresh.get("estimate_mb"), flush=True)


def read():
    return pd.read_csv(TABLE, comment="#", dtype={"step_bytes": "Int64", "scratch_bytes": "Int64"})


def keep(row, is_compiled):
    """Writes a row into the table at once, so that a run that is interrupted loses nothing."""
    with TABLE.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        header, table = file.readline(), read()
        if is_compiled:
            versions = ", ".join(f"{one} {importlib.metadata.version(one)}" for one in PACKAGES)
            header = f"# Compiled and not run, by benchmarks/gpu_compiler.py with {versions}.\n"
        table.loc[len(table)] = row
        table = table.drop_duplicates(KEY, keep="last").sort_values(KEY)
        table = table.astype({"step_bytes": "Int64", "scratch_bytes": "Int64"})
        TABLE.write_text(header + table.to_csv(index=False))


def refresh(compiles, names):
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(2, spawn, max_tasks_per_child=1) as pool:
        for part in [pool.submit(measure_all, backend, compiles, names) for backend in GPUS]:
            part.result()


def errors(rows):
    return (rows.estimate_mb / rows.compiled_mb - 1).abs()


def summarize(table):
    print(table[table.missing.notna()].groupby(["backend", "missing"]).model.unique().to_string())
    table = table[table.missing.isna()]
    training = table[table.step == "train"]
    held_out = training[training.is_held_out]
    groups = {
        "Training, held out": held_out,
        "  published models": held_out[held_out.is_published],
        "  small models": held_out[~held_out.is_published],
        **{f"  {name}": rows for by in ("backend", "gpu") for name, rows in held_out.groupby(by)},
        "  float32": held_out[held_out.precision == "float32"],
        "  mixed precision": held_out[held_out.precision != "float32"],
        "Training, calibrated on": training[~training.is_held_out],
        "Inference, held out": table[(table.step == "predict") & table.is_held_out],
    }
    for name, rows in groups.items():
        median, high, worst = errors(rows).quantile([0.5, 0.9, 1])
        print(
            f"{name:24} {len(rows):3} steps: median {median:.1%}, p90 {high:.1%}, worst {worst:.1%}"
        )
    for column in ("bound_mb", "bound_with_compiler_mb"):
        shares = (training[column] / training.compiled_mb).quantile([0, 0.5, 1])
        print(f"{column} over the compiler's figure:", *(f"{one:.2f}" for one in shares))
    for backend, rows in training.groupby("backend"):
        wrong, right = rows.is_pruned_if_it_fits.sum(), rows.is_pruned_if_over.sum()
        print(f"{backend}: of {len(rows)}, {wrong} pruned though they fit, {right} when 10% over")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--estimate", action="store_true")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("models", nargs="*")
    arguments = parser.parse_args()
    if arguments.estimate or arguments.compile:
        refresh(arguments.compile, arguments.models)
    summarize(read())

"""The compiler's figures that `benchmarks/gpu_compiler.py` has kept, and their models."""

import dataclasses
import importlib

import pandas as pd

import memtune
from tests.support import BACKEND, ROOT

TABLE = pd.read_csv(ROOT / "tests" / "data" / "gpu_compiler.csv", comment="#")
TABLE = TABLE[TABLE.missing.isna()]


def case_named(monkeypatch, name):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    groups = importlib.import_module("published_models").CASES.values()
    return next(one for group in groups for one in group if one.name == name)


def estimate_again(monkeypatch, name, is_mixed=False, step="train", **options):
    """Returns a row of the table, and what `memtune.estimate` says of it now."""
    rows = TABLE[(TABLE.backend == BACKEND) & (TABLE.model == name) & (TABLE.step == step)]
    [row] = rows[(rows.precision != "float32") == is_mixed].itertuples()
    case = dataclasses.replace(case_named(monkeypatch, name), policy=row.precision)
    x, y = dataclasses.replace(case, batch_size=1).data(1)
    arguments = {"x": x, "y": y, "training": step == "train", "device": row.gpu, **options}
    return row, memtune.estimate(lambda: case.build("auto"), batch_size=row.rows, **arguments)

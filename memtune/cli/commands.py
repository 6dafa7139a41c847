"""What each command does. Each imports only what it needs, since most need no backend."""

import importlib
import json
import math
import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from memtune.budget.known_gpus import parse_device
from memtune.cli.streams import quiet_unless_failing
from memtune.core.text import as_text
from memtune.errors import ArgumentError, ProjectError

_SIGNALLED = 128  # A shell adds the signal's number to this.


def table(arguments: Namespace) -> None:
    """``memtune table``."""
    from memtune.reporting import selection, summary
    from memtune.reporting.project import Project
    from memtune.reporting.table import memory_table

    project = Project.read(arguments.directory)
    whole = memory_table(project.trials)
    rows = selection.select(whole, arguments.where, arguments.sort, arguments.descending)
    if arguments.csv:
        sys.stdout.buffer.write(selection.to_csv(rows).encode(errors="backslashreplace"))
    elif arguments.json:
        rows = rows.replace({math.inf: "inf", -math.inf: "-inf"})  # Or they would read as unknown.
        print(rows.to_json(orient="records", double_precision=15))
    elif rows.empty and project.trials:
        print(f"None of the {len(project.trials)} trials meets the conditions.")
    else:
        trials = [project.trials[place] for place in rows.index]
        summary.print_summary(trials, project.objective.name, project.best_id)


def report(arguments: Namespace) -> None:
    """``memtune report``."""
    from memtune.reporting.project import Project
    from memtune.reporting.report import render

    page = render(Project.read(arguments.directory))
    try:
        Path(arguments.output).write_text(page, "utf-8", "backslashreplace")
    except OSError as error:
        raise ArgumentError(
            f"Cannot write {as_text(arguments.output)}: {error.strerror}. Give -o the name of a "
            "file in a folder that exists, and that you may write to."
        ) from error
    print(f"Wrote {as_text(arguments.output)}.", file=sys.stderr)


def watch(arguments: Namespace) -> None:
    """``memtune watch``."""
    from memtune.reporting import live, project

    live.watch(project.find(arguments.directory))


def run(arguments: Namespace) -> int:
    """``memtune run``."""
    from memtune.budget import preflight
    from memtune.budget.request import BudgetRequest
    from memtune.cli import script_report
    from memtune.tools import script

    argv = arguments.argv[arguments.argv[:1] == ["--"] :]
    if not argv or not (arguments.module or os.path.isfile(argv[0])):
        found = f"there is no file {as_text(argv[0])}" if argv else "none was given"
        raise ArgumentError(
            "run takes a Python script, as in memtune run train.py, or a module, as in "
            f"memtune run -m project.train; {found}."
        )
    request = BudgetRequest.parse(
        max_gpu_mb=arguments.max_gpu_mb,
        max_ram_mb=arguments.max_ram_mb,
        allocation=arguments.allocation,
    )
    budget = request.resolve(None)
    for doubt in preflight.doubts_about_share(budget, request.max_gpu):
        print(f"memtune: warning: {doubt}", file=sys.stderr)
    preflight.say_if_ram_is_limited(request, budget)
    code, record = script.run(argv, request, budget, is_module=arguments.module)
    code = _SIGNALLED - code if code < 0 else code
    if arguments.json:
        print(f"\n{script_report.as_json(code, record)}", file=sys.stderr)
    else:
        print(f"memtune: {script_report.in_words(record)}", file=sys.stderr)
    return code


def estimate(arguments: Namespace) -> int:
    """``memtune estimate``."""
    path = Path(arguments.model)
    if not path.is_file() or path.suffix != ".keras":
        found = "is not one" if path.exists() else "does not exist"
        raise ArgumentError(
            f"estimate takes a .keras file, the only kind that Keras loads safely, and "
            f'{as_text(path)} {found}. Write one with model.save("model.keras").'
        )
    from memtune.core.arguments import parse_count
    from memtune.core.units import format_mib, parse_size

    batch_size = parse_count("--batch-size", arguments.batch_size)
    rows = batch_size if arguments.inference else 1
    if arguments.inference_batch_size is not None:
        rows = parse_count("--inference-batch-size", arguments.inference_batch_size)
    device = parse_device(arguments.device)
    budgets = {"max_gpu_mb": arguments.max_gpu_mb, "max_ram_mb": arguments.max_ram_mb}
    has_budget = any(map(parse_size, budgets, budgets.values()))
    if arguments.approximate and not has_budget:
        raise ArgumentError("--approximate needs a budget. Add --max-gpu-mb or --max-ram-mb.")
    _load_keras()
    from memtune.tools import estimating, fitting, saved_model

    build = saved_model.loader(path, not arguments.inference, arguments.modules)
    shapes = arguments.input_shape
    shared: dict[str, Any] = {
        "batch_size": batch_size,
        "input_shape": shapes[0] if shapes and len(shapes) == 1 else shapes,
        "training": not arguments.inference,
        "device": device,
        "method": arguments.method,
    }
    result = estimating.estimate(build, **shared)
    deployed = result
    if not arguments.inference or rows != batch_size:
        deployed = estimating.estimate(build, **{**shared, "batch_size": rows, "training": False})
    sizes = {"model_mb": deployed.model_mb, "inference_mb": deployed.inference_mb}
    figures = {**result.as_plain_data(), **sizes, "inference_batch_size": rows}
    if not arguments.json:
        print(f"{result}\n\nOnce deployed, at batch size {rows}:")
        for name, size in sizes.items():
            print(f"{'unknown' if size is None else format_mib(size):>14}  {name}", flush=True)
    if has_budget and result.peak_mb is not None:
        plan = fitting.plan(build, approximate=arguments.approximate, **budgets, **shared)
        figures["plan"] = plan.as_plain_data()
        if not arguments.json:
            print(f"\n{plan}")
    if arguments.json:
        print(json.dumps(figures))
    return int(result.peak_mb is None)


def doctor(arguments: Namespace) -> int:
    """``memtune doctor``."""
    from memtune.cli import self_test
    from memtune.tools import doctor

    findings = doctor.examine()
    if not arguments.json:
        print(doctor.in_words(findings) + "\nSelf-test" * arguments.self_test, flush=True)
    for result in self_test.results() if arguments.self_test else ():
        findings.setdefault("self_test", []).append(result)
        if not arguments.json:
            print(self_test.in_words(result), flush=True)
    verdict = findings["verdict"] = doctor.judge(findings)
    print(json.dumps(findings) if arguments.json else doctor.verdict_in_words(verdict))
    return int(not verdict["ready"])


def demo(arguments: Namespace) -> None:
    """``memtune demo``."""
    _load_keras()
    from memtune.cli import demo

    try:
        demo.run(arguments.max_gpu_mb, arguments.directory, starting=quiet_unless_failing)
    except ProjectError as error:
        raise ProjectError(f"{error} For the demo, give another --directory.") from error


def _load_keras() -> None:
    from memtune import backends

    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    installed = backends.installed()
    # Keras would default to TensorFlow even where that is not installed.
    if installed and "tensorflow" not in installed:
        os.environ.setdefault("KERAS_BACKEND", installed[0])
    with quiet_unless_failing():
        importlib.import_module("keras")

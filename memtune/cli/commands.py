"""What each command does. Each imports only what it needs, since most need no back end."""

import json
import os
import sys
from argparse import Namespace
from pathlib import Path

from memtune.budget import parse_size, to_mib
from memtune.errors import ArgumentError
from memtune.text import as_text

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


def run(arguments: Namespace) -> int:
    """``memtune run``."""
    from memtune.isolation import preflight, script
    from memtune.isolation.limits import Request
    from memtune.reporting import wording

    argv = arguments.argv[arguments.argv[:1] == ["--"] :]
    if not argv or not os.path.isfile(argv[0]):
        found = f"there is no file {as_text(argv[0])}" if argv else "none was given"
        raise ArgumentError(f"run takes a Python script, as in memtune run train.py; {found}.")
    max_gpu = parse_size("--max-gpu-mb", arguments.max_gpu_mb)
    request = Request(max_gpu, parse_size("--max-ram-mb", arguments.max_ram_mb))
    limits = request.resolve(None)
    for doubt in preflight.doubts_about_share(limits.gpus, request.max_gpu):
        print(f"memtune: warning: {doubt}", file=sys.stderr)
    preflight.say_if_held_against_host(request, limits)
    code, record = script.run(argv, request, limits)
    code = _SIGNALLED - code if code < 0 else code
    if arguments.json:
        figures = {
            "exit_code": code,
            "reason": record.reason,
            "peak_gpu_mb": to_mib(record.peak_gpu_bytes),
            "peak_ram_mb": to_mib(record.peak_ram_bytes),
            "gpu_process_mb": to_mib(record.gpu_process_bytes),
            "seconds": record.seconds,
        }
        print(f"\n{json.dumps(figures)}", file=sys.stderr)
    else:
        print(f"memtune: {wording.script_line(record)}", file=sys.stderr)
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
    _choose_back_end()
    from memtune.toolkit.saved_model import estimate_saved

    shapes = arguments.input_shape
    result = estimate_saved(
        path,
        batch_size=arguments.batch_size,
        input_shape=shapes[0] if shapes and len(shapes) == 1 else shapes,
        training=not arguments.inference,
        device=arguments.device,
    )
    print(json.dumps(result.as_plain_data()) if arguments.json else result)
    return int(result.peak_mb is None)


def doctor(arguments: Namespace) -> int:
    """``memtune doctor``."""
    from memtune.toolkit import doctor, self_test

    findings = doctor.examine()
    if not arguments.json:
        print(doctor.in_words(findings) + "\nSelf-test" * arguments.self_test, flush=True)
    for result in self_test.results() if arguments.self_test else ():
        findings.setdefault("self_test", []).append(result)
        if not arguments.json:
            print(self_test.in_words(result), flush=True)
    if arguments.json:
        print(json.dumps(findings))
    return int(any(one["passed"] is False for one in findings.get("self_test", ())))


def demo(arguments: Namespace) -> None:
    """``memtune demo``."""
    _choose_back_end()
    from memtune import demo

    demo.run(arguments.max_gpu_mb, arguments.directory)


def _choose_back_end() -> None:
    """Keras would default to TensorFlow even where that is not installed."""
    from memtune import backends

    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    installed = backends.installed()
    if installed and "tensorflow" not in installed:
        os.environ.setdefault("KERAS_BACKEND", installed[0])

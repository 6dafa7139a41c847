"""Defines the arguments of each command."""

import argparse
from collections.abc import Callable
from typing import Any

import memtune
from memtune.budget.known_gpus import KNOWN_GPUS
from memtune.cli import commands

_PROJECT = "the project's folder, or a parent of it"
_SIZE = "a number of MiB, or a size such as 4GB or 46%%"


def make_parser() -> argparse.ArgumentParser:
    """Returns a parser whose result has the function to call as `command`."""
    parser = argparse.ArgumentParser(prog="memtune", description="Memory tools for Keras.")
    version: dict[str, Any] = {"action": "version", "version": f"memtune {memtune.__version__}"}
    parser.add_argument("--version", **version)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(command: Callable[..., Any], summary: str) -> argparse.ArgumentParser:
        one = subparsers.add_parser(
            command.__name__, help=summary, description=summary, allow_abbrev=False
        )
        one.add_argument("--version", **version)
        one.set_defaults(command=command)
        return one

    _table(add(commands.table, "show each trial of a project with its peak memory"))
    _report(add(commands.report, "write a project's charts and table into one HTML file"))
    watch = add(commands.watch, "follow a running search on one screen, until it ends")
    watch.add_argument("directory", metavar="DIR", help=_PROJECT)
    _run(add(commands.run, "run an unchanged script with GPU memory growth or a budget"))
    _estimate(add(commands.estimate, "predict a saved model's peak memory without training it"))
    _doctor(add(commands.doctor, "check whether memtune works with this machine and its libraries"))
    _demo(add(commands.demo, "tune and train digit classifiers under a budget, in two minutes"))
    return parser


def _table(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help=_PROJECT)
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--csv", action="store_true", help="print every column as CSV")
    forms.add_argument("--json", action="store_true", help="print every column as JSON")
    parser.add_argument(
        "--where",
        action="append",
        default=[],
        metavar="CONDITION",
        help='keep only matching rows, as in "peak_ram_mb<500" or status=pruned; repeatable',
    )
    parser.add_argument("--sort", metavar="COLUMN", help="sort by a column, such as score")
    parser.add_argument("--descending", action="store_true", help="put the largest first")


def _report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help=_PROJECT)
    parser.add_argument(
        "-o", "--output", default="report.html", metavar="FILE", help="default: %(default)s"
    )


def _run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max-gpu-mb", metavar="SIZE", help=f"the limit on each GPU: {_SIZE}")
    parser.add_argument("--max-ram-mb", metavar="SIZE", help="the limit on RAM")
    parser.add_argument(
        "--allocation",
        type=str.lower,
        choices=("growth", "reserve"),
        default="growth",
        help="take GPU memory as needed (the default), or the whole limit at the start",
    )
    parser.add_argument(
        "--json", action="store_true", help="give the peaks as JSON, in standard error's last line"
    )
    parser.add_argument(
        "-m", dest="module", action="store_true", help="run a module, as python -m does"
    )
    # The script and its arguments are one list, or argparse would drop a "--" after the script.
    parser.add_argument(
        "argv",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT ARGS",
        help="a Python file, or with -m a module, and its arguments",
    )
    parser.usage = (
        "%(prog)s [-h] [--max-gpu-mb SIZE] [--max-ram-mb SIZE] [--allocation MODE] "
        "[--json] (SCRIPT | -m MODULE) [ARGS ...]"
    )


def _estimate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a .keras file, loaded in Keras's safe mode")
    parser.add_argument("--batch-size", type=int, required=True, metavar="N")
    parser.add_argument(
        "--input-shape",
        type=_shape,
        action="append",
        metavar="SHAPE",
        help="the shape of one example, such as 224,224,3, if the model does not fix it; "
        "give it once for each input",
    )
    parser.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module or Python file that defines the model's custom layers, losses or metrics; "
        "repeatable",
    )
    parser.add_argument("--inference", action="store_true", help="estimate predict instead of fit")
    parser.add_argument(
        "--inference-batch-size",
        type=int,
        metavar="N",
        help="the batch of the printed inference memory; default: 1, or with --inference the batch",
    )
    parser.add_argument(
        "--device",
        metavar="NAME",
        help=f"cpu, gpu, or one of {', '.join(KNOWN_GPUS)}; default: where it would run",
    )
    parser.add_argument(
        "--method",
        type=str.lower,
        choices=("estimate", "compile"),
        default="estimate",
        help="compile asks XLA's compiler for that GPU, and needs JAX's CUDA plugin",
    )
    for flag in ("--max-gpu-mb", "--max-ram-mb"):
        parser.add_argument(flag, metavar="SIZE", help="also print how the model would fit this")
    parser.add_argument(
        "--approximate", action="store_true", help="let that plan split batch statistics"
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def _shape(text: str) -> tuple[int, ...]:
    sizes = text.lower().strip("() ,").replace("x", ",").split(",")
    if not all(size.strip().isdecimal() and int(size) for size in sizes):
        raise argparse.ArgumentTypeError(f"takes sizes such as 224,224,3; got {text!r}")
    return tuple(map(int, sizes))


def _doctor(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--self-test",
        action="store_true",
        help="also test that limits hold, peaks are right and memory returns, on each backend",
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def _demo(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max-gpu-mb", default="200", metavar="SIZE", help="default: %(default)s")
    parser.add_argument("--directory", metavar="DIR", help="keep the project, in DIR/digits")

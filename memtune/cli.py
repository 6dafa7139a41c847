"""The ``memtune`` command."""

import argparse
import sys
from collections.abc import Sequence

import memtune

_INTERRUPTED = 130  # What a shell reports after SIGINT.


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="memtune", description="Memory tools for Keras.")
    parser.add_argument("--version", action="version", version=f"memtune {memtune.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    summary = "search for a digit classifier under a memory budget, in about a minute"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument("--max-gpu-mb", default="200", metavar="SIZE", help="default: %(default)s")
    demo.add_argument("--directory", metavar="DIR", help="keep the project, in DIR/digits")
    demo.set_defaults(run=_demo)
    return parser


def _demo(arguments: argparse.Namespace) -> None:
    from memtune import demo

    demo.run(arguments.max_gpu_mb, arguments.directory)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit code."""
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except memtune.MemtuneError as error:
        print(f"memtune: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0

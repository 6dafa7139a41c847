"""Lines that tell the user, once, what a figure or a limit means on this machine."""

import functools
import sys

_PREFIX = "memtune: "


@functools.cache
def say_once(text: str) -> None:
    """Prints a line on standard error, unless this process has printed it before."""
    print(f"{_PREFIX}{text}", file=sys.stderr)


def repeat_from(output: str) -> None:
    """Says in this process what another said as it started, so that not every trial says it."""
    for line in output.splitlines():
        if line.startswith(_PREFIX):
            say_once(line.removeprefix(_PREFIX))

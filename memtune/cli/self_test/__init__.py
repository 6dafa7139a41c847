"""Proving on this machine, with each backend that is installed, that memtune's promises hold."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any

from memtune import backends
from memtune.core.text import as_text
from memtune.process import interpreter

MARK = "memtune-self-test:"

Finding = tuple[bool | None, str]
"""Whether a check has passed, or `None` if it cannot be made here; and what was seen."""

_WORDS = {True: "ok", False: "FAILED", None: "skipped"}


def results() -> Iterator[dict[str, Any]]:
    """Yields each check's "backend", "check", "passed" and "seen" as it ends.

    Keras takes one backend for the life of a process, so each gets its own.
    """
    for name in backends.installed():
        with tempfile.TemporaryFile() as log:
            process = interpreter.start(
                "memtune.cli.self_test.checks", [], name, subprocess.PIPE, log
            )
            with process:
                assert process.stdout is not None
                try:
                    for line in map(bytes.decode, process.stdout):
                        if line.startswith(MARK):
                            yield {"backend": name, **json.loads(line.removeprefix(MARK))}
                    process.wait()
                finally:
                    process.kill()
            if process.returncode:
                log.seek(0)
                seen = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                yield {"backend": name, "check": "it runs", "passed": False, "seen": seen}


def in_words(result: dict[str, Any]) -> str:
    """Writes one result on one line."""
    seen = as_text(result["seen"])
    return f"  {_WORDS[result['passed']]:7} {result['backend']}: {result['check']} ({seen})"

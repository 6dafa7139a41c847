"""Reads the kernel's "name value" files, quickly enough to do it every few milliseconds."""

import os
import re

_FIELD = re.compile(rb"^(\w+):?[ \t]+(\d+)( kB)?$", re.MULTILINE)


def read_text(path: str) -> bytes:
    """Returns a file's contents, or no bytes if it is missing or may not be read."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return b"".join(iter(lambda: os.read(descriptor, 65536), b""))
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def read_fields(path: str) -> dict[str, int]:
    """Returns a file's numeric fields, with sizes in bytes."""
    return {
        name.decode(): int(number) * (1024 if in_kib else 1)
        for name, number, in_kib in _FIELD.findall(read_text(path))
    }

"""Reads what a process has mapped, and finds the pages that are its own and not its parent's."""

import bisect
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from memtune.meters.procfs import read_text

_FIELDS = (b"Rss", b"Pss", b"Private_Clean", b"Private_Dirty", b"Anonymous", b"SwapPss")
_MAPPING = re.compile(
    rb"([0-9a-f]+)-([0-9a-f]+) \S+ \S+ (\w+):(\w+) (\d+).*\n"
    + b"".join(rb"(?:.*\n)*?%s: +(\d+) kB\n" % name for name in _FIELDS)
)
_LAST_LINE = re.compile(rb"VmFlags:.*\n")
_HOLDS_MEMORY = re.compile(rb"\n(?:Anonymous|SwapPss): +[1-9]")

FileId = tuple[int, int]
"""A file's device and inode."""


class Mapping(NamedTuple):
    """One range of a process's addresses, with its sizes in bytes.

    Attributes:
        proportional: The resident size, with a page that n processes map counted as 1/n.
        private: The anonymous pages that no other process maps.
        common: Those that another does, since a fork.
        common_share: Their proportional size.
        swap_share: The proportional size of the pages that are swapped out.
    """

    start: int
    end: int
    file: FileId
    resident: int
    proportional: int
    private: int
    common: int
    common_share: int
    swap_share: int


def file_id(major: bytes, minor: bytes, inode: bytes) -> FileId:
    """Reads the fields with which the kernel names a mapping's file."""
    return os.makedev(int(major, 16), int(minor, 16)), int(inode)


def read(pid: int) -> list[Mapping]:
    """Returns a process's mappings that hold memory, in order. It walks the page tables."""
    mappings = []
    for text in _LAST_LINE.split(read_text(f"/proc/{pid}/smaps")):
        is_shared = text.partition(b" ")[2][3:4] == b"s"  # Most are only a library's code.
        if not (is_shared or _HOLDS_MEMORY.search(text)) or not (match := _MAPPING.match(text)):
            continue
        start, end, major, minor, inode, *sizes = match.groups()
        resident, proportional, clean, dirty, anonymous, swap = (int(one) * 1024 for one in sizes)
        if anonymous == resident:
            private = clean + dirty
            share = max(0, proportional - private)
        else:  # A file's pages are among them, and the kernel does not say whose share is whose.
            private, share = min(dirty, anonymous), 0
        place = int(start, 16), int(end, 16), file_id(major, minor, inode)
        figures = resident, proportional, private, anonymous - private, share, swap
        mappings.append(Mapping(*place, *figures))
    return mappings


def share_beyond(mappings: Sequence[Mapping], ancestors: Sequence[Sequence[Mapping]]) -> int:
    """Returns a process's share of the pages that it has in common with others, and no ancestor.

    Summed over a family, that counts each such page once. A fork keeps its addresses, and a page
    has the same share in every process that maps it. So in each range, the ancestor's share is
    taken off, whichever other processes have those pages too.
    """
    total = 0
    for one in mappings:
        if not (one.common or one.swap_share):
            continue
        same = [other for ancestor in ancestors for other in _overlapping(ancestor, one)]
        share = one.common_share - sum(other.common_share for other in same)
        # Shares change if any process forks or ends between two reads. Sizes do not.
        most = (one.common - sum(other.common for other in same)) // 2
        swapped = one.swap_share - sum(other.swap_share for other in same)
        total += max(0, min(share, most)) + max(0, swapped)
    return total


def _overlapping(mappings: Sequence[Mapping], one: Mapping) -> Sequence[Mapping]:
    first = bisect.bisect_right(mappings, one.start, key=lambda other: other.end)
    return mappings[first : bisect.bisect_left(mappings, one.end, key=lambda other: other.start)]

"""Makes glibc return freed memory to the system. With another C library, this does nothing."""

import contextlib
import ctypes
import functools
import mmap
import platform
from collections.abc import Iterator

from memtune.core.units import MIB

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_SMALL_BYTES, _LARGEST_KEPT_BYTES = 2**15, 32 * MIB

_returns_large_blocks = False


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def trim() -> None:
    """Returns the heap's free pages to the system."""
    if libc := _glibc():
        libc.malloc_trim(0)


def drop_pages(address: int, size: int) -> None:
    """Returns the pages inside a block whose contents do not matter."""
    start, stop = -(-address // mmap.PAGESIZE), (address + size) // mmap.PAGESIZE
    if libc := _glibc():
        pages = (
            ctypes.c_void_p(start * mmap.PAGESIZE),
            ctypes.c_size_t((stop - start) * mmap.PAGESIZE),
        )
        libc.madvise(*pages, mmap.MADV_DONTNEED)


def return_large_blocks() -> None:
    """Makes every large block go back to the system as soon as it is freed.

    By default glibc learns to keep blocks of up to 32 MiB, in an arena per thread. A peak then
    depends on which thread ran which operation, so a trial near its budget is pruned at random.
    """
    global _returns_large_blocks
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, 1 * MIB)
        libc.mallopt(_M_TRIM_THRESHOLD, 4 * MIB)
        _returns_large_blocks = True


def return_small_blocks() -> None:
    """Extends that to small tensors, if it was done. It would slow training down."""
    if _returns_large_blocks and (libc := _glibc()):
        libc.mallopt(_M_MMAP_THRESHOLD, _SMALL_BYTES)


@contextlib.contextmanager
def returning_large_blocks(returns: bool) -> Iterator[None]:
    """Does `return_large_blocks` for the length of a block, or else `keep_large_blocks`."""
    global _returns_large_blocks
    before = _returns_large_blocks
    (return_large_blocks if returns else keep_large_blocks)()
    try:
        yield
    finally:
        (return_large_blocks if before else keep_large_blocks)()
        _returns_large_blocks = before


def keep_large_blocks() -> None:
    """Undoes either, if it was done. Fresh pages take time, which an ordinary program is spared."""
    if _returns_large_blocks and (libc := _glibc()):
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_KEPT_BYTES)

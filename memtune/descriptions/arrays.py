"""Checksums of arrays that depend on their values, and not on their type, layout or library.

Numbers count as Keras trains on them, in float32. That also hides the last bits of a float64, in
which two machines' results may differ.
"""

import collections
import contextlib
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]

_BLOCK_ELEMENTS = 2**17
_EXACT_IN_FLOAT32 = 2**24


def is_array(value: object) -> bool:
    """Tells whether a value is an array, a tensor or a table of any library."""
    kind = type(value)
    return hasattr(kind, "__array__") and hasattr(value, "shape") and not isinstance(value, type)


def without_folder(text: str) -> str:
    """Returns the last part of an absolute path, which another machine keeps elsewhere."""
    return os.path.basename(text.rstrip("/")) if text.startswith("/") else text


def digest(parts: Iterable[Any]) -> str:
    """Returns a checksum of some texts or buffers. Its "#" tells that it is not worth showing."""
    total = xxhash.xxh3_64()
    for part in parts:
        total.update(part.encode(errors="surrogatepass") + b"\0" if isinstance(part, str) else part)
    return f"#{total.hexdigest()}"


def checksum(array: Any) -> str:
    """Returns a checksum of all of an array's elements, in their order."""
    return digest(block.data for block in _blocks(array))


def checksum_of_rows(arrays: Iterable[Any]) -> str:
    """Returns a checksum that stays the same when a dataset shuffles the arrays that it holds.

    Arrays of one length are the columns of one table, so a label still counts with its example.
    An array that only orders the others counts by its length.
    """
    tables: dict[int, Hashes] = collections.defaultdict(lambda: np.zeros(1, np.uint64))
    for array in arrays:
        table = tables[len(array)]
        if not _is_order(array):
            rows = [block @ _weights(block.shape[1]) for block in _blocks(array)]
            tables[len(array)] = _mixed(table + np.concatenate(rows))
    return digest(f"{length} {table.sum()}" for length, table in sorted(tables.items()))


def _is_order(array: Any) -> bool:
    if len(array.shape) != 1 or (values := in_numpy(array)).dtype.kind not in "iu":
        return False
    return values.max() == len(values) - 1 == len(np.unique(values)) - 1


def _weights(count: int) -> Hashes:
    return _mixed(np.arange(1, count + 1, dtype=np.uint64)) | np.uint64(1)


def _mixed(numbers: Hashes) -> Hashes:
    for _ in range(2):
        numbers = (numbers ^ numbers >> np.uint64(31)) * np.uint64(0x9E3779B97F4A7C15)
    return numbers ^ numbers >> np.uint64(29)


def in_numpy(array: Any) -> NDArray[Any]:
    """Returns an array's values in host memory."""
    if hasattr(array, "detach"):
        array = array.detach().cpu()
        array = array.float() if "bfloat" in str(array.dtype) else array
    return np.asarray(array)


def _blocks(array: Any) -> Iterator[NDArray[np.uint32]]:
    """Yields a few rows at a time, as a table with one word for each element."""
    if hasattr(array, "device") or not array.shape:  # Slicing a tensor would run an operation.
        array = np.atleast_1d(in_numpy(array))
    rows = max(1, _BLOCK_ELEMENTS // max(1, math.prod(array.shape[1:])))
    for start in range(0, array.shape[0], rows):
        block = np.asarray(getattr(array, "iloc", array)[start : start + rows])
        yield np.ascontiguousarray(_words(block).reshape(len(block), -1))


def _words(block: NDArray[Any]) -> NDArray[np.uint32]:
    if block.dtype.kind in "mM":
        block = block.astype(np.int64)
    elif block.dtype.kind == "c":
        block = np.stack([block.real, block.imag], axis=-1)
    if block.dtype.kind not in "SUT":
        with contextlib.suppress(TypeError, ValueError, OverflowError), np.errstate(all="ignore"):
            numbers = block.astype(np.float32, copy=False)
            words = numbers.view(np.uint32)
            if block.dtype.kind in "iu" and np.abs(numbers).max(initial=0) >= _EXACT_IN_FLOAT32:
                words = words ^ (block - numbers.astype(block.dtype)).astype(np.uint32)
            return words
    texts = (_text(one).encode(errors="surrogatepass") for one in block.flat)
    return np.fromiter(map(xxhash.xxh32_intdigest, texts), np.uint32).reshape(block.shape)


def _text(value: object) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if isinstance(value, str | os.PathLike):
        return without_folder(str(value))
    if isinstance(value, int | float | np.generic):
        return str(value)
    if isinstance(value, dict):
        return digest(sorted(map(_text, value.items())))
    if isinstance(value, list | tuple):
        return digest(map(_text, value))
    return checksum(value) if is_array(value) else type(value).__name__

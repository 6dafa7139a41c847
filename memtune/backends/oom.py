"""Telling out-of-memory from other errors.

A back end has many ways to say that memory ran out, and several of them are also how it reports
plain bugs. Those count only beside a second sign, in the message or in the native log.
"""

import enum
import errno
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass


class Pool(enum.Enum):
    """What ran out."""

    ALLOCATOR = enum.auto()  # The back end's own, which is what a GPU budget caps.
    CARD = enum.auto()  # The card itself, underneath the allocator.
    HOST = enum.auto()


@dataclass(frozen=True)
class Shortage:
    """A refused allocation, with the line that reported it and its size if that was given."""

    pool: Pool
    detail: str
    request_bytes: int | None = None


@dataclass(frozen=True)
class Symptom:
    """One exception of a chain, as plain data: the names of its classes, and its message."""

    kinds: frozenset[str]
    text: str


_ALLOCATOR = re.compile(
    r"OOM when allocating|trying to allocate|Failed to allocate request for"
    r"|failed to allocate memory|Out of memory|CUDA out of memory|Dst tensor is not initialized"
)
_CARD = re.compile(
    r"CUBLAS_STATUS_ALLOC_FAILED|CUBLAS_STATUS_NOT_INITIALIZED|CUDNN_STATUS_ALLOC_FAILED"
    r"|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
    r"|(?:Status|CUDA error): out of memory"
)
_HOST = re.compile(
    r"std::bad_alloc|MemoryError|LLVM ERROR: out of memory"
    r"|DefaultCPUAllocator: (?:can't|not enough)"
    r"|by allocator (?:cpu|mklcpu|\w+_host_bfc)\b"
)
_NO_ALGORITHM = re.compile(r"No algorithm worked!")
_BAD_CONVOLUTION = re.compile(r"CUDNN_STATUS_(?:BAD_PARAM|NOT_SUPPORTED|ARCH_MISMATCH)")
_AUTOTUNING = re.compile(
    r"Failed to determine best cudnn convolution algorithm|Autotuning failed for"
    r"|All algorithms tried for"
)
_GPU_LIBRARY = re.compile(r"(?i)blas|dnn|cuda|stream|launch")
# PyTorch has no class of its own for these.
_FROM_TORCH = re.compile(r"DefaultCPUAllocator: |CUDA error: |cuDNN error: ")
_FATAL_LINE = re.compile(
    r"^(?:F\d{4} |\S+ \S+: F |terminate called|\s+what\(\):|LLVM ERROR).*", re.MULTILINE
)

_BACKEND_ERRORS = frozenset({"OpError", "JaxRuntimeError", "XlaRuntimeError"})
_VAGUE_ERRORS = frozenset({"InternalError", "UnknownError", "FailedPreconditionError"})
# What Keras, and users' own workarounds, raise while handling an out-of-memory error.
_WRAPPERS = (RuntimeError.__name__, "FailedTrialError")


def symptoms_of(error: BaseException) -> tuple[Symptom, ...]:
    """Describes an exception and those that it merely wraps, outermost first."""
    return tuple(
        Symptom(_kinds(link), _text(link)) for _, link in zip(range(8), _chain(error), strict=False)
    )


def _kinds(error: BaseException) -> frozenset[str]:
    is_enomem = isinstance(error, OSError) and error.errno == errno.ENOMEM
    names = {kind.__name__ for kind in type(error).__mro__}
    return frozenset(names | {"MemoryError"} if is_enomem else names)


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return type(error).__name__


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        # A bug in a handler has the handled error as its context too, and is still a bug.
        wraps = type(error).__name__ in _WRAPPERS
        error = error.__cause__ or (error.__context__ if wraps else None)


def diagnose(symptoms: tuple[Symptom, ...], log: str) -> Shortage | None:
    """Returns the shortage behind an exception, if memory was the cause.

    Args:
        symptoms: From `symptoms_of`.
        log: The end of what the process wrote to its standard error.
    """
    for symptom in symptoms:
        if shortage := _diagnose_one(symptom, log):
            return shortage
    return None


def _diagnose_one(symptom: Symptom, log: str) -> Shortage | None:
    kinds, text = symptom.kinds, symptom.text
    if "MemoryError" in kinds:
        return Shortage(Pool.HOST, text.strip() or "MemoryError", _request_bytes(text))
    if "OutOfMemoryError" in kinds:
        return _find(Pool.ALLOCATOR, _ALLOCATOR, text)
    if "RuntimeError" in kinds and _FROM_TORCH.search(text):
        return _find(Pool.HOST, _HOST, text) or _find(Pool.CARD, _CARD, text)
    is_rewrapped = "RuntimeError" in kinds and "Exception encountered" in text
    if not (kinds & _BACKEND_ERRORS or is_rewrapped or text.startswith("RESOURCE_EXHAUSTED")):
        return None
    if "ResourceExhaustedError" in kinds and (shortage := _find(Pool.HOST, _HOST, text)):
        return shortage
    if shortage := _find(Pool.CARD, _CARD, text):
        return shortage
    if "InvalidArgumentError" not in kinds and (
        shortage := _find(Pool.ALLOCATOR, _ALLOCATOR, text)
    ):
        return shortage
    if _NO_ALGORITHM.search(text) and not _BAD_CONVOLUTION.search(text):
        return _find(Pool.CARD, _CARD, log) or _find(Pool.ALLOCATOR, _NO_ALGORITHM, text)
    if _AUTOTUNING.search(text):
        return _find(Pool.CARD, _CARD, log) or _find(Pool.ALLOCATOR, _ALLOCATOR, log)
    if kinds & _VAGUE_ERRORS and _GPU_LIBRARY.search(text):
        return _find(Pool.CARD, _CARD, log)
    return None


def diagnose_crash(log: str) -> Shortage | None:
    """Returns the shortage behind an abort, if the line that announced it names one.

    Earlier lines prove nothing: an allocator logs refusals that it then recovers from.
    """
    fatal = "\n".join(_FATAL_LINE.findall(log))
    return (
        _find(Pool.HOST, _HOST, fatal)
        or _find(Pool.CARD, _CARD, fatal)
        or _find(Pool.ALLOCATOR, _ALLOCATOR, fatal)
    )


def card_refused(log: str) -> bool:
    """Tells whether the card itself refused memory at some point, to the allocator or a library."""
    return _CARD.search(log) is not None


def _find(pool: Pool, pattern: re.Pattern[str], text: str) -> Shortage | None:
    for line in text.splitlines():
        if pattern.search(line):
            detail = re.sub(r"\{\{.*?\}\}|\[Op:.*", "", line).strip()
            return Shortage(pool, detail[:300], _request_bytes(line))
    return None


_TENSOR = re.compile(r"tensor with shape ?\[([\d,]*)\] and type (\w+)")
_AMOUNT = re.compile(r"allocat(?:e|ing) (?:request for )?([\d.]+) ?(bytes|B|[KMGT]iB)")
_UNITS = {"bytes": 1, "B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
_ITEM_BYTES = {"half": 2, "bfloat16": 2, "float": 4, "int32": 4, "double": 8, "int64": 8}


def _request_bytes(line: str) -> int | None:
    if match := _TENSOR.search(line):
        items = math.prod(int(size) for size in match[1].split(",") if size)
        return items * _ITEM_BYTES.get(match[2], 1)
    if match := _AMOUNT.search(line):
        return int(float(match[1]) * _UNITS[match[2]])
    return None

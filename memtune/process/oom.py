"""Telling out-of-memory from other errors.

A backend has many ways to say that memory ran out, and several of them are also how it reports
plain bugs. Those count only beside a second sign, in the message or in the native log.
"""

import dataclasses
import enum
import errno
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from memtune.core.overheads import LARGEST_GPU_CONTEXT
from memtune.core.units import MIB, format_size


class Pool(enum.Enum):
    """What ran out."""

    ALLOCATOR = enum.auto()  # The backend's own, which is what a GPU budget caps.
    GPU = enum.auto()  # The GPU itself, underneath the allocator.
    HOST = enum.auto()


@dataclass(frozen=True)
class Shortage:
    """A refused allocation, with the line that reported it and its size if that was given.

    Attributes:
        is_from_torch: Whether PyTorch's allocator refused, which cannot reserve its cap.
        is_crowded: Whether other processes held the memory, if the error's own figures tell.
    """

    pool: Pool
    detail: str
    request_bytes: int | None = None
    is_from_torch: bool = False
    is_crowded: bool | None = None

    @property
    def may_be_scratch(self) -> bool:
        """Whether autotuning, or an algorithm that it chose, may have asked for the memory.

        PyTorch, and TensorFlow when it names a tensor, would have done without such memory.
        """
        is_of_a_tensor = re.search("OOM when allocating|Dst tensor", self.detail)
        return self.pool is Pool.ALLOCATOR and not (self.is_from_torch or is_of_a_tensor)


@dataclass(frozen=True)
class Symptom:
    """One exception of a chain, as plain data: the names of its classes, and its message."""

    kinds: frozenset[str]
    text: str


_ALLOCATOR = re.compile(
    r"OOM when allocating|trying to allocate|Failed to allocate request for"
    r"|failed to allocate memory|Out of memory|Dst tensor is not initialized"
)
_GPU = re.compile(
    r"CUBLAS_STATUS_ALLOC_FAILED|CUBLAS_STATUS_NOT_INITIALIZED|CUDNN_STATUS_ALLOC_FAILED"
    r"|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
    r"|(?:Status|CUDA(?: driver)? error): out of memory"
)
# In the log. The allocator also logs refusals of scratch memory, which an operation does without.
_REFUSAL = re.compile(
    r"Allocator \((?!cpu\)|mklcpu\)|\w+_host_bfc\))\w+\) ran out of memory(?!.*not a failure)"
)
_HOST = re.compile(
    r"std::bad_alloc|MemoryError|LLVM ERROR: out of memory"
    r"|DefaultCPUAllocator: (?:can't|not enough)|MPS backend out of memory"
    r"|by allocator (?:cpu|mklcpu|\w+_host_bfc)\b"
)
_NO_ALGORITHM = re.compile(r"No algorithm worked!")
_BAD_CONVOLUTION = re.compile(r"CUDNN_STATUS_(?:BAD_PARAM|NOT_SUPPORTED|ARCH_MISMATCH)")
_AUTOTUNING = re.compile(
    r"Failed to determine best cudnn convolution algorithm|Autotuning failed for"
    r"|All algorithms tried for"
)
_GPU_LIBRARY = re.compile(r"(?i)blas|dnn|cuda|stream|launch|Failed to call (?:Do|Then)Rnn")
# PyTorch has no class of its own for these.
_FROM_TORCH = re.compile(
    r"DefaultCPUAllocator: |CUDA(?: driver)? error: |cuDNN error: |MPS backend"
)
# On MIG and on Jetson, the assertion fails as PyTorch asks NVML for the figures of its message.
_TORCH_ALLOCATOR = re.compile(
    r"CUDA out of memory\. Tried|would exceed allowed memory"
    r"|NVML_SUCCESS == r INTERNAL ASSERT FAILED at \S*CUDACachingAllocator"
)
_ANY = re.compile(r"\S")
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


def may_be_shortage(error: BaseException) -> bool:
    """Tells whether memory may be the cause, in a process that cannot read its own log."""
    symptoms = symptoms_of(error)
    return bool(diagnose(symptoms, "")) or any(map(_is_told_only_by_the_log, symptoms))


def _diagnose_one(symptom: Symptom, log: str) -> Shortage | None:
    kinds, text = symptom.kinds, symptom.text
    if "MemoryError" in kinds:
        return Shortage(Pool.HOST, text.strip() or "MemoryError", _request_bytes(text))
    if "RuntimeError" in kinds and ("OutOfMemoryError" in kinds or _TORCH_ALLOCATOR.search(text)):
        return _from_torch_allocator(text)
    if "RuntimeError" in kinds and _FROM_TORCH.search(text):
        return _find(Pool.HOST, _HOST, text) or _find(Pool.GPU, _GPU, text)
    is_rewrapped = "RuntimeError" in kinds and "Exception encountered" in text
    if not (kinds & _BACKEND_ERRORS or is_rewrapped or text.startswith("RESOURCE_EXHAUSTED")):
        return None
    if "ResourceExhaustedError" in kinds and (shortage := _find(Pool.HOST, _HOST, text)):
        return shortage
    if shortage := _find(Pool.GPU, _GPU, text):
        return shortage
    if "InvalidArgumentError" not in kinds and (
        shortage := _find(Pool.ALLOCATOR, _ALLOCATOR, text)
    ):
        return shortage
    if _NO_ALGORITHM.search(text) and not _BAD_CONVOLUTION.search(text):
        return _find(Pool.GPU, _GPU, log) or _find(Pool.ALLOCATOR, _NO_ALGORITHM, text)
    if _AUTOTUNING.search(text):
        return _find(Pool.GPU, _GPU, log) or _find(Pool.ALLOCATOR, _ALLOCATOR, log)
    if _is_told_only_by_the_log(symptom):
        return _find(Pool.GPU, _GPU, log) or _find(Pool.ALLOCATOR, _REFUSAL, log)
    return None


def _is_told_only_by_the_log(symptom: Symptom) -> bool:
    return bool(symptom.kinds & _VAGUE_ERRORS and _GPU_LIBRARY.search(symptom.text))


def needs_the_log(symptoms: tuple[Symptom, ...]) -> bool:
    """Tells whether an exception is one that only the native log can show to be out-of-memory."""
    return any(_is_told_only_by_the_log(one) or _AUTOTUNING.search(one.text) for one in symptoms)


class Signs:
    """The latest line of each kind that `diagnose` looks for, however much is logged after it."""

    def __init__(self) -> None:
        self._lines: dict[re.Pattern[str], str] = {}

    def read(self, lines: str) -> None:
        """Takes in more whole lines of the log."""
        for pattern in (_GPU, _REFUSAL, _ALLOCATOR):
            if pattern.search(lines):
                self._lines[pattern] = next(filter(pattern.search, reversed(lines.splitlines())))

    def __str__(self) -> str:
        return "".join(f"{line}\n" for line in self._lines.values())


def diagnose_crash(log: str) -> Shortage | None:
    """Returns the shortage behind an abort, if the line that announced it names one.

    Earlier lines prove nothing: an allocator logs refusals that it then recovers from.
    """
    fatal = "\n".join(_FATAL_LINE.findall(log))
    return (
        _find(Pool.HOST, _HOST, fatal)
        or _find(Pool.GPU, _GPU, fatal)
        or _find(Pool.ALLOCATOR, _ALLOCATOR, fatal)
    )


def gpu_refused(log: str) -> bool:
    """Tells whether the GPU itself refused memory at some point, to the allocator or a library."""
    return _GPU.search(log) is not None


_SIZE = r"([\d.]+) (bytes|[KMGT]iB)"
# As PyTorch's own allocator words them, and then as the one for `backend:cudaMallocAsync` does.
_TORCH_FIGURES = {
    "request": (f"Tried to allocate {_SIZE}", f"Requested +: {_SIZE}"),
    "total": (f"total capaci?ty of {_SIZE}", f"Device limit +: {_SIZE}"),
    "free": (f"{_SIZE} is free", rf"Free \(according to CUDA\) *: {_SIZE}"),
    "cap": (f"{_SIZE} allowed;", rf"memory fraction\)\s*: {_SIZE}"),
    "tensors": (f"{_SIZE} is allocated by PyTorch", f"Currently allocated +: {_SIZE}"),
    "cached": (f"{_SIZE} is reserved by PyTorch but unallocated",),
}


def _from_torch_allocator(text: str) -> Shortage:
    """PyTorch raises one error at its cap and on a full GPU. Only the figures in it differ."""
    figures = {
        name: int(float(match[1]) * _UNITS[match[2]])
        for name, patterns in _TORCH_FIGURES.items()
        for pattern in patterns
        if (match := re.search(pattern, text))
    }
    found = _find(Pool.ALLOCATOR, _TORCH_ALLOCATOR, text) or _find(Pool.ALLOCATOR, _ANY, text)
    detail, request = found.detail if found else "OutOfMemoryError", figures.get("request")
    shortage = Shortage(Pool.ALLOCATOR, detail, request, is_from_torch=True)
    if request is None or not figures.keys() >= {"total", "free", "tensors"}:
        return shortage
    total, cached = figures["total"], figures.get("cached", 0)
    cap, held = min(total, figures.get("cap", total)), figures["tensors"] + cached
    rounding = min(cap // 100, 16 * MIB)  # The figures have two decimals, and may be in GiB.
    if held + request <= cap - rounding and ("cap" in figures or figures["free"] < request):
        others = total - figures["free"] - held
        is_crowded = others > max(LARGEST_GPU_CONTEXT, total // 20)
        return dataclasses.replace(shortage, pool=Pool.GPU, is_crowded=is_crowded)
    if figures["tensors"] + request < cap < held + request:
        detail = (
            f"PyTorch was refused {format_size(request)} while it held {format_size(cached)} in "
            "unused fragments. It may fit with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
        )
    return dataclasses.replace(shortage, detail=detail, is_crowded=False)


def _find(pool: Pool, pattern: re.Pattern[str], text: str) -> Shortage | None:
    for line in text.splitlines():
        if pattern.search(line):
            detail = re.sub(r"^[IWE]\d{4} .*?:\d+\] |\{\{.*?\}\}|\[Op:.*", "", line).strip()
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

"""Every known form of out-of-memory is recognised, and nothing else is mistaken for it."""

import errno

import pytest
import tensorflow as tf
from keras_tuner.errors import FailedTrialError

from memtune.process import oom
from memtune.process.oom import Pool

TENSOR = (
    "OOM when allocating tensor with shape[1024,2048,16] and type float on "
    "/job:localhost/replica:0/task:0/device:GPU:0 by allocator GPU_0_bfc"
)
REFUSED = "failed to allocate 2.00GiB from device: CUDA_ERROR_OUT_OF_MEMORY: out of memory"
SCRATCH = "Allocator (GPU_0_bfc) ran out of memory trying to allocate 1.5GiB with freed_by_count=0"

HARMLESS = f"{SCRATCH}. The caller indicates that this is not a failure, but this may mean that"
AT_THE_CAP = (
    "W0000 00:00:17.8 69 bfc_allocator.cc:598] Allocator (GPU_0_bfc) ran out of memory trying to "
    "allocate 400.00MiB (rounded to 419430400)requested by op CudnnRNNV3"
)
RNN = "Failed to call {} with model config: [rnn_mode, rnn_input_mode, rnn_direction_mode]: 2, 0, 0"
RNN_CALLS = ("DoRnnForward", "DoRnnBackward", "ThenRnnForward", "ThenRnnBackward")
ON_MIG = (
    'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":830, '
    "please report a bug to PyTorch."
)


class OutOfMemoryError(RuntimeError):
    """As PyTorch names and derives it."""


def error(kind, text):
    return getattr(tf.errors, f"{kind}Error")(None, None, text)


def while_handling(outer, inner):
    outer.__context__ = inner
    return outer


@pytest.mark.parametrize(
    ("raised", "log", "pool"),
    [
        (error("ResourceExhausted", TENSOR), "", Pool.ALLOCATOR),
        (error("ResourceExhausted", "failed to allocate memory [Op:AddV2]"), "", Pool.ALLOCATOR),
        (
            error("ResourceExhausted", "Out of memory while trying to allocate 9 bytes"),
            "",
            Pool.ALLOCATOR,
        ),
        (error("ResourceExhausted", "Failed to allocate request for 1.5GiB"), "", Pool.ALLOCATOR),
        (
            error("Internal", "Failed copying input: Dst tensor is not initialized."),
            "",
            Pool.ALLOCATOR,
        ),
        (error("NotFound", "No algorithm worked!"), "", Pool.ALLOCATOR),
        (error("NotFound", "No algorithm worked!\nCUDNN_STATUS_ALLOC_FAILED"), "", Pool.GPU),
        (
            error("Unknown", "Failed to determine best cudnn convolution algorithm for:\n%conv"),
            SCRATCH,
            Pool.ALLOCATOR,
        ),
        (
            error("Internal", "Autotuning failed for HLO: RESOURCE_EXHAUSTED: Out of memory"),
            "",
            Pool.ALLOCATOR,
        ),
        (error("Unknown", "All algorithms tried for %conv failed"), REFUSED, Pool.GPU),
        (error("Internal", "cublas: CUBLAS_STATUS_ALLOC_FAILED"), "", Pool.GPU),
        (error("Internal", "Blas xGEMM launch failed"), "CUBLAS_STATUS_NOT_INITIALIZED", Pool.GPU),
        (error("Internal", "Failed to create a CUDA context"), REFUSED, Pool.GPU),
        (error("ResourceExhausted", TENSOR.replace("GPU_0_bfc", "mklcpu")), "", Pool.HOST),
        (MemoryError("Unable to allocate 8.00 GiB for an array"), "", Pool.HOST),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), "", Pool.HOST),
        (ValueError("RESOURCE_EXHAUSTED: Out of memory"), "", Pool.ALLOCATOR),
        (OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."), "", Pool.ALLOCATOR),
        (
            OutOfMemoryError("Allocation on device 0 would exceed allowed memory"),
            "",
            Pool.ALLOCATOR,
        ),
        (OutOfMemoryError("Allocation on device "), "", Pool.ALLOCATOR),
        (OutOfMemoryError(), "", Pool.ALLOCATOR),
        (RuntimeError(ON_MIG), "", Pool.ALLOCATOR),
        (RuntimeError("CUDA driver error: out of memory"), "", Pool.GPU),
        (RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GiB)"), "", Pool.HOST),
        *[(error("Internal", RNN.format(call)), AT_THE_CAP, Pool.ALLOCATOR) for call in RNN_CALLS],
        (error("Internal", RNN.format("DoRnnForward")), f"{REFUSED}\n{AT_THE_CAP}", Pool.GPU),
        (RuntimeError("CUDA error: out of memory"), "", Pool.GPU),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"), "", Pool.GPU),
        (RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"), "", Pool.GPU),
        (
            RuntimeError(
                f"Unable to automatically build the model. Exception encountered: {TENSOR}"
            ),
            "",
            Pool.ALLOCATOR,
        ),
        (
            while_handling(RuntimeError("no"), error("ResourceExhausted", TENSOR)),
            "",
            Pool.ALLOCATOR,
        ),
        (
            while_handling(FailedTrialError(), error("ResourceExhausted", TENSOR)),
            "",
            Pool.ALLOCATOR,
        ),
    ],
)
def test_a_shortage_is_recognised(raised, log, pool):
    assert oom.diagnose(oom.symptoms_of(raised), log).pool is pool


@pytest.mark.parametrize(
    ("raised", "log"),
    [
        (ValueError("Out of memory is what I would like to simulate"), ""),
        (RuntimeError(TENSOR), ""),
        (RuntimeError("CUDA error: device-side assert triggered"), REFUSED),
        (RuntimeError("CUDA driver error: invalid argument"), ""),
        (RuntimeError(ON_MIG.replace("CUDACachingAllocator", "PeerToPeerAccess")), ""),
        (error("Internal", RNN.format("DoRnnForward")), ""),
        (error("Internal", RNN.format("DoRnnForward")), HARMLESS),
        (error("Internal", RNN.format("DoRnnForward")), AT_THE_CAP.replace("GPU_0", "gpu_host")),
        (KeyError("units"), f"{REFUSED}\n{SCRATCH}"),
        (error("InvalidArgument", "Incompatible shapes: [32] vs. [8]"), f"{REFUSED}\n{SCRATCH}"),
        (error("ResourceExhausted", "/data/part-7; Too many open files"), ""),
        (error("ResourceExhausted", "events.out; No space left on device"), SCRATCH),
        (error("NotFound", "No algorithm worked!\nCUDNN_STATUS_BAD_PARAM"), ""),
        (error("NotFound", "data.tfrecord; No such file or directory"), REFUSED),
        (error("Unknown", "Failed to determine best cudnn convolution algorithm"), ""),
        (error("Internal", "Autotuning failed for HLO: no valid config found"), ""),
        (error("Internal", "libdevice not found"), REFUSED),
        (while_handling(NameError("logg"), error("ResourceExhausted", TENSOR)), ""),
    ],
)
def test_another_error_is_not_mistaken_for_one(raised, log):
    assert oom.diagnose(oom.symptoms_of(raised), log) is None


def test_the_refused_request_is_named_and_sized():
    shortage = oom.diagnose(oom.symptoms_of(error("ResourceExhausted", f"In dense:\n{TENSOR}")), "")
    assert (shortage.detail, shortage.request_bytes) == (TENSOR, 128 * 2**20)


@pytest.mark.parametrize(
    ("log", "pool"),
    [
        ("terminate called after throwing an instance of 'std::bad_alloc'", Pool.HOST),
        ("F0000 00:00:17.1 42 event.cc:9] Check failed: CUDA_ERROR_OUT_OF_MEMORY", Pool.GPU),
        ("2024-01-01 10:00:00.1: F core/gpu.cc:9] CUBLAS_STATUS_ALLOC_FAILED", Pool.GPU),
        (f"{REFUSED}\nF0000 00:00:17.1 42 shape.cc:9] Check failed: d < dims()", None),
        (f"{SCRATCH}\nFatal Python error: Segmentation fault", None),
    ],
)
def test_a_crash_is_out_of_memory_only_if_its_own_line_says_so(log, pool):
    shortage = oom.diagnose_crash(log)
    assert (shortage and shortage.pool) is pool

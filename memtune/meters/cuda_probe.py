"""Prints the GPUs that the CUDA driver shows, in its order, as JSON.

This query starts the driver, and a fork of a process that has started it cannot use a GPU. So this
file runs as a script in a process of its own, and imports only the standard library.
"""

import ctypes
import json
import sys
import uuid

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

_ATTRIBUTE_INTEGRATED = 18


def _describe(driver: ctypes.CDLL, ordinal: int) -> tuple[str, str, int | None, bool]:
    device, is_integrated = ctypes.c_int(), ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    total = ctypes.c_size_t()
    whole, instance = ctypes.create_string_buffer(16), ctypes.create_string_buffer(16)
    driver.cuDeviceGet(ctypes.byref(device), ordinal)
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDeviceTotalMem_v2(ctypes.byref(total), device)
    driver.cuDeviceGetAttribute(ctypes.byref(is_integrated), _ATTRIBUTE_INTEGRATED, device)
    # For a MIG instance, the first call gives the whole GPU's UUID and the second the instance's.
    driver.cuDeviceGetUuid(whole, device)
    driver.cuDeviceGetUuid_v2(instance, device)
    prefix = "GPU" if whole.raw == instance.raw else "MIG"
    identity = f"{prefix}-{uuid.UUID(bytes=instance.raw)}"
    return identity, name.value.decode(), total.value or None, bool(is_integrated.value)


def _main() -> None:
    driver = ctypes.CDLL(LIBRARY)
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        sys.exit(1)
    print(json.dumps([_describe(driver, ordinal) for ordinal in range(count.value)]))


if __name__ == "__main__":
    _main()

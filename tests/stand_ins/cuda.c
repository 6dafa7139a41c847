/* A stand-in for libcuda.so.1 with two devices: an integrated GPU, then a MIG instance of another. */
#include <stddef.h>
#include <stdio.h>
#include <string.h>

int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "Fast%d", device); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = (size_t)(8 - device) << 30; return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) { *value = which == 18 && !device; return 0; }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, device ? 0xbb : 0xaa, 16); return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, device ? 0xcc : 0xaa, 16); return 0; }

/* A stand-in for libnvidia-ml.so.1, under the real pynvml binding.
 *
 * Every call reads the file that STAND_IN_NVML names, whose lines are
 *     gpu UUID NAME TOTAL_BYTES      (0 bytes: the driver does not tell)
 *     process CARD PID BYTES SHOWN_PID SHOWN_BYTES
 * A process holds BYTES while PID lives, and is listed as SHOWN_PID with SHOWN_BYTES, where -1 is
 * NVML's "not available". Without the file, the driver is not loaded.
 */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, NO_DRIVER = 9 };
enum { MOST = 256 };

typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned pid; unsigned long long bytes; unsigned gpu, compute; } Process;
typedef struct {
    char uuid[96], name[96];
    long long total, used;
    unsigned count;
    Process processes[MOST];
} Gpu;

/* Fills in the GPU with a handle (its index plus one). Returns the number of GPUs, or -1. */
static int load(long handle, Gpu *gpu) {
    const char *path = getenv("STAND_IN_NVML");
    FILE *file = path ? fopen(path, "r") : NULL;
    if (!file) return -1;
    memset(gpu, 0, sizeof *gpu);
    char line[512];
    int gpus = 0, index, pid, shown_pid;
    long long bytes, shown_bytes;
    while (fgets(line, sizeof line, file)) {
        if (!strncmp(line, "gpu", 3) && ++gpus == handle) {
            sscanf(line, "gpu %95s %95s %lld", gpu->uuid, gpu->name, &gpu->total);
        } else if (sscanf(line, "process %d %d %lld %d %lld", &index, &pid, &bytes, &shown_pid,
                          &shown_bytes) == 5 &&
                   index + 1 == handle && gpu->count < MOST && kill(pid, 0) == 0) {
            gpu->used += bytes;
            gpu->processes[gpu->count++] = (Process){shown_pid, shown_bytes, 0, 0};
        }
    }
    fclose(file);
    return gpus;
}

#define LOAD(handle) Gpu gpu; int gpus = load(handle, &gpu); if (gpus < 0) return NO_DRIVER

int nvmlInitWithFlags(unsigned flags) { LOAD(0); return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlDeviceGetCount_v2(unsigned *count) { LOAD(0); *count = gpus; return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { *handle = index + 1; return SUCCESS; }

int nvmlDeviceGetHandleByUUID(const char *uuid, long *handle) {
    for (*handle = 1;; ++*handle) {
        LOAD(*handle);
        if (*handle > gpus) return NOT_FOUND;
        if (!strcmp(gpu.uuid, uuid)) return SUCCESS;
    }
}

int nvmlDeviceGetUUID(long handle, char *text, unsigned size) {
    LOAD(handle);
    snprintf(text, size, "%s", gpu.uuid);
    return SUCCESS;
}

int nvmlDeviceGetName(long handle, char *text, unsigned size) {
    LOAD(handle);
    snprintf(text, size, "%s", gpu.name);
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(long handle, Memory *memory) {
    LOAD(handle);
    if (!gpu.total) return NOT_SUPPORTED;
    *memory = (Memory){gpu.total, gpu.total - gpu.used, gpu.used};
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count, Process *processes) {
    LOAD(handle);
    unsigned room = *count;
    *count = gpu.count;
    if (gpu.count > room) return INSUFFICIENT_SIZE;
    if (gpu.count) memcpy(processes, gpu.processes, gpu.count * sizeof *processes);
    return SUCCESS;
}

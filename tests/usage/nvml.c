/* A stand-in for libnvidia-ml.so.1, below the real nvidia-ml-py. Its GPUs are files in the folder STATE:
 * count, hang, and for GPU N: N.busy, N.ecc, N.xid, N.lost and N.pids with lines "PID BYTES". */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, TIMEOUT = 10, GPU_IS_LOST = 15 };
typedef unsigned long long u64;
typedef struct { unsigned pid; u64 bytes; unsigned gpu_instance, compute_instance; } Process;
typedef struct { long device; u64 type, data; unsigned gpu_instance, compute_instance; } Event;

/* A handle is the GPU's index plus one. */
static char *path_of(long gpu, const char *name) {
    static char path[4096];
    if (gpu) snprintf(path, sizeof path, "%s/%ld.%s", STATE, gpu - 1, name);
    else snprintf(path, sizeof path, "%s/%s", STATE, name);
    return path;
}
static long number(long gpu, const char *name) {
    long value = 0;
    FILE *file = fopen(path_of(gpu, name), "r");
    if (file) { if (fscanf(file, "%ld", &value) != 1) value = 0; fclose(file); }
    return value;
}
static int health(long gpu) {
    while (number(0, "hang")) sleep(1);
    return number(gpu, "lost") ? GPU_IS_LOST : OK;
}
static unsigned processes(long gpu, Process *found, unsigned room, u64 *total) {
    Process each = {0};
    unsigned count = 0;
    FILE *file = fopen(path_of(gpu, "pids"), "r");
    for (*total = 0; file && fscanf(file, "%u %llu", &each.pid, &each.bytes) == 2; *total += each.bytes)
        if (count++ < room) found[count - 1] = each;
    if (file) fclose(file);
    return count;
}

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlEventSetCreate(long *set) { *set = 1; return OK; }
int nvmlDeviceRegisterEvents(long gpu, u64 types, long set) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = number(0, "count"); return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *gpu) { *gpu = index + 1; return OK; }
int nvmlDeviceGetUUID(long gpu, char *text, unsigned size) { snprintf(text, size, "GPU-%ld", gpu); return health(gpu); }
int nvmlDeviceGetName(long gpu, char *text, unsigned size) { strcpy(text, "Stand-in"); return OK; }
int nvmlDeviceGetEnforcedPowerLimit(long gpu, unsigned *mw) { *mw = 700000; return OK; }
int nvmlDeviceGetPowerUsage(long gpu, unsigned *mw) { *mw = 70000 + 6000 * number(gpu, "busy"); return health(gpu); }
int nvmlDeviceGetTotalEccErrors(long gpu, int type, int counter, u64 *count) { *count = number(gpu, "ecc"); return health(gpu); }
int nvmlDeviceGetRemappedRows(long gpu) { return NOT_SUPPORTED; }
int nvmlDeviceGetUtilizationRates(long gpu, unsigned *rates) { rates[0] = number(gpu, "busy"); return health(gpu); }
int nvmlDeviceGetMemoryInfo(long gpu, u64 *sizes) {
    processes(gpu, 0, 0, &sizes[2]);
    sizes[0] = 80ULL << 30;
    return health(gpu);
}
int nvmlDeviceGetComputeRunningProcesses_v3(long gpu, unsigned *count, Process *found) {
    u64 total;
    unsigned room = *count;
    *count = processes(gpu, found, room, &total);
    return health(gpu) ? health(gpu) : *count > room ? INSUFFICIENT_SIZE : OK;
}
int nvmlEventSetWait_v2(long set, Event *event, unsigned ms) {
    for (unsigned waited = 0; waited < ms; waited += 50, usleep(50000))
        for (long gpu = 1; gpu <= number(0, "count"); gpu++)
            if ((event->data = number(gpu, "xid"))) {
                event->device = gpu;
                return unlink(path_of(gpu, "xid"));
            }
    return TIMEOUT;
}

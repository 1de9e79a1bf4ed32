/* Devices, contexts, and the counters and faults that tests use. */
#include "double.h"

#include "base/clock.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static struct CUctx_st gpus[16];
static int gpu_count, visible_count;
static bool started, forked, is_held;
static pthread_cond_t released = PTHREAD_COND_INITIALIZER;
static _Thread_local CUcontext stack[16];
static _Thread_local size_t depth;
static _Thread_local CUstreamCaptureMode capture_mode;

static struct counter {
    char name[48];
    long value;
    CUresult fault;
    bool fails_once;
} counters[128];

static struct counter *counter(const char *name)
{
    struct counter *found = counters;
    while (*found->name && strcmp(found->name, name))
        found++;
    REQUIRE(found < counters + LENGTH(counters) - 1);
    if (!*found->name)
        snprintf(found->name, sizeof found->name, "%s", name);
    return found;
}

void tally(const char *name, long change)
{
    counter(name)->value += change;
}

/* How often a call was made, how many "blocks" were launched, how many bytes were "copied" or, by a
 * kernel, "copied narrowly" or "copied by index", how many "contexts", "mappings" of other
 * processes' memory, "reservations", "streams", "events", "handles" or "pinned" bytes exist, or the
 * "most busy streams" that there have been. */
long double_count(const char *name)
{
    pthread_mutex_lock(&lock);
    long value = counter(name)->value;
    pthread_mutex_unlock(&lock);
    return value;
}

/* From now on the call fails with `result`; 0 mends it. */
void double_fail(const char *name, CUresult result)
{
    pthread_mutex_lock(&lock);
    counter(name)->fault = result;
    pthread_mutex_unlock(&lock);
}

/* Only its next use fails. */
void double_fail_once(const char *name, CUresult result)
{
    pthread_mutex_lock(&lock);
    counter(name)->fault = result;
    counter(name)->fails_once = true;
    pthread_mutex_unlock(&lock);
}

/* From now on each "mapping" of another process's memory or each "flush" takes this long, or each
 * "launch" or copy waits this long for its turn on the GPU. */
void double_delay(const char *what, long microseconds)
{
    pthread_mutex_lock(&lock);
    counter(what)->value = microseconds;
    pthread_mutex_unlock(&lock);
}

int64_t delay_of(const char *what)
{
    return counter(what)->value * MICROSECOND;
}

/* As if one of the application's kernels had faulted in the current context. */
void double_fault(void)
{
    pthread_mutex_lock(&lock);
    current()->fault = ILLEGAL_ADDRESS;
    pthread_mutex_unlock(&lock);
}

void begin_wait(void)
{
    is_held = has_habit("exclusive");
}

void end_wait(void)
{
    is_held = false;
    pthread_cond_broadcast(&released);
}

void take_time(const char *what)
{
    struct timespec pause = clock_timespec(delay_of(what));
    if (!pause.tv_sec && !pause.tv_nsec)
        return;
    begin_wait();
    pthread_mutex_unlock(&lock);
    nanosleep(&pause, NULL);
    pthread_mutex_lock(&lock);
    end_wait();
}

bool has_habit(const char *habit)
{
    const char *list = getenv("CUDA_DOUBLE_HABITS");
    return list && strstr(list, habit);
}

void misuse(const char *function, const char *condition)
{
    fprintf(stderr, "CUDA double: %s requires %s\n", function, condition);
    abort();
}

bool lacks(const char *feature)
{
    const char *list = getenv("CUDA_DOUBLE_WITHOUT");
    return list && strstr(list, feature);
}

CUcontext current(void)
{
    return depth ? stack[depth - 1] : NULL;
}

CUcontext context_of(CUdevice device)
{
    for (CUcontext gpu = gpus; gpu < gpus + gpu_count; gpu++)
        if (device >= 0 && gpu->ordinal == device)
            return gpu;
    return NULL;
}

CUresult begin_call(const char *name, enum need need)
{
    pthread_mutex_lock(&lock);
    tally(name, 1);
    if (!started)
        return NOT_INITIALIZED;
    while (need >= LOCK && is_held)
        pthread_cond_wait(&released, &lock);
    if (need >= CONTEXT && (!current() || current()->fault))
        return current() ? current()->fault : INVALID_CONTEXT;
    if (need == NO_CAPTURE && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED && spoil_captures())
        return CAPTURE_UNSUPPORTED;
    struct counter *call = counter(name);
    CUresult fault = call->fault;
    call->fault = call->fails_once ? CUDA_SUCCESS : fault;
    call->fails_once = false;
    return fault;
}

void end_call(const CUresult *refusal)
{
    pthread_mutex_unlock(&lock);
}

static void after_fork_in_child(void)
{
    pthread_mutex_init(&lock, NULL);
    started = is_held = false;
    forked = true;
}

CUresult cuInit(unsigned flags)
{
    if (started || forked)
        return forked ? NOT_INITIALIZED : CUDA_SUCCESS;
    const char *addresses = getenv("CUDA_DOUBLE_PCI"), *visible = getenv("CUDA_VISIBLE_DEVICES");
    int used = 0, index = 0;
    for (gpu_count = 0; addresses && gpu_count < (int)LENGTH(gpus);
         gpu_count++, addresses += used) {
        gpus[gpu_count] = (struct CUctx_st){.index = gpu_count, .ordinal = -1};
        if (sscanf(addresses, " %15s%n", gpus[gpu_count].pci, &used) != 1)
            break;
        if (!visible)
            gpus[gpu_count].ordinal = visible_count++;
    }
    for (; visible && sscanf(visible, "%d%n", &index, &used) == 1;
         visible += used + !!visible[used])
        if (index >= 0 && index < gpu_count)
            gpus[index].ordinal = visible_count++;
    if (has_habit("slow")) {
        double_delay("mapping", 2000);
        double_delay("launch", 2400); /* a time slice */
    }
    pthread_atfork(NULL, NULL, after_fork_in_child);
    started = visible_count > 0;
    return started ? CUDA_SUCCESS : NO_DEVICE;
}

CUresult cuDriverGetVersion(int *version)
{
    *version = 13000;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult result, const char **name)
{
    static const char *const names[1000] = {
        [CUDA_ERROR_INVALID_VALUE] = "CUDA_ERROR_INVALID_VALUE",
        [OUT_OF_MEMORY] = "CUDA_ERROR_OUT_OF_MEMORY",
        [INVALID_CONTEXT] = "CUDA_ERROR_INVALID_CONTEXT",
        [PEER_ACCESS_UNSUPPORTED] = "CUDA_ERROR_PEER_ACCESS_UNSUPPORTED",
        [JIT_COMPILER_NOT_FOUND] = "CUDA_ERROR_JIT_COMPILER_NOT_FOUND",
        [ILLEGAL_ADDRESS] = "CUDA_ERROR_ILLEGAL_ADDRESS",
        [CUDA_ERROR_NOT_SUPPORTED] = "CUDA_ERROR_NOT_SUPPORTED",
    };
    *name = result < LENGTH(names) ? names[result] : NULL;
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

#define BEGIN_ON(device)                                                                           \
    BEGIN(DRIVER);                                                                                 \
    CUcontext gpu = context_of(device);                                                            \
    if (!gpu)                                                                                      \
    return INVALID_DEVICE

CUresult cuDeviceGetCount(int *count)
{
    BEGIN(DRIVER);
    *count = visible_count;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    BEGIN_ON(ordinal);
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device)
{
    BEGIN_ON(device);
    snprintf(name, (size_t)size, "Test double");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *address, int size, CUdevice device)
{
    BEGIN_ON(device);
    snprintf(address, (size_t)size, "%s", gpu->pci);
    for (; *address; address++)
        *address = (char)toupper(*address);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device)
{
    BEGIN_ON(device);
    memcpy(uuid->bytes, gpu->pci, sizeof uuid->bytes);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    BEGIN_ON(device);
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
        *value = !lacks("dmabuf");
        return CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING:
        *value = lacks("ordering") ? 0 : CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
        return CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS:
        *value = 1;
        return CUDA_SUCCESS;
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer)
{
    BEGIN_ON(device);
    *can = device != peer && !lacks("p2p");
    return context_of(peer) ? CUDA_SUCCESS : INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    BEGIN_ON(device);
    tally("contexts", !gpu->retained);
    gpu->retained = true;
    *context = gpu;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active)
{
    BEGIN_ON(device);
    *flags = gpu->flags;
    *active = gpu->retained;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context)
{
    BEGIN(DRIVER);
    REQUIRE(context && context->retained && depth < LENGTH(stack));
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext *context)
{
    BEGIN(DRIVER);
    REQUIRE(depth > 0);
    *context = stack[--depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context)
{
    BEGIN(DRIVER);
    depth -= depth > 0;
    if (context)
        stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
    BEGIN(DRIVER);
    *context = current();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetFlags(unsigned *flags)
{
    BEGIN(CONTEXT);
    *flags = current()->flags;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetFlags(unsigned flags)
{
    BEGIN(CONTEXT);
    current()->flags = flags;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest)
{
    BEGIN(CONTEXT);
    *least = 0;
    *greatest = -5;
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    BEGIN(DRIVER);
    CUstreamCaptureMode before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}

CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget target,
                                    CUflushGPUDirectRDMAWritesScope scope)
{
    BEGIN(NO_CAPTURE);
    take_time("flush");
    REQUIRE(target == CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX &&
            scope >= CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER);
    return CUDA_SUCCESS;
}

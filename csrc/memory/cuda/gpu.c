#include "memory/cuda/gpu.h"

#include "base/text.h"

#include <ctype.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct gpu gpus[MAX_GPUS];
static unsigned count;

int gpu_attribute(const struct gpu *gpu, CUdevice_attribute attribute)
{
    int value = 0;
    return cuda.cuDeviceGetAttribute(&value, attribute, gpu->device) == CUDA_SUCCESS ? value : 0;
}

uint64_t pointer_attribute(CUdeviceptr address, CUpointer_attribute attribute)
{
    uint64_t value = 0; /* the driver fills as many of its low bytes as the attribute has */
    void *values[] = {&value};
    return cuda.cuPointerGetAttributes(1, &attribute, values, address) == CUDA_SUCCESS ? value : 0;
}

static void describe(struct gpu *gpu)
{
    struct location *location = &gpu->location;
    *location = (struct location){.kind = PYXFER_CUDA_MEMORY, .numa_node = -1};
    CUuuid uuid = {0};
    cuda.cuDeviceGetUuid_v2(&uuid, gpu->device);
    memcpy(location->uuid, uuid.bytes, sizeof location->uuid);

    char pci[sizeof location->pci] = "", path[64], node[16];
    cuda.cuDeviceGetPCIBusId(pci, sizeof pci - 1, gpu->device);
    for (size_t at = 0; pci[at]; at++)
        location->pci[at] = (char)tolower((unsigned char)pci[at]);
    snprintf(path, sizeof path, "/sys/bus/pci/devices/%s/numa_node", location->pci);
    if (text_read_file(path, node, sizeof node))
        location->numa_node = (int16_t)strtol(node, NULL, 10);

    /* A driver with no call to flush leaves it to the next launch, which also orders the writes. */
    gpu->needs_flush =
        gpu_attribute(gpu, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) <
            CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER &&
        (gpu_attribute(gpu, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS) &
         CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST);
}

static void find_gpus(void)
{
    int visible = 0;
    cuda.cuDeviceGetCount(&visible);
    for (; (int)count < MIN(visible, MAX_GPUS); count++) {
        gpus[count].ordinal = count;
        if (cuda.cuDeviceGet(&gpus[count].device, (int)count) != CUDA_SUCCESS)
            break;
        describe(&gpus[count]);
    }
}

unsigned gpu_count(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (cuda_absence())
        return 0;
    pthread_once(&once, find_gpus);
    return count;
}

struct gpu *gpu_at(unsigned ordinal)
{
    return &gpus[ordinal];
}

struct gpu *gpu_in(const struct location *location)
{
    for (struct gpu *gpu = gpus, *end = gpus + gpu_count(); gpu < end; gpu++)
        if (location->kind == PYXFER_CUDA_MEMORY &&
            !memcmp(gpu->location.uuid, location->uuid, sizeof location->uuid))
            return gpu;
    return NULL;
}

struct gpu *gpu_holding(CUdeviceptr address)
{
    if (!gpu_count() ||
        pointer_attribute(address, CU_POINTER_ATTRIBUTE_MEMORY_TYPE) != CU_MEMORYTYPE_DEVICE)
        return NULL;
    uint64_t ordinal = pointer_attribute(address, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
    return ordinal < count ? &gpus[ordinal] : NULL;
}

struct gpu *gpu_in_use(void)
{
    const struct gpu *end = gpus + gpu_count();
    for (struct gpu *gpu = gpus; gpu < end; gpu++)
        if (gpu->context)
            return gpu;
    unsigned flags = 0;
    int active = 0;
    for (struct gpu *gpu = gpus; gpu < end; gpu++)
        if (cuda.cuDevicePrimaryCtxGetState(gpu->device, &flags, &active) == CUDA_SUCCESS && active)
            return gpu;
    return NULL;
}

pyxfer_status gpu_enter(struct gpu *gpu, CUstreamCaptureMode *mode, struct error *error)
{
    if (!gpu)
        return error_set(error, PYXFER_DEVICE_ERROR, "this process is not using that GPU");
    CUcontext context = gpu->context;
    if (!context) {
        /* It is never released, so threads that race here do no harm. */
        if (cuda_check(cuda.cuDevicePrimaryCtxRetain(&context, gpu->device),
                       "get the GPU's primary context", error))
            return error->status;
        gpu->context = context;
    }
    return gpu_enter_context(context, mode, error);
}

pyxfer_status gpu_enter_context(CUcontext context, CUstreamCaptureMode *mode, struct error *error)
{
    if (cuda_check(cuda.cuCtxPushCurrent_v2(context), "use the GPU's context", error))
        return error->status;
    *mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    cuda.cuThreadExchangeStreamCaptureMode(mode);
    return PYXFER_OK;
}

void gpu_leave(CUstreamCaptureMode mode)
{
    CUcontext context = NULL;
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    cuda.cuCtxPopCurrent_v2(&context);
}

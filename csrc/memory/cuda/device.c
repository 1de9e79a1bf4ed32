#include "memory/device.h"

#include "memory/cuda/copier.h"
#include "memory/cuda/direct.h"
#include "memory/cuda/watcher.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

struct devices {
    const struct settings *settings;
    struct log *log;
    struct watcher watcher;
    struct direct direct;
    pthread_mutex_t opening;
    struct copier *_Atomic copiers[MAX_GPUS];
};

struct devices *devices_open(const struct settings *settings, struct log *log)
{
    struct devices *devices = calloc(1, sizeof *devices);
    if (!devices)
        return NULL;
    devices->settings = settings;
    devices->log = log;
    direct_init(&devices->direct);
    watcher_init(&devices->watcher);
    pthread_mutex_init(&devices->opening, NULL);
    return devices;
}

void devices_close(struct devices *devices)
{
    direct_close(&devices->direct);
    watcher_close(&devices->watcher);
    for (size_t ordinal = 0; ordinal < MAX_GPUS; ordinal++)
        if (devices->copiers[ordinal])
            copier_close(devices->copiers[ordinal]);
    pthread_mutex_destroy(&devices->opening);
    free(devices);
}

bool device_in_use(void)
{
    return !cuda_absence();
}

/* Whether the GPU, which is entered, would fault on this address in its primary context. */
static bool is_foreign(const struct gpu *gpu, CUdeviceptr address)
{
    uint64_t owner = pointer_attribute(address, CU_POINTER_ATTRIBUTE_CONTEXT);
    return owner && owner != (uintptr_t)gpu->context &&
           !pointer_attribute(address, CU_POINTER_ATTRIBUTE_DEVICE_POINTER);
}

pyxfer_status device_locate(const void *address, uint64_t length, struct location *location,
                            struct error *error)
{
    CUdeviceptr start = (uintptr_t)address, at = start;
    struct gpu *gpu = gpu_holding(start);
    CUstreamCaptureMode mode;
    if (!gpu)
        return PYXFER_OK;
    if (gpu_enter(gpu, &mode, error))
        return error->status;
    /* Memory from the virtual-memory API is many mappings, and may have holes. */
    CUdeviceptr base = 0;
    size_t size = 0;
    while (cuda.cuMemGetAddressRange_v2(&base, &size, at) == CUDA_SUCCESS && base + size > at) {
        at = base + size;
        if (at - start >= length || gpu_holding(at) != gpu)
            break;
    }
    bool foreign = is_foreign(gpu, start);
    gpu_leave(mode);
    if (foreign)
        return error_set(error, PYXFER_INVALID,
                         "the memory at %p belongs to a context from cuCtxCreate: allocate it in "
                         "the GPU's primary context, as torch and the CUDA runtime do",
                         address);
    if (at - start < length)
        return error_set(error, PYXFER_INVALID,
                         "only %llu of the %" PRIu64 " bytes at %p are allocated on GPU %u",
                         at - start, length, address, gpu->ordinal);
    *location = gpu->location;
    return PYXFER_OK;
}

int device_ordinal(const struct location *location)
{
    const struct gpu *gpu = gpu_in(location);
    return gpu ? (int)gpu->ordinal : -1;
}

struct copier *device_copier(struct devices *devices, const struct location *location,
                             struct error *error)
{
    struct gpu *gpu = gpu_in(location);
    if (!gpu) {
        error_set(error, PYXFER_DEVICE_ERROR, "the CUDA driver has shut down in this process");
        return NULL;
    }
    struct copier *_Atomic *copier = &devices->copiers[gpu->ordinal];
    if (*copier)
        return *copier;
    pthread_mutex_lock(&devices->opening);
    if (!*copier)
        *copier = copier_open(gpu, devices->settings, devices->log, error);
    pthread_mutex_unlock(&devices->opening);
    return *copier;
}

const struct gpu *device_only_gpu(const struct devices *devices)
{
    const struct gpu *only = NULL;
    for (size_t ordinal = 0; ordinal < MAX_GPUS; ordinal++) {
        if (devices->copiers[ordinal] && only)
            return NULL;
        only = devices->copiers[ordinal] ? gpu_at(ordinal) : only;
    }
    return only;
}

void devices_report(const struct devices *devices, struct json *json)
{
    json_begin_array(json, "gpus");
    for (size_t ordinal = 0; ordinal < MAX_GPUS; ordinal++)
        if (devices->copiers[ordinal])
            copier_report(devices->copiers[ordinal], json);
    json_end_array(json);
}

pyxfer_status device_after(struct devices *devices, const struct location *location, bool is_event,
                           uint64_t handle, void (*ready)(void *, const struct error *),
                           void *argument, struct error *error)
{
    const char *absence = cuda_absence();
    if (absence)
        return error_set(error, PYXFER_INVALID, "cannot wait for a stream or event: %s", absence);
    return watcher_add(&devices->watcher, location ? gpu_in(location) : NULL, is_event,
                       (void *)(uintptr_t)handle, ready, argument, error);
}

pyxfer_status device_register(struct devices *devices, struct memory *memory, struct error *error)
{
    struct copier *copier = device_copier(devices, &memory->location, error);
    CUstreamCaptureMode mode;
    if (!copier || copier_wait_ready(copier, error) || gpu_enter(copier->gpu, &mode, error))
        return error->status;
    /* The driver refuses this for memory from the virtual-memory API. */
    cuda.cuPointerSetAttribute(&(unsigned){1}, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
                               (uintptr_t)memory->address);
    gpu_leave(mode);
    memory->pages = pages_open(copier->gpu, (uintptr_t)memory->address, memory->length, error);
    return memory->pages ? PYXFER_OK : error->status;
}

void device_deregister(struct memory *memory)
{
    pages_release(memory->pages);
    memory->pages = NULL;
}

bool device_is_remappable(const struct memory *memory)
{
    return memory->pages && memory->pages->is_remappable;
}

pyxfer_status device_export_dmabuf(const struct location *location, const void *address,
                                   uint64_t length, int *fd, struct error *error)
{
    struct gpu *gpu = gpu_in(location);
    if (gpu && !gpu_attribute(gpu, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED))
        return error_set(error, PYXFER_DEVICE_ERROR,
                         "the GPU's driver has no dma-buf, which needs NVIDIA's open kernel "
                         "modules, a data-center GPU and Linux 5.12 or later");
    CUstreamCaptureMode mode;
    if (gpu_enter(gpu, &mode, error))
        return error->status;
    size_t page = (size_t)sysconf(_SC_PAGESIZE), before = (uintptr_t)address % page;
    CUresult result = cuda.cuMemGetHandleForAddressRange(fd, (uintptr_t)address - before,
                                                         roundup(before + length, page),
                                                         CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
    gpu_leave(mode);
    return cuda_check(result, "export the memory as a dma-buf", error);
}

const char *device_allocator_remedy(const void *address)
{
    CUstreamCaptureMode mode;
    struct error ignored;
    CUdeviceptr pointer = (uintptr_t)address;
    if (gpu_enter(gpu_holding(pointer), &mode, &ignored))
        return NULL;
    const char *remedy = NULL;
    CUmemGenericAllocationHandle handle = 0;
    if (pointer_attribute(pointer, CU_POINTER_ATTRIBUTE_IS_MANAGED)) {
        remedy = "this is managed memory: allocate it with cudaMalloc";
    } else if (pointer_attribute(pointer, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE)) {
        remedy = "this memory is from cudaMallocAsync: take backend:cudaMallocAsync out of "
                 "PYTORCH_CUDA_ALLOC_CONF, or allocate it with cudaMalloc";
    } else if (cuda.cuMemRetainAllocationHandle(&handle, (void *)address) == CUDA_SUCCESS) {
        cuda.cuMemRelease(handle);
        remedy = "this memory is from the virtual-memory API: take expandable_segments:True out of "
                 "PYTORCH_CUDA_ALLOC_CONF, or create it with gpuDirectRDMACapable and a POSIX "
                 "handle type";
    }
    gpu_leave(mode);
    return remedy;
}

bool device_needs_flush(const struct location *location)
{
    const struct gpu *gpu = gpu_in(location);
    return gpu && gpu->needs_flush;
}

struct direct *devices_direct(struct devices *devices)
{
    return &devices->direct;
}

static void survey_gpu(const struct gpu *gpu, struct json *json)
{
    char name[256] = "", uuid[48] = "GPU", *end = uuid + 3;
    cuda.cuDeviceGetName(name, sizeof name - 1, gpu->device);
    for (size_t at = 0; at < sizeof gpu->location.uuid; at++) {
        bool dash = at == 0 || at == 4 || at == 6 || at == 8 || at == 10;
        end += snprintf(end, 4, "%s%02x", dash ? "-" : "", gpu->location.uuid[at]);
    }
    json_begin_object(json, NULL);
    json_uint(json, "ordinal", gpu->ordinal);
    json_text(json, "name", name);
    json_text(json, "uuid", uuid);
    json_text(json, "pci", gpu->location.pci);
    json_bool(json, "dma_buf", gpu_attribute(gpu, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED));
    json_bool(json, "gpu_direct",
              gpu_attribute(gpu, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED));
    json_bool(json, "needs_flush", gpu->needs_flush);
    json_end_object(json);
}

void device_survey(struct json *json)
{
    const char *absence = cuda_absence();
    int version = 0;
    json_begin_object(json, "cuda");
    json_bool(json, "available", !absence);
    json_text(json, "reason", absence);
    if (!absence && cuda.cuDriverGetVersion(&version) == CUDA_SUCCESS)
        json_int(json, "driver_version", version);
    json_begin_array(json, "gpus");
    for (unsigned ordinal = 0; ordinal < gpu_count(); ordinal++)
        survey_gpu(gpu_at(ordinal), json);
    json_end_array(json);
    json_end_object(json);
}

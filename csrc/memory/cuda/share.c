#include "memory/cuda/share.h"

#include <unistd.h>

#define MAP_ACTION "map the peer's GPU memory"

pyxfer_status share_export_chunk(const struct share *share, uint64_t at, int *fd, uint64_t *bytes,
                                 struct error *error)
{
    CUdeviceptr address = share->base + at, base = 0;
    CUstreamCaptureMode mode;
    if (gpu_enter(gpu_holding(address), &mode, error))
        return error->status;
    size_t size = 0;
    CUmemGenericAllocationHandle handle = 0;
    CUresult result = cuda.cuMemGetAddressRange_v2(&base, &size, address);
    if (result == CUDA_SUCCESS)
        result = cuda.cuMemRetainAllocationHandle(&handle, (void *)(uintptr_t)address);
    if (result == CUDA_SUCCESS) {
        result = cuda.cuMemExportToShareableHandle(fd, handle,
                                                   CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
        cuda.cuMemRelease(handle);
    }
    gpu_leave(mode);
    *bytes = size;
    return cuda_check(result, "export the memory to other processes", error);
}

pyxfer_status share_export(struct gpu *gpu, CUdeviceptr start, uint64_t length, struct share *share,
                           struct error *error)
{
    CUstreamCaptureMode mode;
    if (gpu_enter(gpu, &mode, error))
        return error->status;
    CUdeviceptr first = 0, last = 0;
    size_t size = 0;
    CUresult result = cuda.cuMemGetAddressRange_v2(&first, &size, start);
    if (result == CUDA_SUCCESS)
        result = cuda.cuMemGetAddressRange_v2(&last, &size, start + length - 1);
    *share = (struct share){
        .base = first, .span = last + size - first, .offset = start - first, .length = length};
    bool has_handle =
        result == CUDA_SUCCESS && cuda.cuIpcGetMemHandle(&share->handle, first) == CUDA_SUCCESS;
    gpu_leave(mode);
    if (cuda_check(result, "find the memory's allocation", error))
        return error->status;
    if (has_handle && first != last)
        return error_set(error, PYXFER_DEVICE_ERROR,
                         "the region spans several allocations: register each by itself");
    share->sharing = has_handle ? SHARED_BY_HANDLE : SHARED_BY_CHUNKS;
    if (has_handle)
        return PYXFER_OK;

    int fd = -1;
    uint64_t bytes = 0;
    if (share_export_chunk(share, 0, &fd, &bytes, error))
        return error->status;
    close(fd);
    return PYXFER_OK;
}

bool import_is_whole(const struct import *import)
{
    return import->share.sharing != SHARED_BY_CHUNKS || import->mapped == import->share.span;
}

static CUresult map_chunk(struct import *import, int fd, uint64_t bytes)
{
    CUresult result = CUDA_SUCCESS;
    CUmemGenericAllocationHandle handle = 0;
    if (!import->reservation)
        result = cuda.cuMemAddressReserve(&import->reservation, import->share.span, 0, 0, 0);
    if (result == CUDA_SUCCESS)
        result = cuda.cuMemImportFromShareableHandle(&handle, (void *)(uintptr_t)fd,
                                                     CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    if (result != CUDA_SUCCESS)
        return result;
    result = cuda.cuMemMap(import->reservation + import->mapped, bytes, 0, handle, 0);
    cuda.cuMemRelease(handle); /* the mapping keeps the memory */
    return result;
}

pyxfer_status import_chunk(struct import *import, int fd, uint64_t bytes, struct error *error)
{
    if (import_is_whole(import) || bytes == 0 || bytes > import->share.span - import->mapped)
        return error_set(error, PYXFER_INVALID, "the peer shared a chunk outside its own region");
    CUstreamCaptureMode mode;
    if (gpu_enter(gpu_in_use(), &mode, error))
        return error->status;
    CUresult result = map_chunk(import, fd, bytes);
    gpu_leave(mode);
    if (result == CUDA_SUCCESS)
        import->mapped += bytes;
    return cuda_check(result, MAP_ACTION, error);
}

/* Opens the handle, and believes the driver about its size and not the peer. */
static CUresult open_handle(const struct share *share, CUdeviceptr *span)
{
    CUresult result =
        cuda.cuIpcOpenMemHandle_v2(span, share->handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    if (result != CUDA_SUCCESS)
        return result;
    CUdeviceptr base = 0;
    size_t size = 0;
    result = cuda.cuMemGetAddressRange_v2(&base, &size, *span);
    if (result == CUDA_SUCCESS && share->offset + share->length > base + size - *span)
        result = CUDA_ERROR_INVALID_VALUE;
    if (result != CUDA_SUCCESS)
        cuda.cuIpcCloseMemHandle(*span);
    return result;
}

static CUresult open_span(const struct import *import, const struct gpu *gpu, CUdeviceptr *span)
{
    const struct share *share = &import->share;
    if (share->offset >= share->span || share->length > share->span - share->offset ||
        !import_is_whole(import))
        return CUDA_ERROR_INVALID_VALUE;
    CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, gpu->device},
                              CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    switch (share->sharing) {
    case SHARED_BY_HANDLE:
        return open_handle(share, span);
    case SHARED_BY_CHUNKS:
        *span = import->reservation;
        return cuda.cuMemSetAccess(*span, share->span, &access, 1);
    case SHARED_BY_ADDRESS:
        *span = share->base;
        return gpu_holding(*span) == gpu ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
}

pyxfer_status import_address(struct import *import, struct gpu *gpu, CUdeviceptr *address,
                             struct error *error)
{
    CUstreamCaptureMode mode;
    if (gpu_enter(gpu, &mode, error))
        return error->status;
    CUdeviceptr span = 0;
    CUresult result = open_span(import, gpu, &span);
    gpu_leave(mode);
    if (cuda_check(result, MAP_ACTION, error))
        return error->status;
    import->spans[gpu->ordinal] = span;
    *address = span + import->share.offset;
    return PYXFER_OK;
}

void import_close(struct import *import)
{
    CUstreamCaptureMode mode;
    struct error ignored;
    for (unsigned ordinal = 0; ordinal < MAX_GPUS; ordinal++) {
        if (import->share.sharing == SHARED_BY_HANDLE && import->spans[ordinal] &&
            !gpu_enter(gpu_at(ordinal), &mode, &ignored)) {
            cuda.cuIpcCloseMemHandle(import->spans[ordinal]);
            gpu_leave(mode);
        }
    }
    if (import->reservation && !gpu_enter(gpu_in_use(), &mode, &ignored)) {
        if (import->mapped) /* in one call, as each may wait for the GPU */
            cuda.cuMemUnmap(import->reservation, import->mapped);
        cuda.cuMemAddressFree(import->reservation, import->share.span);
        gpu_leave(mode);
    }
}

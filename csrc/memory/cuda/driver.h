/* The part of the CUDA driver API that is used, as a table that is filled at run time.
 * A test compares each name, signature, size and constant here with the real cuda.h. */
#pragma once

#include "base/error.h"
#include "base/util.h"

#ifndef CUDA_VERSION /* as it is in that test */
typedef unsigned CUresult, CUdevice_attribute, CUpointer_attribute, CUstreamCaptureMode,
    CUstreamCaptureStatus, CUmemAllocationHandleType, CUmemRangeHandleType,
    CUflushGPUDirectRDMAWritesTarget, CUflushGPUDirectRDMAWritesScope;
typedef int CUdevice;
typedef unsigned long long CUdeviceptr, CUmemGenericAllocationHandle;
typedef struct CUctx_st *CUcontext;
typedef struct CUmod_st *CUmodule;
typedef struct CUfunc_st *CUfunction;
typedef struct CUstream_st *CUstream;
typedef struct CUevent_st *CUevent;
typedef struct CUuuid_st {
    char bytes[16];
} CUuuid;
typedef struct CUipcMemHandle_st {
    char reserved[64];
} CUipcMemHandle;
typedef struct CUmemLocation_st {
    unsigned type;
    int id;
} CUmemLocation;
typedef struct CUmemAccessDesc_st {
    CUmemLocation location;
    unsigned flags;
} CUmemAccessDesc;
#endif

#define CUDA_CONSTANTS(X)                                                                          \
    X(CUDA_SUCCESS, 0)                                                                             \
    X(CUDA_ERROR_INVALID_VALUE, 1)                                                                 \
    X(CUDA_ERROR_NOT_READY, 600)                                                                   \
    X(CUDA_ERROR_NOT_SUPPORTED, 801)                                                               \
    X(CU_CTX_SYNC_MEMOPS, 0x80)                                                                    \
    X(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED, 116)                                          \
    X(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS, 117)                               \
    X(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING, 118)                                    \
    X(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, 124)                                                  \
    X(CU_EVENT_DISABLE_TIMING, 2)                                                                  \
    X(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST, 1)                                              \
    X(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX, 0)                                       \
    X(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER, 100)                                               \
    X(CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER, 100)                                               \
    X(CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, 1)                                                       \
    X(CU_MEM_ACCESS_FLAGS_PROT_READWRITE, 3)                                                       \
    X(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 1)                                                 \
    X(CU_MEM_LOCATION_TYPE_DEVICE, 1)                                                              \
    X(CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 1)                                                      \
    X(CU_MEMHOSTALLOC_DEVICEMAP, 2)                                                                \
    X(CU_MEMORYTYPE_DEVICE, 2)                                                                     \
    X(CU_POINTER_ATTRIBUTE_CONTEXT, 1)                                                             \
    X(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2)                                                         \
    X(CU_POINTER_ATTRIBUTE_DEVICE_POINTER, 3)                                                      \
    X(CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, 6)                                                         \
    X(CU_POINTER_ATTRIBUTE_IS_MANAGED, 8)                                                          \
    X(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)                                                      \
    X(CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, 17)                                                     \
    X(CU_STREAM_CAPTURE_MODE_RELAXED, 2)                                                           \
    X(CU_STREAM_CAPTURE_STATUS_NONE, 0)                                                            \
    X(CU_STREAM_NON_BLOCKING, 1)

#ifndef CUDA_VERSION
#define ENUMERATE(name, value) name = (value),
enum { CUDA_CONSTANTS(ENUMERATE) };
#undef ENUMERATE
#define CU_STREAM_PER_THREAD ((CUstream)2) /* the highest of the handles for default streams */
#endif

/* By the names that the driver exports: each keeps its signature in all later drivers. */
#define CUDA_CALLS(X)                                                                              \
    X(cuCtxGetCurrent, CUcontext *)                                                                \
    X(cuCtxGetFlags, unsigned *)                                                                   \
    X(cuCtxGetStreamPriorityRange, int *, int *)                                                   \
    X(cuCtxPopCurrent_v2, CUcontext *)                                                             \
    X(cuCtxPushCurrent_v2, CUcontext)                                                              \
    X(cuDeviceCanAccessPeer, int *, CUdevice, CUdevice)                                            \
    X(cuDeviceGet, CUdevice *, int)                                                                \
    X(cuDeviceGetAttribute, int *, CUdevice_attribute, CUdevice)                                   \
    X(cuDeviceGetCount, int *)                                                                     \
    X(cuDeviceGetName, char *, int, CUdevice)                                                      \
    X(cuDeviceGetPCIBusId, char *, int, CUdevice)                                                  \
    X(cuDeviceGetUuid_v2, CUuuid *, CUdevice)                                                      \
    X(cuDevicePrimaryCtxGetState, CUdevice, unsigned *, int *)                                     \
    X(cuDevicePrimaryCtxRetain, CUcontext *, CUdevice)                                             \
    X(cuDriverGetVersion, int *)                                                                   \
    X(cuEventCreate, CUevent *, unsigned)                                                          \
    X(cuEventDestroy_v2, CUevent)                                                                  \
    X(cuEventQuery, CUevent)                                                                       \
    X(cuEventRecord, CUevent, CUstream)                                                            \
    X(cuFlushGPUDirectRDMAWrites, CUflushGPUDirectRDMAWritesTarget,                                \
      CUflushGPUDirectRDMAWritesScope)                                                             \
    X(cuGetErrorName, CUresult, const char **)                                                     \
    X(cuIpcCloseMemHandle, CUdeviceptr)                                                            \
    X(cuIpcGetMemHandle, CUipcMemHandle *, CUdeviceptr)                                            \
    X(cuIpcOpenMemHandle_v2, CUdeviceptr *, CUipcMemHandle, unsigned)                              \
    X(cuLaunchKernel, CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,      \
      unsigned, CUstream, void **, void **)                                                        \
    X(cuMemAddressFree, CUdeviceptr, size_t)                                                       \
    X(cuMemAddressReserve, CUdeviceptr *, size_t, size_t, CUdeviceptr, unsigned long long)         \
    X(cuMemAlloc_v2, CUdeviceptr *, size_t)                                                        \
    X(cuMemExportToShareableHandle, void *, CUmemGenericAllocationHandle,                          \
      CUmemAllocationHandleType, unsigned long long)                                               \
    X(cuMemFreeHost, void *)                                                                       \
    X(cuMemFree_v2, CUdeviceptr)                                                                   \
    X(cuMemGetAccess, unsigned long long *, const CUmemLocation *, CUdeviceptr)                    \
    X(cuMemGetAddressRange_v2, CUdeviceptr *, size_t *, CUdeviceptr)                               \
    X(cuMemGetHandleForAddressRange, void *, CUdeviceptr, size_t, CUmemRangeHandleType,            \
      unsigned long long)                                                                          \
    X(cuMemHostAlloc, void **, size_t, unsigned)                                                   \
    X(cuMemImportFromShareableHandle, CUmemGenericAllocationHandle *, void *,                      \
      CUmemAllocationHandleType)                                                                   \
    X(cuMemMap, CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long)     \
    X(cuMemRelease, CUmemGenericAllocationHandle)                                                  \
    X(cuMemRetainAllocationHandle, CUmemGenericAllocationHandle *, void *)                         \
    X(cuMemSetAccess, CUdeviceptr, size_t, const CUmemAccessDesc *, size_t)                        \
    X(cuMemUnmap, CUdeviceptr, size_t)                                                             \
    X(cuMemcpyAsync, CUdeviceptr, CUdeviceptr, size_t, CUstream)                                   \
    X(cuModuleGetFunction, CUfunction *, CUmodule, const char *)                                   \
    X(cuModuleLoadData, CUmodule *, const void *)                                                  \
    X(cuPointerGetAttributes, unsigned, CUpointer_attribute *, void **, CUdeviceptr)               \
    X(cuPointerSetAttribute, const void *, CUpointer_attribute, CUdeviceptr)                       \
    X(cuStreamCreateWithPriority, CUstream *, unsigned, int)                                       \
    X(cuStreamDestroy_v2, CUstream)                                                                \
    X(cuStreamGetCtx, CUstream, CUcontext *)                                                       \
    X(cuStreamIsCapturing, CUstream, CUstreamCaptureStatus *)                                      \
    X(cuStreamQuery, CUstream)                                                                     \
    X(cuStreamWaitEvent, CUstream, CUevent, unsigned)                                              \
    X(cuThreadExchangeStreamCaptureMode, CUstreamCaptureMode *)

/* NULL in drivers before 12.1. */
#define CUDA_OPTIONAL_CALLS(X) X(cuCtxSetFlags, unsigned)

struct cuda_driver {
#define DECLARE(name, ...) CUresult (*name)(__VA_ARGS__);
    CUDA_CALLS(DECLARE)
    CUDA_OPTIONAL_CALLS(DECLARE)
#undef DECLARE
};

/* Usable once cuda_absence() has given NULL. */
extern struct cuda_driver cuda;

/* Why this process has no GPUs to use, or NULL. It neither loads nor starts the driver. Cheap. */
const char *cuda_absence(void);

/* Gives OK for CUDA_SUCCESS. Otherwise it sets DEVICE: "cannot <action>: <the result's name>". */
pyxfer_status cuda_check(CUresult result, const char *action, struct error *error);

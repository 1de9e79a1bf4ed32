/* Describes what driver.h declares. Built once by itself and once after the real cuda.h, it must
 * print the same; and the second build compiles only if every signature matches. */
#include "memory/cuda/driver.h"

#include <stdio.h>

#define SHOW(expression) printf("%s = %lld\n", #expression, (long long)(expression));
#define SHOW_CONSTANT(name, value) printf("%s = %d\n", #name, name);
#define SHOW_TYPE(type) SHOW(sizeof(type)) SHOW(_Alignof(type))
#define SHOW_INTEGER(type) SHOW_TYPE(type) SHOW((type)-1 > 0)

#ifdef CUDA_VERSION
#define CHECK_CALL(name, ...)                                                                      \
    _Static_assert(__builtin_types_compatible_p(__typeof__(&name), CUresult (*)(__VA_ARGS__)),     \
                   #name);
CUDA_CALLS(CHECK_CALL)
CUDA_OPTIONAL_CALLS(CHECK_CALL)

/* cuda.h renames a call that has a newer version, and an old version may differ unseen. */
#define TEXT(name) #name
#define CHECK_NAME(name, ...) _Static_assert(sizeof #name == sizeof TEXT(name), #name);
CUDA_CALLS(CHECK_NAME)
CUDA_OPTIONAL_CALLS(CHECK_NAME)
#endif

int main(void)
{
    CUDA_CONSTANTS(SHOW_CONSTANT)
    SHOW((uintptr_t)CU_STREAM_PER_THREAD)
    SHOW_INTEGER(CUresult)
    SHOW_INTEGER(CUdevice)
    SHOW_INTEGER(CUdeviceptr)
    SHOW_INTEGER(CUdevice_attribute)
    SHOW_INTEGER(CUpointer_attribute)
    SHOW_INTEGER(CUstreamCaptureMode)
    SHOW_INTEGER(CUstreamCaptureStatus)
    SHOW_INTEGER(CUmemAllocationHandleType)
    SHOW_INTEGER(CUmemGenericAllocationHandle)
    SHOW_INTEGER(CUmemRangeHandleType)
    SHOW_INTEGER(CUflushGPUDirectRDMAWritesTarget)
    SHOW_INTEGER(CUflushGPUDirectRDMAWritesScope)
    SHOW_TYPE(CUcontext)
    SHOW_TYPE(CUmodule)
    SHOW_TYPE(CUfunction)
    SHOW_TYPE(CUstream)
    SHOW_TYPE(CUevent)
    SHOW_TYPE(CUuuid)
    SHOW_TYPE(CUipcMemHandle)
    SHOW_TYPE(CUmemAccessDesc)
    SHOW(offsetof(CUmemAccessDesc, location.type))
    SHOW(offsetof(CUmemAccessDesc, location.id))
    SHOW(offsetof(CUmemAccessDesc, flags))
}

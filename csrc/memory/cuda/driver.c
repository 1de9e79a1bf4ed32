#include "memory/cuda/driver.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>

#define NOT_STARTED "this process has not started CUDA"

struct cuda_driver cuda;

static pthread_once_t once = PTHREAD_ONCE_INIT;
static void *_Atomic library;
static bool too_old;

static void fill_table(void)
{
#define FIND(name, ...) *(void **)&cuda.name = dlsym(library, #name);
#define REQUIRE(name, ...) too_old |= !cuda.name;
    CUDA_CALLS(FIND)
    CUDA_OPTIONAL_CALLS(FIND)
    CUDA_CALLS(REQUIRE)
}

static int count_loads(struct dl_phdr_info *info, size_t size, void *loads)
{
    (void)size;
    *(uint64_t *)loads = info->dlpi_adds;
    return 1;
}

/* dlopen() searches the disk even when told not to load, so ask only after something has loaded. */
static bool is_loaded(void)
{
    static _Atomic uint64_t loads_without;
    if (library)
        return true;
    uint64_t loads = 0;
    dl_iterate_phdr(count_loads, &loads);
    if (loads == loads_without)
        return false;
    void *found = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (found)
        library = found;
    else
        loads_without = loads;
    return found;
}

const char *cuda_absence(void)
{
    if (!is_loaded())
        return NOT_STARTED;
    pthread_once(&once, fill_table);
    if (too_old)
        return "the NVIDIA driver is too old: install one for CUDA 12 or later";
    /* This fails before cuInit(), in a forked child, and once the driver has shut down. */
    int count = 0;
    return cuda.cuDeviceGetCount(&count) == CUDA_SUCCESS && count > 0 ? NULL : NOT_STARTED;
}

pyxfer_status cuda_check(CUresult result, const char *action, struct error *error)
{
    if (result == CUDA_SUCCESS)
        return PYXFER_OK;
    const char *name = NULL;
    cuda.cuGetErrorName(result, &name);
    error_set(error, PYXFER_DEVICE_ERROR, "cannot %s: %s (%u)", action, name ? name : "error",
              result);
    return PYXFER_DEVICE_ERROR;
}

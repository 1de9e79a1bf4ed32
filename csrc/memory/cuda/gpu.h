/* The GPUs that this process sees, and how to make driver calls on any thread without a trace. */
#pragma once

#include "memory/cuda/driver.h"
#include "memory/memory.h"

#define MAX_GPUS 64

/* These last as long as the process. */
struct gpu {
    unsigned ordinal;
    CUdevice device;
    struct location location;
    bool needs_flush;
    _Atomic(CUcontext) context; /* the primary one, from first use */
};

/* How many there are; 0 while the process has not started CUDA. */
unsigned gpu_count(void);
struct gpu *gpu_at(unsigned ordinal);

/* Each gives NULL if there is none. */
struct gpu *gpu_in(const struct location *location);
struct gpu *gpu_holding(CUdeviceptr address);
struct gpu *gpu_in_use(void); /* one that has been entered, or else any that has a context */

int gpu_attribute(const struct gpu *gpu, CUdevice_attribute attribute);         /* 0 if unknown */
uint64_t pointer_attribute(CUdeviceptr address, CUpointer_attribute attribute); /* likewise */

/* Between entering and gpu_leave(), the context is current and this thread's calls cannot break a
 * graph capture. `mode` holds what to restore. Errors: DEVICE, also for a NULL `gpu`. */
pyxfer_status gpu_enter(struct gpu *gpu, CUstreamCaptureMode *mode, struct error *error);
pyxfer_status gpu_enter_context(CUcontext context, CUstreamCaptureMode *mode, struct error *error);
void gpu_leave(CUstreamCaptureMode mode);

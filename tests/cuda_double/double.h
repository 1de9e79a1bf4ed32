/* A stand-in for libcuda.so.1. It is stricter than the real driver: it aborts on misuse that a GPU
 * might let pass, and the CPU faults on its "device" memory. */
#pragma once

#include "memory/cuda/driver.h"

#include <pthread.h>

#define PROTOTYPE(name, ...) CUresult name(__VA_ARGS__);
CUDA_CALLS(PROTOTYPE)
CUDA_OPTIONAL_CALLS(PROTOTYPE)

#pragma GCC visibility push(hidden)

enum {
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    PEER_ACCESS_UNSUPPORTED = 217,
    JIT_COMPILER_NOT_FOUND = 221,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    ILLEGAL_ADDRESS = 700,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
};

/* A GPU and its primary context. */
struct CUctx_st {
    int ordinal; /* -1 if CUDA_VISIBLE_DEVICES hides it */
    int index;   /* among all of the host's */
    char pci[16];
    bool retained;
    unsigned flags;
    CUstream legacy;
    CUresult fault; /* sticky: every later call gives it, and no more work runs */
};

enum need {
    DRIVER,    /* cuInit() */
    LOCK,      /* and the driver's lock, which a slow call may hold */
    CONTEXT,   /* and a current context */
    NO_CAPTURE /* and no graph capture that this thread's mode would break */
};

/* Starts each call: counts it, checks what it needs, and holds the lock until it returns. */
#define BEGIN(need)                                                                                \
    __attribute__((cleanup(end_call))) CUresult refusal = begin_call(__func__, need);              \
    if (refusal)                                                                                   \
    return refusal

#define REQUIRE(condition) ((condition) ? (void)0 : misuse(__func__, #condition))

extern pthread_mutex_t lock;

CUresult begin_call(const char *name, enum need need);
void end_call(const CUresult *refusal);
_Noreturn void misuse(const char *function, const char *condition);

CUcontext current(void);
CUcontext context_of(CUdevice device); /* NULL if there is none */
bool lacks(const char *feature);
/* Whether CUDA_DOUBLE_HABITS names it. */
bool has_habit(const char *habit);
void tally(const char *name, long change);

/* Spoils any capture that forbids unsafe calls, and says whether there was one. */
bool spoil_captures(void);

/* The nanoseconds that double_delay() has set for it. take_time() waits as long, without `lock`. */
int64_t delay_of(const char *what);
void take_time(const char *what);
/* Brackets a wait, during which a driver with the habit "exclusive" lets no other call in. */
void begin_wait(void);
void end_wait(void);

/* As a real driver may, before it loads a module, frees or unmaps. It lets go of `lock`. */
void wait_for_context(void);

/* Where the CPU finds bytes that this context's GPU may touch. If it may not, this aborts, or with
 * the habit "sticky" gives the context a fault and returns NULL. */
char *reach(CUcontext context, CUdeviceptr address, size_t bytes);
bool has_sync_memops(CUdeviceptr address);
bool within_one_allocation(CUdeviceptr address, size_t bytes);

#pragma GCC visibility pop

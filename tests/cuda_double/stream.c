/* Streams, events and launches. Work runs on another thread, and not until someone waits for it or
 * some milliseconds have passed, so a missing wait shows. A launch runs the kernel's real source,
 * thread by thread. */
#include "double.h"

#include "base/clock.h"

#include <stdlib.h>
#include <string.h>

#define LAZINESS (3 * MILLISECOND)

#define __global__ static
#define __device__
#define __launch_bounds__(threads)
#define __threadfence_system() __atomic_thread_fence(__ATOMIC_SEQ_CST)
typedef struct {
    _Alignas(16) uint32_t x;
    uint32_t y, z, w;
} uint4;
static _Thread_local struct {
    uint32_t x;
} gridDim, blockIdx, threadIdx;

#include "memory/cuda/kernel.cu"

/* A point in a stream's work. */
struct point {
    CUstream stream;
    uint64_t work;
};

struct work {
    struct work *next;
    enum { COPY, FILL, KERNEL, RELEASED_KERNEL, CALL, WAIT } kind;
    CUdeviceptr to, from;
    size_t count;
    unsigned blocks;
    unsigned char byte;
    void (*call)(void *);
    struct point point;
    int64_t turn; /* it runs no sooner */
};

/* Never freed, so that a use after destruction can be told. */
struct CUstream_st {
    CUstream next;
    CUcontext context;
    struct work *first, *last;
    uint64_t queued, wanted, done;
    bool destroyed, capturing, spoilt;
};

struct CUevent_st {
    CUcontext context;
    struct point point;
};

static CUstream streams;
static bool has_released_kernel, skips_kernels;
static long busy_streams, most_busy_streams;
static pthread_cond_t progress = PTHREAD_COND_INITIALIZER;

static CUstream make_stream(void)
{
    CUstream stream = malloc(sizeof *stream);
    REQUIRE(stream);
    *stream = (struct CUstream_st){.next = streams, .context = current()};
    return streams = stream;
}

static CUstream resolve(CUstream stream)
{
    if (stream > CU_STREAM_PER_THREAD) {
        REQUIRE(!stream->destroyed && stream->context == current());
        return stream;
    }
    if (!current()->legacy)
        current()->legacy = make_stream();
    return current()->legacy;
}

static struct point end_of(CUstream stream)
{
    return (struct point){stream, stream->queued};
}

static bool is_reached(struct point point)
{
    return !point.stream || point.stream->done >= point.work;
}

static CUresult wait_for(struct point point)
{
    if (!is_reached(point)) {
        point.stream->wanted = MAX(point.stream->wanted, point.work);
        pthread_cond_broadcast(&progress);
    }
    while (!is_reached(point))
        pthread_cond_wait(&progress, &lock);
    return point.stream ? point.stream->context->fault : CUDA_SUCCESS;
}

/* Makes one side of a move fit for the CPU. A list of addresses is copied to `room`. */
static bool translate(CUcontext context, const struct move *move, uint64_t *side, bool is_listed,
                      uint64_t **room)
{
    size_t each = is_listed ? sizeof(uint64_t) : move->bytes;
    const uint64_t *list = (void *)reach(context, *side, move->count * each);
    *side = is_listed ? (uintptr_t)*room : (uintptr_t)list;
    for (size_t i = 0; list && is_listed && i < move->count; i++)
        if (!(*(*room)++ = (uintptr_t)reach(context, list[i], move->bytes)))
            return false;
    return list;
}

/* The table's addresses count only if the launch has not been cancelled, so this makes the
 * kernel's first steps for it, with the lock held. */
static void run_kernel(CUcontext context, const struct work *work)
{
    struct launch_flags *flags = (void *)reach(context, work->to, sizeof *flags);
    const struct move *table = (void *)reach(context, work->from, work->count * sizeof *table);
    REQUIRE(flags && table);
    __atomic_store_n(&flags->has_started, 1, __ATOMIC_SEQ_CST);
    struct launch_flags seen = {0, __atomic_load_n(&flags->is_cancelled, __ATOMIC_SEQ_CST)};
    size_t pieces = 0;
    for (size_t i = 0; i < work->count; i++)
        pieces += table[i].count;
    struct move *moves = malloc(work->count * sizeof *moves + 2 * pieces * sizeof(uint64_t));
    REQUIRE(moves);
    memcpy(moves, table, work->count * sizeof *moves);
    uint64_t *room = (uint64_t *)(moves + work->count);
    long all = 0, narrow = 0, indexed = 0;
    for (struct move *move = moves; move < moves + work->count && !seen.is_cancelled; move++) {
        long bytes = (long)move->bytes * move->count;
        all += bytes;
        indexed += move->listed ? bytes : 0;
        narrow += (move->listed ? move->word : move->to ^ move->from) % sizeof(uint4) ? bytes : 0;
        REQUIRE(move->listed || move->count == 1);
        seen.is_cancelled =
            !translate(context, move, &move->to, move->listed & TO_IS_LISTED, &room) ||
            !translate(context, move, &move->from, move->listed & FROM_IS_LISTED, &room);
    }
    tally("copied", all);
    tally("copied narrowly", narrow);
    tally("copied by index", indexed);
    /* A compiler that gets the kernel wrong, by one byte. */
    moves->bytes -= lacks("compiler") && !moves->listed;
    /* Or one with which a warp stops after its first move. */
    size_t warps = work->blocks * (BLOCK_THREADS / WARP_THREADS);
    uint32_t count = (uint32_t)(lacks("loops") ? MIN(work->count, warps) : work->count);
    pthread_mutex_unlock(&lock);
    gridDim.x = work->blocks;
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < BLOCK_THREADS; threadIdx.x++)
            pyxfer_copy(moves, count, &seen);
    REQUIRE(seen.has_started);
    free(moves);
    pthread_mutex_lock(&lock);
}

/* The release's kernel, for its engines beside new ones, has a plainer table. */
static void run_released_kernel(CUcontext context, const struct work *work)
{
    const struct {
        uint64_t to, from, bytes;
    } *moves = (void *)reach(context, work->from, work->count * sizeof *moves);
    for (size_t i = 0; i < work->count && !context->fault; i++) {
        char *to = reach(context, moves[i].to, moves[i].bytes);
        const char *from = reach(context, moves[i].from, moves[i].bytes);
        if (to && from)
            memcpy(to, from, moves[i].bytes);
    }
}

static void perform(CUcontext context, const struct work *work)
{
    if (context->fault)
        return;
    char *to = work->kind <= FILL ? reach(context, work->to, work->count) : NULL;
    char *from = work->kind == COPY ? reach(context, work->from, work->count) : NULL;
    tally("copied", work->kind == COPY ? (long)work->count : 0);
    switch (work->kind) {
    case COPY:
        if (to && from)
            memmove(to, from, work->count);
        break;
    case FILL:
        if (to)
            memset(to, work->byte, work->count);
        break;
    case KERNEL:
        run_kernel(context, work);
        break;
    case RELEASED_KERNEL:
        run_released_kernel(context, work);
        break;
    case CALL:
        pthread_mutex_unlock(&lock);
        work->call((void *)work->to);
        pthread_mutex_lock(&lock);
        break;
    case WAIT:
        wait_for(work->point);
    }
}

static void *drain(void *argument)
{
    CUstream stream = argument;
    pthread_mutex_lock(&lock);
    for (struct work *work; (work = stream->first); free(work)) {
        struct timespec until = clock_timespec(clock_now() + LAZINESS);
        while (stream->wanted <= stream->done &&
               !pthread_cond_clockwait(&progress, &lock, CLOCK_MONOTONIC, &until)) {
        }
        for (until = clock_timespec(work->turn); clock_now() < work->turn;)
            pthread_cond_clockwait(&progress, &lock, CLOCK_MONOTONIC, &until);
        perform(stream->context, work);
        stream->first = work->next;
        busy_streams -= !stream->first;
        stream->done++;
        pthread_cond_broadcast(&progress);
    }
    pthread_mutex_unlock(&lock);
    return NULL;
}

static CUresult enqueue(CUstream stream, struct work work)
{
    stream = resolve(stream);
    if (stream->capturing)
        return CUDA_SUCCESS;
    struct work *copy = malloc(sizeof *copy);
    REQUIRE(copy);
    *copy = work;
    copy->turn = work.kind == COPY || work.kind == KERNEL ? clock_now() + delay_of("launch") : 0;
    busy_streams += !stream->first;
    tally("most busy streams", busy_streams > most_busy_streams);
    most_busy_streams = MAX(most_busy_streams, busy_streams);
    pthread_t thread;
    if (!stream->first)
        REQUIRE(!pthread_create(&thread, NULL, drain, stream) && !pthread_detach(thread));
    *(stream->first ? &stream->last->next : &stream->first) = copy;
    stream->last = copy;
    stream->queued++;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority)
{
    BEGIN(NO_CAPTURE);
    REQUIRE(flags == CU_STREAM_NON_BLOCKING);
    *stream = make_stream();
    tally("streams", 1);
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy_v2(CUstream stream)
{
    BEGIN(NO_CAPTURE);
    resolve(stream)->destroyed = true;
    tally("streams", -1);
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context)
{
    BEGIN(DRIVER);
    *context = stream > CU_STREAM_PER_THREAD ? stream->context : current();
    return *context ? CUDA_SUCCESS : INVALID_CONTEXT;
}

static CUresult spoil(CUstream stream)
{
    stream->spoilt = true;
    return CAPTURE_UNSUPPORTED;
}

bool spoil_captures(void)
{
    bool any = false;
    for (CUstream stream = streams; stream; stream = stream->next)
        any |= stream->capturing && spoil(stream);
    return any;
}

CUresult cuStreamQuery(CUstream stream)
{
    BEGIN(NO_CAPTURE);
    stream = resolve(stream);
    if (stream->capturing)
        return spoil(stream);
    stream->wanted = stream->queued;
    pthread_cond_broadcast(&progress);
    return is_reached(end_of(stream)) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream stream)
{
    BEGIN(NO_CAPTURE);
    stream = resolve(stream);
    return stream->capturing ? spoil(stream) : wait_for(end_of(stream));
}

static void wait_for_streams(void)
{
    for (CUstream stream = streams; stream; stream = stream->next)
        if (stream->context == current())
            wait_for(end_of(stream));
}

void wait_for_context(void)
{
    begin_wait();
    wait_for_streams();
    end_wait();
}

CUresult cuCtxSynchronize(void)
{
    BEGIN(NO_CAPTURE);
    wait_for_streams();
    return current()->fault;
}

/* Every capture is in global mode, the strictest. */
CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode)
{
    BEGIN(CONTEXT);
    resolve(stream)->capturing = true;
    resolve(stream)->spoilt = false;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, void **graph)
{
    BEGIN(CONTEXT);
    resolve(stream)->capturing = false;
    *graph = NULL;
    return resolve(stream)->spoilt ? CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status)
{
    BEGIN(CONTEXT);
    *status = resolve(stream)->capturing;
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags)
{
    BEGIN(CONTEXT);
    return enqueue(stream, (struct work){.kind = WAIT, .point = event->point});
}

CUresult cuEventCreate(CUevent *event, unsigned flags)
{
    BEGIN(NO_CAPTURE);
    REQUIRE((*event = calloc(1, sizeof **event)));
    (*event)->context = current();
    tally("events", 1);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(CUevent event)
{
    BEGIN(NO_CAPTURE);
    memset(event, 0xff, sizeof *event);
    free(event);
    tally("events", -1);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream)
{
    BEGIN(CONTEXT);
    stream = resolve(stream);
    if (event->context != stream->context)
        return INVALID_HANDLE;
    event->point = end_of(stream);
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event)
{
    BEGIN(NO_CAPTURE);
    if (!is_reached(event->point) && event->point.stream->wanted < event->point.work) {
        event->point.stream->wanted = event->point.work;
        pthread_cond_broadcast(&progress);
        return CUDA_ERROR_NOT_READY;
    }
    return is_reached(event->point) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event)
{
    BEGIN(NO_CAPTURE);
    return wait_for(event->point);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream)
{
    BEGIN(CONTEXT);
    if (!within_one_allocation(to, bytes) || !within_one_allocation(from, bytes))
        return CUDA_ERROR_INVALID_VALUE;
    return enqueue(stream, (struct work){.kind = COPY, .to = to, .from = from, .count = bytes});
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream stream)
{
    BEGIN(CONTEXT);
    return enqueue(stream, (struct work){.kind = FILL, .to = to, .byte = byte, .count = bytes});
}

/* Only by its name is this synchronous, unless SYNC_MEMOPS is set. */
CUresult cuMemsetD8_v2(CUdeviceptr to, unsigned char byte, size_t bytes)
{
    BEGIN(NO_CAPTURE);
    enqueue(NULL, (struct work){.kind = FILL, .to = to, .byte = byte, .count = bytes});
    return has_sync_memops(to) ? wait_for(end_of(resolve(NULL))) : CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream stream, void (*call)(void *), void *argument)
{
    BEGIN(CONTEXT);
    return enqueue(stream, (struct work){.kind = CALL, .call = call, .to = (uintptr_t)argument});
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t bytes)
{
    BEGIN(NO_CAPTURE);
    wait_for(end_of(resolve(NULL)));
    char *reached = reach(current(), to, bytes);
    return reached && memcpy(reached, from, bytes) ? CUDA_SUCCESS : current()->fault;
}

CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t bytes)
{
    BEGIN(NO_CAPTURE);
    wait_for(end_of(resolve(NULL)));
    char *reached = reach(current(), from, bytes);
    return reached && memcpy(to, reached, bytes) ? CUDA_SUCCESS : current()->fault;
}

/* A module and its function are just the context that they were loaded in. */
CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    BEGIN(NO_CAPTURE);
    wait_for_context();
    REQUIRE(strstr(image, ".version 7.0\n") && strstr(image, ".entry pyxfer_copy("));
    has_released_kernel = !strstr(image, "pyxfer_copy_param_2");
    *module = (CUmodule)current();
    return lacks("jit") ? JIT_COMPILER_NOT_FOUND : CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
{
    BEGIN(NO_CAPTURE);
    *function = (CUfunction)module;
    return strcmp(name, "pyxfer_copy") ? NOT_FOUND : CUDA_SUCCESS;
}

/* From now on a launch does nothing, which leaves the engine's own time to be measured. */
void double_skip_kernels(void)
{
    skips_kernels = true;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                        unsigned threads, unsigned block_y, unsigned block_z, unsigned shared,
                        CUstream stream, void **arguments, void **extra)
{
    BEGIN(CONTEXT);
    REQUIRE(function == (CUfunction)current() && blocks > 0 && threads == BLOCK_THREADS);
    REQUIRE(grid_y * grid_z * block_y * block_z == 1 && !shared && !extra);
    tally("blocks", blocks);
    if (skips_kernels)
        return CUDA_SUCCESS;
    return enqueue(stream, (struct work){.kind = has_released_kernel ? RELEASED_KERNEL : KERNEL,
                                         .to = has_released_kernel ? 0 : *(uintptr_t *)arguments[2],
                                         .from = *(uintptr_t *)arguments[0],
                                         .count = *(uint32_t *)arguments[1],
                                         .blocks = blocks});
}

#include "memory/cuda/copier.h"

#include "memory/cuda/kernel_ptx.h"

#include <stdlib.h>

#define MOVE_BYTES (16 * KIB)  /* longer pieces are cut, so that warps share the work evenly */
#define PINNED_BYTES (5 * MIB) /* for each copier: its buffer, and then its table of moves */
#define MAX_MOVES ((PINNED_BYTES - COPIER_BUFFER_BYTES) / sizeof(struct move))

/* A copy engine needs a driver call for each run, which takes as long as the kernel does to move
 * about this much: over PCIe, and between GPUs. */
#define LARGE_STAGED_RUN (256 * KIB)
#define LARGE_RUN (2 * MIB)

struct copier_pool {
    struct gpu *gpu;
    CUfunction kernel; /* NULL leaves all to the copy engines */
    unsigned blocks;
    char *pinned;

    pthread_mutex_t lock;
    pthread_cond_t returned;
    struct list idle; /* those with nothing to keep, and then the others, oldest first */
    uint64_t tickets;

    size_t count;
    struct copier copiers[];
};

/* The module is loaded once in a process, and stays. */
static CUfunction load_kernel(const struct gpu *gpu, struct log *log)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static CUmodule modules[MAX_GPUS];
    pthread_mutex_lock(&lock);
    CUmodule module = modules[gpu->ordinal];
    CUresult result = module ? CUDA_SUCCESS : cuda.cuModuleLoadData(&module, kernel_ptx);
    if (result == CUDA_SUCCESS)
        modules[gpu->ordinal] = module;
    pthread_mutex_unlock(&lock);

    CUfunction kernel = NULL;
    if (result == CUDA_SUCCESS)
        result = cuda.cuModuleGetFunction(&kernel, module, "pyxfer_copy");
    struct error error;
    if (!cuda_check(result, "load the copy kernel", &error))
        return kernel;
    log_write(log, LOG_WARNING,
              "GPU %u: %s. Copy engines take its place, and are far slower on small pieces. The "
              "kernel needs a Volta GPU or later, and the driver's libnvidia-ptxjitcompiler.so.1",
              gpu->ordinal, error.message);
    return NULL;
}

static CUresult make_copiers(struct copier_pool *pool, size_t count)
{
    void *pinned = NULL;
    CUresult result = cuda.cuMemHostAlloc(&pinned, count * PINNED_BYTES, CU_MEMHOSTALLOC_DEVICEMAP);
    if (result != CUDA_SUCCESS)
        return result;
    pool->pinned = pinned;
    int least = 0, greatest = 0;
    cuda.cuCtxGetStreamPriorityRange(&least, &greatest);
    while (pool->count < count && result == CUDA_SUCCESS) {
        char *buffer = pool->pinned + pool->count * PINNED_BYTES;
        struct copier *copier = &pool->copiers[pool->count];
        *copier = (struct copier){.pool = pool,
                                  .gpu = pool->gpu,
                                  .buffer = buffer,
                                  .ticket = ++pool->tickets,
                                  .moves = (struct move *)(buffer + COPIER_BUFFER_BYTES)};
        list_append(&pool->idle, &copier->in_pool);
        pool->count++;
        result = cuda.cuStreamCreateWithPriority(&copier->stream, CU_STREAM_NON_BLOCKING, greatest);
        if (result == CUDA_SUCCESS)
            result = cuda.cuEventCreate(&copier->mark, CU_EVENT_DISABLE_TIMING);
    }
    return result;
}

pyxfer_status copier_pool_open(struct gpu *gpu, const struct settings *settings, struct log *log,
                               struct copier_pool **opened, struct error *error)
{
    size_t count = (size_t)settings->gpu_buffers;
    struct copier_pool *pool = calloc(1, sizeof *pool + count * sizeof *pool->copiers);
    if (!pool)
        return error_no_memory(error);
    pool->gpu = gpu;
    pool->blocks = (unsigned)settings->gpu_thread_blocks;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->returned, NULL);
    list_init(&pool->idle);

    CUstreamCaptureMode mode;
    pyxfer_status status = gpu_enter(gpu, &mode, error);
    if (!status) {
        pool->kernel = pool->blocks ? load_kernel(gpu, log) : NULL;
        status =
            cuda_check(make_copiers(pool, count),
                       "make the streams and pinned buffers that `gpu_buffers` asks for", error);
        gpu_leave(mode);
    }
    if (status)
        copier_pool_close(pool);
    else
        *opened = pool;
    return status;
}

void copier_pool_close(struct copier_pool *pool)
{
    CUstreamCaptureMode mode;
    struct error ignored;
    if (pool->pinned && !gpu_enter(pool->gpu, &mode, &ignored)) {
        for (struct copier *copier = pool->copiers; copier < pool->copiers + pool->count;
             copier++) {
            if (copier->mark)
                cuda.cuEventDestroy_v2(copier->mark);
            if (copier->stream)
                cuda.cuStreamDestroy_v2(copier->stream);
        }
        cuda.cuMemFreeHost(pool->pinned);
        gpu_leave(mode);
    }
    pthread_cond_destroy(&pool->returned);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

struct copier *copier_take(struct copier_pool *pool, uint64_t ticket, struct error *error)
{
    CUstreamCaptureMode mode;
    if (gpu_enter(pool->gpu, &mode, error))
        return NULL;
    pthread_mutex_lock(&pool->lock);
    while (list_empty(&pool->idle))
        pthread_cond_wait(&pool->returned, &pool->lock);
    struct copier *copier = LIST_FRONT(&pool->idle, struct copier, in_pool);
    LIST_EACH (kept, &pool->idle, struct copier, in_pool)
        if (kept->ticket == ticket)
            copier = kept;
    if (copier->ticket != ticket)
        copier->ticket = ++pool->tickets;
    list_remove(&copier->in_pool);
    pthread_mutex_unlock(&pool->lock);
    copier->mode = mode;
    copier->result = CUDA_SUCCESS;
    return copier;
}

pyxfer_status copier_return(struct copier *copier, bool keep, struct error *error)
{
    struct copier_pool *pool = copier->pool;
    copier_finish(copier);
    pyxfer_status status = cuda_check(copier->result, "copy on the GPU", error);
    gpu_leave(copier->mode);
    pthread_mutex_lock(&pool->lock);
    list_append(keep ? &pool->idle : pool->idle.next, &copier->in_pool);
    pthread_cond_signal(&pool->returned);
    pthread_mutex_unlock(&pool->lock);
    return status;
}

static void note(struct copier *copier, CUresult result)
{
    if (copier->result == CUDA_SUCCESS)
        copier->result = result;
}

/* Returns false if the run is left to the kernel. */
static bool use_copy_engine(struct copier *copier, struct move run)
{
    copier->running = true;
    CUresult result = cuda.cuMemcpyAsync(run.to, run.from, run.bytes, copier->stream);
    /* It refuses more than the kernel does, such as a run from one allocation into the next. */
    if (result != CUDA_SUCCESS && copier->pool->kernel)
        return false;
    note(copier, result);
    return true;
}

void copier_add(struct copier *copier, CUdeviceptr to, CUdeviceptr from, size_t bytes)
{
    uintptr_t buffer = (uintptr_t)copier->buffer;
    bool staged = to - buffer < COPIER_BUFFER_BYTES || from - buffer < COPIER_BUFFER_BYTES;
    if ((!copier->pool->kernel || bytes >= (staged ? LARGE_STAGED_RUN : LARGE_RUN)) &&
        use_copy_engine(copier, (struct move){to, from, bytes}))
        return;
    for (size_t at = 0; at < bytes; at += MOVE_BYTES) {
        if (copier->listed == MAX_MOVES)
            copier_finish(copier);
        copier->moves[copier->listed++] =
            (struct move){to + at, from + at, MIN(bytes - at, MOVE_BYTES)};
    }
}

void copier_launch(struct copier *copier)
{
    const struct move *moves = copier->moves + copier->launched;
    uint32_t count = copier->listed - copier->launched;
    copier->launched = copier->listed;
    /* A lone copy is quicker without a kernel. */
    if (count == 0 || (count == 1 && use_copy_engine(copier, *moves)))
        return;
    unsigned blocks = MIN(copier->pool->blocks, howmany(count, BLOCK_THREADS / WARP_THREADS));
    void *arguments[] = {&moves, &count};
    copier->running = true;
    note(copier, cuda.cuLaunchKernel(copier->pool->kernel, blocks, 1, 1, BLOCK_THREADS, 1, 1, 0,
                                     copier->stream, arguments, NULL));
}

bool copier_is_busy(const struct copier *copier)
{
    return copier->running && cuda.cuStreamQuery(copier->stream) == CUDA_ERROR_NOT_READY;
}

void copier_mark(struct copier *copier)
{
    copier_launch(copier);
    note(copier, cuda.cuEventRecord(copier->mark, copier->stream));
}

bool copier_reach_mark(struct copier *copier)
{
    note(copier, cuda.cuEventSynchronize(copier->mark));
    return copier->result == CUDA_SUCCESS;
}

bool copier_finish(struct copier *copier)
{
    copier_launch(copier);
    if (copier->running)
        note(copier, cuda.cuStreamSynchronize(copier->stream));
    copier->running = false;
    copier->launched = copier->listed = 0;
    return copier->result == CUDA_SUCCESS;
}

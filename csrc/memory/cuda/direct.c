#include "memory/cuda/direct.h"

#include "base/futex.h"
#include "base/process.h"

#include <stdlib.h>

struct pin {
    struct list node;
    struct direct *direct;
    struct memory *memory;
    struct page_map *pages;
    atomic_bool is_in_doubt;
    int64_t release_due; /* of the NICs' registrations, once it is remapped */
};

void direct_init(struct direct *direct)
{
    *direct =
        (struct direct){.pins_lock = PTHREAD_MUTEX_INITIALIZER, .lock = PTHREAD_MUTEX_INITIALIZER};
    list_init(&direct->pins);
}

static void wake(struct direct *direct)
{
    direct->wakeups++;
    futex_wake(&direct->wakeups);
}

void direct_close(struct direct *direct)
{
    pthread_mutex_lock(&direct->lock);
    direct->is_closing = true;
    pthread_mutex_unlock(&direct->lock);
    wake(direct);
    if (direct->is_started)
        pthread_join(direct->thread, NULL);
}

void devices_handle_remaps(struct devices *devices, struct remap_handler handler)
{
    devices_direct(devices)->handler = handler;
}

static pyxfer_status flush(const struct direct *direct, struct error *error)
{
    for (uint64_t gpus = direct->gpus_to_flush; gpus; gpus &= gpus - 1) {
        CUstreamCaptureMode mode;
        if (gpu_enter(gpu_at((unsigned)__builtin_ctzll(gpus)), &mode, error))
            return error->status;
        CUresult result =
            cuda.cuFlushGPUDirectRDMAWrites(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                                            CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER);
        gpu_leave(mode);
        if (cuda_check(result, "flush a NIC's writes to the GPU", error))
            return error->status;
    }
    return PYXFER_OK;
}

/* Returns whether any is left to watch. */
static bool check_pins(struct direct *direct, unsigned requests, bool sweeps)
{
    pthread_mutex_lock(&direct->pins_lock);
    LIST_EACH (pin, &direct->pins, struct pin, node) {
        bool whole = atomic_exchange(&pin->is_in_doubt, false) || requests & DEVICE_CHECK_ALL;
        if (pin->memory->is_remapped && clock_now() >= pin->release_due) {
            direct->handler.release(direct->handler.argument, pin->memory);
            list_remove(&pin->node);
        } else if (!pin->memory->is_remapped && (whole || sweeps) &&
                   !pages_sweep(pin->pages, whole)) {
            pin->memory->is_remapped = true;
            direct->remap_count++;
            /* Time for what is with the NICs to drain, lest it fail their queue pairs. */
            pin->release_due = clock_now() + SWEEP_INTERVAL;
            direct->handler.notice(direct->handler.argument, pin->memory);
        }
    }
    bool any = !list_empty(&direct->pins);
    pthread_mutex_unlock(&direct->pins_lock);
    return any;
}

static void *run(void *argument)
{
    struct direct *direct = argument;
    for (int64_t sweep_due = 0;;) {
        unsigned seen = direct->wakeups;
        pthread_mutex_lock(&direct->lock);
        uint64_t asked = direct->asked;
        unsigned requests = direct->requests;
        bool is_closing = direct->is_closing;
        direct->requests = 0;
        pthread_mutex_unlock(&direct->lock);
        if (is_closing)
            return NULL;
        struct error flushed = {0};
        if (requests & DEVICE_FLUSH)
            flush(direct, &flushed);
        bool sweeps = clock_now() >= sweep_due, watches = check_pins(direct, requests, sweeps);
        sweep_due = sweeps ? clock_now() + SWEEP_INTERVAL : sweep_due;
        pthread_mutex_lock(&direct->lock);
        direct->done = asked;
        if (requests & DEVICE_FLUSH)
            direct->flushed = flushed;
        pthread_mutex_unlock(&direct->lock);
        futex_wait(&direct->wakeups, seen, watches ? sweep_due : NEVER);
    }
}

/* A NIC ignores streams, so the application's synchronous copies must finish before they return.
 * For the virtual-memory API there is only a flag for the whole context. Setting it waits for every
 * launch that another thread is in the middle of, so that is done once. */
static void synchronize_memops(struct gpu *gpu)
{
    CUstreamCaptureMode mode;
    unsigned flags = 0;
    if (!cuda.cuCtxSetFlags || gpu_enter(gpu, &mode, &(struct error){0}))
        return;
    if (cuda.cuCtxGetFlags(&flags) == CUDA_SUCCESS && !(flags & CU_CTX_SYNC_MEMOPS))
        cuda.cuCtxSetFlags(flags | CU_CTX_SYNC_MEMOPS);
    gpu_leave(mode);
}

pyxfer_status device_pin(struct devices *devices, struct memory *memory, struct error *error)
{
    struct direct *direct = devices_direct(devices);
    struct gpu *gpu = memory->pages->gpu;
    if (!gpu->needs_flush && !device_is_remappable(memory))
        return PYXFER_OK;
    direct->gpus_to_flush |= (uint64_t)gpu->needs_flush << gpu->ordinal;
    pthread_mutex_lock(&direct->lock);
    if (!direct->is_started)
        direct->is_started = !thread_start(&direct->thread, "pyxfer-flush", run, direct, error);
    bool is_started = direct->is_started;
    pthread_mutex_unlock(&direct->lock);
    if (!is_started || !device_is_remappable(memory))
        return is_started ? PYXFER_OK : error->status;

    synchronize_memops(gpu);
    struct pin *pin = malloc(sizeof *pin);
    if (!pin)
        return error_no_memory(error);
    *pin = (struct pin){.direct = direct, .memory = memory};
    if (!(pin->pages = pages_pin(gpu, (uintptr_t)memory->address, memory->length, true, error))) {
        free(pin);
        return error->status;
    }
    memory->pin = pin;
    pthread_mutex_lock(&direct->pins_lock);
    list_append(&direct->pins, &pin->node);
    pthread_mutex_unlock(&direct->pins_lock);
    wake(direct);
    return PYXFER_OK;
}

void device_unpin(struct memory *memory)
{
    struct pin *pin = memory->pin;
    if (!pin)
        return;
    pthread_mutex_lock(&pin->direct->pins_lock);
    list_remove(&pin->node);
    pthread_mutex_unlock(&pin->direct->pins_lock);
    pages_unpin(pin->pages);
    pages_release(pin->pages);
    free(pin);
    memory->pin = NULL;
}

void device_doubt(const struct memory *memory)
{
    if (memory->pin)
        memory->pin->is_in_doubt = true;
}

uint64_t device_ask(struct devices *devices, unsigned requests)
{
    struct direct *direct = devices_direct(devices);
    pthread_mutex_lock(&direct->lock);
    uint64_t ticket = ++direct->asked;
    direct->requests |= requests;
    if (!direct->is_started)
        direct->done = ticket;
    pthread_mutex_unlock(&direct->lock);
    wake(direct);
    return ticket;
}

pyxfer_status device_poll(struct devices *devices, uint64_t ticket, struct error *error)
{
    struct direct *direct = devices_direct(devices);
    pthread_mutex_lock(&direct->lock);
    /* A later flush that works covers these writes too. */
    pyxfer_status status = direct->done < ticket ? PYXFER_PENDING : PYXFER_OK;
    if (!status && direct->flushed.status)
        status = (*error = direct->flushed).status;
    pthread_mutex_unlock(&direct->lock);
    return status;
}

uint64_t device_remap_count(struct devices *devices)
{
    return devices_direct(devices)->remap_count;
}

#include "memory/cuda/copier.h"

#include "base/futex.h"
#include "base/process.h"
#include "base/spin.h"
#include "memory/cuda/kernel_ptx.h"

#include <stdlib.h>
#include <sys/prctl.h>

/* Each poll takes a lock in the driver that the application's launches need too. */
#define LEAST_PAUSE (2 * MICROSECOND)
#define SHORTEST_SLEEP (20 * MICROSECOND)

/* The module is loaded once in a process, and stays. */
static pyxfer_status load_kernel(struct copier *copier, struct error *error)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static CUmodule modules[MAX_GPUS];
    pthread_mutex_lock(&lock);
    CUmodule module = modules[copier->gpu->ordinal];
    CUresult result = module ? CUDA_SUCCESS : cuda.cuModuleLoadData(&module, kernel_ptx);
    if (result == CUDA_SUCCESS)
        modules[copier->gpu->ordinal] = module;
    pthread_mutex_unlock(&lock);
    if (result == CUDA_SUCCESS)
        result = cuda.cuModuleGetFunction(&copier->kernel, module, "pyxfer_copy");
    if (!cuda_check(result, "load the copy kernel", error))
        return PYXFER_OK;
    return error_set(error, error->status,
                     "%s. It needs a Volta GPU or later, and the driver's "
                     "libnvidia-ptxjitcompiler.so.1",
                     error->message);
}

static void choose_kernel(struct copier *copier)
{
    struct error *why = &copier->no_kernel;
    if (!copier->settings->gpu_thread_blocks) {
        error_set(why, PYXFER_DENIED, "the setting `gpu_thread_blocks` asks for it");
    } else if (load_kernel(copier, why) || kernel_self_test(copier->copies, why)) {
        copier->kernel = NULL;
        log_write(copier->log, LOG_WARNING,
                  "GPU %u uses its copy engines, which are far slower on small pieces: %s",
                  copier->gpu->ordinal, why->message);
    }
}

static CUresult make_copies(struct copier *copier)
{
    void *pinned = NULL;
    CUresult result = cuda.cuMemHostAlloc(&pinned, copier->count * sizeof *copier->pinned,
                                          CU_MEMHOSTALLOC_DEVICEMAP);
    if (result != CUDA_SUCCESS)
        return result;
    copier->pinned = pinned;
    int least = 0, greatest = 0;
    cuda.cuCtxGetStreamPriorityRange(&least, &greatest);
    for (size_t i = 0; i < copier->count && result == CUDA_SUCCESS; i++) {
        struct copy *copy = &copier->copies[i];
        copy->copier = copier;
        copy->pinned = &copier->pinned[i];
        copy_clear(copy);
        result = cuda.cuStreamCreateWithPriority(&copy->stream, CU_STREAM_NON_BLOCKING, greatest);
        if (result == CUDA_SUCCESS)
            result = cuda.cuEventCreate(&copy->event, CU_EVENT_DISABLE_TIMING);
    }
    return result;
}

static void free_copies(struct copier *copier)
{
    for (struct copy *copy = copier->copies; copy < copier->copies + copier->count; copy++) {
        if (copy->event)
            cuda.cuEventDestroy_v2(copy->event);
        if (copy->stream)
            cuda.cuStreamDestroy_v2(copy->stream);
        writer_free(&copy->large_runs);
        writer_free(&copy->page_uses);
        writer_free(&copy->counters);
        *copy = (struct copy){0};
    }
    if (copier->pinned)
        cuda.cuMemFreeHost(copier->pinned);
    copier->pinned = NULL;
}

static void announce(struct copier *copier, const struct error *outcome)
{
    pthread_mutex_lock(&copier->lock);
    copier->failure = *outcome;
    for (; !outcome->status && copier->idle_count < copier->count; copier->idle_count++)
        list_append(&copier->idle, &copier->copies[copier->idle_count].in_idle);
    copier->state = outcome->status ? COPIER_FAILED : COPIER_READY;
    pthread_mutex_unlock(&copier->lock);
    futex_wake(&copier->state);
}

/* Returns when the copy next needs a look. */
static int64_t accept(struct copy *copy)
{
    bool is_busy = false;
    if (copy->state == COPY_QUEUED) {
        copy->state = COPY_LAUNCHED;
        is_busy = copy_launch(copy);
        copy->launched = clock_now();
    } else if (copy->state != COPY_LAUNCHED) {
        return NEVER;
    } else if (clock_now() < copy->poll_due) {
        return copy->poll_due;
    } else {
        is_busy = copy_query(copy);
    }
    if (!is_busy) {
        copy_finish(copy);
        return NEVER;
    }
    int64_t now = clock_now();
    return copy->poll_due = now + MAX(copy_pause(now - copy->launched), LEAST_PAUSE);
}

/* Returns at `due`, or when there is news. It does not sleep before `awake_until`. */
static void rest(struct copier *copier, unsigned seen, int64_t due, int64_t awake_until)
{
    struct spin *spin = spin_of_thread();
    spin->idle_since = 0;
    for (int64_t now; copier->news == seen && (now = clock_now()) < due;) {
        if ((due - now < SHORTEST_SLEEP || now < awake_until) && spin_is_allowed(spin, now)) {
            spin_pause(spin, false, now);
            continue;
        }
        copier->is_asleep = true;
        futex_wait(&copier->news, seen, due);
        copier->is_asleep = false;
    }
}

static void serve(struct copier *copier)
{
    for (int64_t awake_until = 0;;) {
        unsigned seen = copier->news;
        bool is_closing = copier->is_closing;
        int64_t due = NEVER;
        for (struct copy *copy = copier->copies; copy < copier->copies + copier->count; copy++) {
            if (copy->state == COPY_QUEUED)
                awake_until = clock_now() + 2 * copier->settings->spin;
            int64_t next = accept(copy);
            due = MIN(due, next);
        }
        if (due == NEVER && is_closing)
            return;
        rest(copier, seen, due, awake_until);
    }
}

static void *run(void *argument)
{
    struct copier *copier = argument;
    prctl(PR_SET_TIMERSLACK, LEAST_PAUSE);
    for (unsigned seen = copier->news; !copier->is_closing; seen = copier->news) {
        struct error outcome = {0};
        CUstreamCaptureMode mode;
        if (copier->state == COPIER_FAILED) {
            rest(copier, seen, NEVER, 0);
            continue;
        }
        if (!gpu_enter(copier->gpu, &mode, &outcome)) {
            if (!cuda_check(make_copies(copier),
                            "make the streams and pinned buffers that `gpu_buffers` asks for",
                            &outcome)) {
                choose_kernel(copier);
                announce(copier, &outcome);
                serve(copier);
            }
            free_copies(copier);
            gpu_leave(mode);
        }
        if (outcome.status)
            announce(copier, &outcome);
    }
    return NULL;
}

void copier_wake(struct copier *copier)
{
    copier->news++;
    if (copier->is_asleep)
        futex_wake(&copier->news);
}

struct copier *copier_open(struct gpu *gpu, const struct settings *settings, struct log *log,
                           struct error *error)
{
    size_t count = (size_t)settings->gpu_buffers;
    struct copier *copier = calloc(1, sizeof *copier + count * sizeof *copier->copies);
    if (!copier) {
        error_no_memory(error);
        return NULL;
    }
    copier->gpu = gpu;
    copier->settings = settings;
    copier->log = log;
    copier->count = count;
    pthread_mutex_init(&copier->lock, NULL);
    list_init(&copier->idle);
    list_init(&copier->line);
    if (!thread_start(&copier->thread, "pyxfer-copier", run, copier, error))
        return copier;
    free(copier);
    return NULL;
}

void copier_close(struct copier *copier)
{
    copier->is_closing = true;
    copier_wake(copier);
    pthread_join(copier->thread, NULL);
    pthread_mutex_destroy(&copier->lock);
    free(copier);
}

pyxfer_status copier_wait_ready(struct copier *copier, struct error *error)
{
    pthread_mutex_lock(&copier->lock);
    if (copier->state == COPIER_FAILED) {
        copier->state = COPIER_PREPARING;
        copier_wake(copier);
    }
    while (copier->state == COPIER_PREPARING) {
        pthread_mutex_unlock(&copier->lock);
        futex_wait(&copier->state, COPIER_PREPARING, NEVER);
        pthread_mutex_lock(&copier->lock);
    }
    *error = copier->failure;
    pthread_mutex_unlock(&copier->lock);
    return error->status;
}

void copier_report(const struct copier *copier, struct json *json)
{
    if (copier->state != COPIER_READY)
        return;
    json_begin_object(json, NULL);
    json_uint(json, "ordinal", copier->gpu->ordinal);
    json_text(json, "copies_by", copier->kernel ? "kernel" : "copy engines");
    json_text(json, "reason",
              copier->kernel ? "it passed its self-test" : copier->no_kernel.message);
    json_end_object(json);
}

#include "memory/cuda/watcher.h"

#include "base/clock.h"
#include "base/process.h"

#include <stdlib.h>
#include <sys/prctl.h>

#define WAIT_ACTION "wait for the stream or event"

/* Polls are apart by a sixteenth of the time waited so far, within these bounds. */
#define LEAST_PAUSE (10 * MICROSECOND)
#define MOST_PAUSE MILLISECOND

/* The watches on one stream end in order, so they form a queue, and only its first is polled. Each
 * poll takes a lock in the driver that the application's launches need too. */
struct watch {
    struct list link;
    struct watch *behind, *last; /* `last` is kept up only in the first */
    const void *queue;           /* names the queue within the context */
    CUcontext context;
    CUevent event;
    int64_t since;
    void (*ready)(void *, const struct error *);
    void *argument;
};

void watcher_init(struct watcher *watcher)
{
    *watcher = (struct watcher){0};
    pthread_mutex_init(&watcher->lock, NULL);
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&watcher->changed, &attributes);
    pthread_condattr_destroy(&attributes);
    list_init(&watcher->fresh);
}

void watcher_close(struct watcher *watcher)
{
    pthread_mutex_lock(&watcher->lock);
    watcher->closing = true;
    pthread_cond_signal(&watcher->changed);
    pthread_mutex_unlock(&watcher->lock);
    if (watcher->started)
        pthread_join(watcher->thread, NULL);
    pthread_cond_destroy(&watcher->changed);
    pthread_mutex_destroy(&watcher->lock);
}

static pyxfer_status status_of(CUresult query, struct error *error)
{
    return query == CUDA_ERROR_NOT_READY ? PYXFER_PENDING : cuda_check(query, WAIT_ACTION, error);
}

/* Returns false while the work is still under way. */
static bool settle(struct watch *watch, bool closing)
{
    struct error error;
    CUstreamCaptureMode mode;
    pyxfer_status status = gpu_enter_context(watch->context, &mode, &error);
    if (!status) {
        status = closing ? error_set(&error, PYXFER_CLOSED, "the engine is closed")
                         : status_of(cuda.cuEventQuery(watch->event), &error);
        if (status != PYXFER_PENDING)
            cuda.cuEventDestroy_v2(watch->event);
        gpu_leave(mode);
    }
    if (status == PYXFER_PENDING)
        return false;
    watch->ready(watch->argument, status ? &error : NULL);
    return true;
}

static void enqueue(struct list *firsts, struct watch *watch)
{
    list_remove(&watch->link);
    LIST_EACH (first, firsts, struct watch, link) {
        if (first->queue == watch->queue && first->context == watch->context) {
            first->last->behind = watch;
            first->last = watch;
            return;
        }
    }
    watch->last = watch;
    list_append(firsts, &watch->link);
}

/* Returns when the youngest watch that is left in the queue began, or 0. */
static int64_t settle_queue(struct watch *first, bool closing)
{
    struct list *location = first->link.next;
    struct watch *last = first->last;
    int64_t youngest = last->since;
    list_remove(&first->link);
    while (first && settle(first, closing)) {
        struct watch *next = first->behind;
        free(first);
        first = next;
    }
    if (!first)
        return 0;
    first->last = last;
    list_append(location, &first->link);
    return youngest;
}

static void *run(void *argument)
{
    struct watcher *watcher = argument;
    prctl(PR_SET_TIMERSLACK, LEAST_PAUSE);
    struct list firsts;
    list_init(&firsts);
    int64_t next_poll = NEVER;
    for (bool closing = false; !closing;) {
        struct timespec until = clock_timespec(next_poll);
        pthread_mutex_lock(&watcher->lock);
        if (list_empty(&watcher->fresh) && !watcher->closing)
            pthread_cond_timedwait(&watcher->changed, &watcher->lock, &until);
        LIST_EACH (watch, &watcher->fresh, struct watch, link)
            enqueue(&firsts, watch);
        closing = watcher->closing;
        pthread_mutex_unlock(&watcher->lock);

        int64_t youngest = 0;
        LIST_EACH (first, &firsts, struct watch, link) {
            int64_t since = settle_queue(first, closing);
            youngest = MAX(youngest, since);
        }
        int64_t now = clock_now(), pause = MIN(MAX((now - youngest) / 16, LEAST_PAUSE), MOST_PAUSE);
        next_poll = youngest ? now + pause : NEVER;
    }
    return NULL;
}

static pyxfer_status hand_over(struct watcher *watcher, struct watch watch, struct error *error)
{
    struct watch *copy = malloc(sizeof *copy);
    if (!copy)
        return error_no_memory(error);
    *copy = watch;
    pthread_mutex_lock(&watcher->lock);
    if (!watcher->started)
        watcher->started = !thread_start(&watcher->thread, "pyxfer-gpu", run, watcher, error);
    bool started = watcher->started;
    if (started) {
        list_append(&watcher->fresh, &copy->link);
        pthread_cond_signal(&watcher->changed);
    }
    pthread_mutex_unlock(&watcher->lock);
    if (started)
        return PYXFER_PENDING;
    free(copy);
    return error->status;
}

/* A stream knows its context. A default stream or an event goes with the transfer's GPU, or else
 * with the caller's, or on a thread that has none with any GPU in use. */
static pyxfer_status enter(struct gpu *gpu, CUstream stream, CUstreamCaptureMode *mode,
                           struct error *error)
{
    CUcontext context = NULL;
    if ((uintptr_t)stream > (uintptr_t)CU_STREAM_PER_THREAD) {
        if (cuda_check(cuda.cuStreamGetCtx(stream, &context), WAIT_ACTION, error))
            return error->status;
    } else if (!gpu) {
        cuda.cuCtxGetCurrent(&context);
    }
    return context ? gpu_enter_context(context, mode, error)
                   : gpu_enter(gpu ? gpu : gpu_in_use(), mode, error);
}

static pyxfer_status query_stream(CUstream stream, struct error *error)
{
    /* Ask first, because any other use of the stream would spoil the capture. */
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    if (cuda_check(cuda.cuStreamIsCapturing(stream, &capture), WAIT_ACTION, error))
        return error->status;
    if (capture != CU_STREAM_CAPTURE_STATUS_NONE)
        return error_set(error, PYXFER_INVALID,
                         "the stream is capturing a CUDA graph, which cannot hold a transfer");
    return status_of(cuda.cuStreamQuery(stream), error);
}

/* The application may record its event again, or destroy it, so ours follows it as it is now. */
static CUresult follow_event(CUevent ours, CUevent theirs)
{
    CUstream stream = NULL;
    /* Not at the copiers' priority, where its wait could sit in a hardware queue of theirs. */
    CUresult result = cuda.cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0);
    if (result != CUDA_SUCCESS)
        return result;
    result = cuda.cuStreamWaitEvent(stream, theirs, 0);
    if (result == CUDA_SUCCESS)
        result = cuda.cuEventRecord(ours, stream);
    cuda.cuStreamDestroy_v2(stream); /* the driver lets its work finish */
    return result;
}

static pyxfer_status start_watch(struct watcher *watcher, struct watch watch, bool is_event,
                                 void *handle, struct error *error)
{
    cuda.cuCtxGetCurrent(&watch.context);
    if (cuda_check(cuda.cuEventCreate(&watch.event, CU_EVENT_DISABLE_TIMING), WAIT_ACTION, error))
        return error->status;
    /* Each thread's own default stream has the same handle. */
    watch.queue = is_event || handle == CU_STREAM_PER_THREAD ? (void *)watch.event : handle;
    CUresult result =
        is_event ? follow_event(watch.event, handle) : cuda.cuEventRecord(watch.event, handle);
    pyxfer_status status = cuda_check(result, WAIT_ACTION, error);
    if (!status)
        status = hand_over(watcher, watch, error);
    if (status != PYXFER_PENDING)
        cuda.cuEventDestroy_v2(watch.event);
    return status;
}

pyxfer_status watcher_add(struct watcher *watcher, struct gpu *gpu, bool is_event, void *handle,
                          void (*ready)(void *, const struct error *), void *argument,
                          struct error *error)
{
    CUstreamCaptureMode mode = 0;
    if (enter(gpu, is_event ? NULL : handle, &mode, error))
        return error->status;
    pyxfer_status status =
        is_event ? status_of(cuda.cuEventQuery(handle), error) : query_stream(handle, error);
    if (status == PYXFER_PENDING) {
        struct watch watch = {.since = clock_now(), .ready = ready, .argument = argument};
        status = start_watch(watcher, watch, is_event, handle, error);
    }
    gpu_leave(mode);
    return status;
}

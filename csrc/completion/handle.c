#include "completion/handle.h"

#include "base/spin.h"
#include "loop/loop.h"

#include <stdlib.h>

/* One thread's interest in one handle. */
struct waiter {
    struct list node;
    atomic_uint *is_woken;
};

void handle_init(struct pyxfer_transfer *handle, struct domain *domain,
                 struct completion_queue *queue, double timeout)
{
    domain_hold(domain);
    handle->domain = domain;
    handle->queue = queue;
    atomic_init(&handle->status, PYXFER_PENDING);
    atomic_init(&handle->references, 1);
    handle->submitted = clock_now();
    handle->deadline = timeout > 0 ? clock_after(handle->submitted, timeout)
                                   : handle->submitted + domain->loop->settings->timeout;
    list_init(&handle->in_queue);
    list_init(&handle->waiters);
}

void handle_release(struct pyxfer_transfer *handle)
{
    if (--handle->references)
        return;
    domain_release(handle->domain);
    free(handle);
}

bool handle_decide(struct pyxfer_transfer *handle, const struct error *why)
{
    if (handle_is_completing(handle))
        return false;
    if (why)
        handle->error = *why;
    use_count_close(&handle->users);
    return true;
}

/* These three need the queue's lock. */
static void update_fd(struct completion_queue *queue)
{
    ready_fd_set(&queue->ready, !list_empty(&queue->handles) || queue->is_closed);
}

static void enqueue_if_complete(struct pyxfer_transfer *handle)
{
    if (handle->is_watched && handle->status != PYXFER_PENDING && list_empty(&handle->in_queue)) {
        list_append(&handle->queue->handles, &handle->in_queue);
        update_fd(handle->queue);
    }
}

static void dequeue(struct pyxfer_transfer *handle)
{
    handle->is_watched = false;
    list_remove(&handle->in_queue);
    update_fd(handle->queue);
}

void handle_complete(struct pyxfer_transfer *handle)
{
    timer_cancel(handle->domain, &handle->timer);
    handle->completed = clock_now();
    /* Set first and look second, as waiters do the reverse: one of us sees the other. */
    handle->status = handle->error.status;
    if (handle->has_sleeper)
        domain_wake_futex(handle->domain, &handle->status);
    if (handle->has_watcher) {
        pthread_mutex_lock(&handle->queue->lock);
        enqueue_if_complete(handle);
        LIST_EACH (waiter, &handle->waiters, struct waiter, node)
            if (!atomic_exchange(waiter->is_woken, true))
                domain_wake_futex(handle->domain, waiter->is_woken);
        pthread_mutex_unlock(&handle->queue->lock);
    }
    handle_release(handle);
}

pyxfer_status handle_sleep(struct pyxfer_transfer *handle, int64_t deadline)
{
    while (handle->status == PYXFER_PENDING && clock_now() < deadline) {
        handle->has_sleeper = true;
        futex_wait(&handle->status, PYXFER_PENDING, deadline);
    }
    return handle->status;
}

pyxfer_status handle_wait(struct pyxfer_transfer *handle, int64_t deadline)
{
    struct spin *spin = spin_of_thread();
    int64_t now = clock_now(), until = MIN(now + handle->domain->loop->settings->spin, deadline);
    spin->shares_core = true; /* another thread does the work, and may need this core for it */
    for (; handle->status == PYXFER_PENDING && now < until && spin_is_allowed(spin, now);
         now = clock_now())
        spin_pause(spin, false, now);
    spin->idle_since = 0;
    return handle_sleep(handle, deadline);
}

static bool find_complete(struct pyxfer_transfer *const *handles, size_t count, size_t *index)
{
    for (size_t i = 0; i < count; i++)
        if (handles[i]->status != PYXFER_PENDING) {
            *index = i;
            return true;
        }
    return false;
}

pyxfer_status handles_wait_any(struct pyxfer_transfer *const *handles, size_t count,
                               int64_t deadline, size_t *index, struct error *error)
{
    if (find_complete(handles, count, index))
        return PYXFER_OK;
    if (clock_now() >= deadline)
        return PYXFER_PENDING;
    struct waiter *waiters = calloc(count, sizeof *waiters);
    if (!waiters)
        return error_no_memory(error);
    struct completion_queue *queue = handles[0]->queue;
    atomic_uint is_woken = false;
    pthread_mutex_lock(&queue->lock);
    for (size_t i = 0; i < count; i++) {
        waiters[i].is_woken = &is_woken;
        list_append(&handles[i]->waiters, &waiters[i].node);
        handles[i]->has_watcher = true;
    }
    pthread_mutex_unlock(&queue->lock);
    bool found = false;
    while (!(found = find_complete(handles, count, index)) && clock_now() < deadline)
        futex_wait(&is_woken, false, deadline);
    pthread_mutex_lock(&queue->lock);
    for (size_t i = 0; i < count; i++)
        list_remove(&waiters[i].node);
    pthread_mutex_unlock(&queue->lock);
    free(waiters);
    return found ? PYXFER_OK : PYXFER_PENDING;
}

pyxfer_status handle_watch(struct pyxfer_transfer *handle, uint64_t tag, struct error *error)
{
    pthread_mutex_lock(&handle->queue->lock);
    bool was_watched = handle->is_watched;
    if (!was_watched) {
        handle->has_watcher = handle->is_watched = true;
        handle->tag = tag;
        enqueue_if_complete(handle);
    }
    pthread_mutex_unlock(&handle->queue->lock);
    return was_watched ? error_set(error, PYXFER_EXISTS, "the transfer is being watched already")
                       : PYXFER_OK;
}

void handle_unwatch(struct pyxfer_transfer *handle)
{
    if (!handle->has_watcher)
        return;
    pthread_mutex_lock(&handle->queue->lock);
    dequeue(handle);
    pthread_mutex_unlock(&handle->queue->lock);
}

void completions_init(struct completion_queue *queue)
{
    *queue = (struct completion_queue){.lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP};
    list_init(&queue->handles);
}

void completions_close(struct completion_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    queue->is_closed = true;
    update_fd(queue);
    pthread_mutex_unlock(&queue->lock);
}

pyxfer_status completions_take(struct completion_queue *queue, uint64_t *tag, struct error *error)
{
    pthread_mutex_lock(&queue->lock);
    struct pyxfer_transfer *handle = LIST_FRONT(&queue->handles, struct pyxfer_transfer, in_queue);
    if (handle) {
        *tag = handle->tag;
        dequeue(handle);
    }
    pyxfer_status status = handle             ? PYXFER_OK
                           : queue->is_closed ? error_engine_closed(error)
                                              : PYXFER_PENDING;
    pthread_mutex_unlock(&queue->lock);
    return status;
}

pyxfer_status completions_fd(struct completion_queue *queue, int *fd, struct error *error)
{
    pthread_mutex_lock(&queue->lock);
    pyxfer_status status = ready_fd_get(&queue->ready, fd, error);
    pthread_mutex_unlock(&queue->lock);
    return status;
}

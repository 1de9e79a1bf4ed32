#include "loop/loop.h"

#include "base/process.h"
#include "loop/worker.h"

#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

void loop_init(struct loop *loop, const struct settings *settings)
{
    *loop = (struct loop){.settings = settings,
                          .lock = PTHREAD_MUTEX_INITIALIZER,
                          .timer_fd = -1,
                          .timer_due = NEVER};
}

/* An event points at its task, or else at the descriptor itself. */
static bool watch(const struct worker *worker, int *fd)
{
    return *fd >= 0 && !epoll_ctl(worker->epoll_fd, EPOLL_CTL_ADD, *fd,
                                  &(struct epoll_event){.events = EPOLLIN, .data.ptr = fd});
}

static bool open_descriptors(struct loop *loop)
{
    for (unsigned i = 0; i < loop->thread_count; i++) {
        struct worker *worker = &loop->threads[i];
        if ((worker->epoll_fd = epoll_create1(EPOLL_CLOEXEC)) < 0)
            return false;
        worker->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
        if (!watch(worker, &worker->wake_fd))
            return false;
    }
    loop->timer_fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    return watch(loop->threads, &loop->timer_fd);
}

pyxfer_status loop_start(struct loop *loop, unsigned worker_count, struct error *error)
{
    loop->worker_count = worker_count;
    loop->thread_count = worker_count + 2;
    loop->threads = aligned_alloc(CACHE_LINE, loop->thread_count * sizeof *loop->threads);
    if (!loop->threads)
        return error_no_memory(error);
    for (unsigned i = 0; i < loop->thread_count; i++) {
        struct worker *worker = &loop->threads[i];
        *worker = (struct worker){.loop = loop,
                                  .epoll_fd = -1,
                                  .wake_fd = -1,
                                  .inbox_lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP,
                                  .numa_node = -1};
        list_init(&worker->active);
        list_init(&worker->inbox);
    }
    if (!open_descriptors(loop))
        return error_from_errno(error, "cannot make the workers' descriptors");
    for (unsigned i = 0; i < loop->thread_count; i++) {
        struct worker *worker = &loop->threads[i];
        const char *name = i ? "pyxfer-worker" : "pyxfer-control";
        if (thread_start(&worker->thread, name, worker_run, worker, error))
            return error->status;
        worker->is_running = true;
    }
    return PYXFER_OK;
}

void loop_stop(struct loop *loop)
{
    for (unsigned i = 0; loop->threads && i < loop->thread_count; i++) {
        struct worker *worker = &loop->threads[i];
        worker->is_stopping = true;
        worker_wake(worker);
        if (worker->is_running)
            pthread_join(worker->thread, NULL);
        if (worker->epoll_fd >= 0)
            close(worker->epoll_fd);
    }
    pthread_mutex_lock(&loop->lock);
    if (loop->timer_fd >= 0)
        close(loop->timer_fd);
    loop->timer_fd = -1;
    pthread_mutex_unlock(&loop->lock);
}

/* The eventfds outlast the threads, as a late domain_unlock() may still write to one. */
void loop_free(struct loop *loop)
{
    for (unsigned i = 0; loop->threads && i < loop->thread_count; i++)
        if (loop->threads[i].wake_fd >= 0)
            close(loop->threads[i].wake_fd);
    free(loop->threads);
}

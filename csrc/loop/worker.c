#include "loop/worker.h"

#include "base/spin.h"
#include "loop/timer.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>

/* However busy it is, a worker looks at its sleeping tasks this often. */
#define EPOLL_INTERVAL (80 * MICROSECOND)
/* The kernel's default would add 50 microseconds to each pause. */
#define TIMER_SLACK (5 * MICROSECOND)

void worker_wake(struct worker *worker)
{
    if (atomic_exchange(&worker->is_asleep, false))
        eventfd_write(worker->wake_fd, 1);
}

void worker_post(struct task *task)
{
    struct worker *worker = task->worker;
    pthread_mutex_lock(&worker->inbox_lock);
    list_append(&worker->inbox, &task->node);
    task->is_in_inbox = true;
    worker->has_mail = true;
    pthread_mutex_unlock(&worker->inbox_lock);
    worker_wake(worker);
}

bool worker_take_back(struct task *task)
{
    struct worker *worker = task->worker;
    if (!worker->has_mail)
        return false;
    pthread_mutex_lock(&worker->inbox_lock);
    bool was_in_inbox = task->is_in_inbox;
    if (was_in_inbox)
        list_remove(&task->node);
    task->is_in_inbox = false;
    pthread_mutex_unlock(&worker->inbox_lock);
    return was_in_inbox;
}

static void take_mail(struct worker *worker)
{
    pthread_mutex_lock(&worker->inbox_lock);
    worker->has_mail = false;
    LIST_EACH (task, &worker->inbox, struct task, node) {
        list_move(&worker->active, &task->node);
        task->is_in_inbox = false;
    }
    pthread_mutex_unlock(&worker->inbox_lock);
}

static void move_home(struct worker *worker, struct task *task)
{
    task_unwatch(task);
    task->worker = &worker->loop->threads[task->home];
    task->is_moving = false;
    task->is_placed = true;
    worker_post(task);
}

static void put_to_sleep(struct worker *worker, struct task *task)
{
    int64_t poll_due = 0;
    if (!task_park(task, &poll_due))
        list_append(worker->active.next, &task->node);
    else if (poll_due)
        heap_put(&worker->paused, &task->in_paused, poll_due);
}

static void close_task(struct worker *worker, struct task *task)
{
    task_unwatch(task);
    if (task->ops->close(task))
        return;
    heap_put(&worker->paused, &task->in_paused, task->poll_due);
    task->state &= ~(unsigned)TASK_OWNED;
}

/* Steps each task once, and returns whether any had work. */
static bool step_tasks(struct worker *worker, bool may_poll, int64_t now)
{
    bool any = false;
    LIST_EACH (task, &worker->active, struct task, node) {
        heap_remove(&worker->paused, &task->in_paused);
        task->poll_due = 0;
        bool progress = !task_is(task, TASK_CLOSING) && task_step(task);
        any |= progress;
        int64_t began = now;
        now = progress ? clock_now() : now;
        bool stays = (task_keeps_polling(task, began, now) && may_poll) || progress;
        if (task_is(task, TASK_CLOSING)) {
            list_remove(&task->node);
            close_task(worker, task);
        } else if (task->is_moving) {
            list_remove(&task->node);
            move_home(worker, task);
        } else if (task->expects_nothing || !stays || (task->poll_due && !progress)) {
            list_remove(&task->node);
            put_to_sleep(worker, task);
        }
    }
    return any;
}

static void resume_paused(struct worker *worker, int64_t now)
{
    for (struct heap_node *least; (least = worker->paused.least) && least->key <= now;) {
        struct task *task = CONTAINER_OF(least, struct task, in_paused);
        heap_remove(&worker->paused, least);
        if (task_signal(task, 0))
            list_append(&worker->active, &task->node);
    }
}

static void handle_event(struct worker *worker, void *source)
{
    eventfd_t count = 0;
    if (source == &worker->wake_fd) {
        eventfd_read(worker->wake_fd, &count);
    } else if (source == &worker->loop->timer_fd) {
        eventfd_read(worker->loop->timer_fd, &count);
        timers_run(worker->loop);
    } else if (task_signal(source, TASK_READABLE)) {
        list_append(&worker->active, &((struct task *)source)->node);
    }
}

static void poll_events(struct worker *worker, int64_t now)
{
    bool sleeps = list_empty(&worker->active);
    worker->is_asleep = sleeps;
    sleeps = sleeps && !worker->has_mail && !worker->is_stopping;
    if (sleeps && worker->paused.least) {
        /* epoll_wait() counts in milliseconds. */
        struct timespec pause = clock_timespec(MAX(worker->paused.least->key - now, 0));
        ppoll(&(struct pollfd){.fd = worker->epoll_fd, .events = POLLIN}, 1, &pause, NULL);
        sleeps = false;
    }
    struct epoll_event events[64];
    int count = epoll_wait(worker->epoll_fd, events, LENGTH(events), sleeps ? -1 : 0);
    worker->is_asleep = false;
    for (int i = 0; i < count; i++)
        handle_event(worker, events[i].data.ptr);
}

void *worker_run(void *argument)
{
    struct worker *worker = argument;
    prctl(PR_SET_TIMERSLACK, TIMER_SLACK);
    struct spin *spin = spin_of_thread();
    bool progress = false;
    for (int64_t last_poll = 0; !worker->is_stopping;) {
        int64_t now = clock_now();
        if (list_empty(&worker->active) || spin_pause(spin, progress, now) ||
            now - last_poll > EPOLL_INTERVAL) {
            poll_events(worker, now);
            last_poll = now = clock_now();
        }
        resume_paused(worker, now);
        if (worker->has_mail)
            take_mail(worker);
        progress = step_tasks(worker, spin_is_allowed(spin, now), now);
    }
    return NULL;
}

/* One of the loop's threads. It polls while there is work, briefly after, and then sleeps. */
#pragma once

#include "loop/task.h"

struct worker {
    _Alignas(CACHE_LINE) struct loop *loop;
    pthread_t thread;
    bool is_running;
    int epoll_fd, wake_fd;
    atomic_bool has_mail, is_asleep, is_stopping;
    atomic_uint task_count;
    int numa_node; /* under the loop's lock: that it is pinned to, or -1 */

    pthread_mutex_t inbox_lock; /* a leaf */
    struct list inbox;

    /* The thread's own: the tasks that it steps, and those that sleep until their `poll_due`. */
    struct list active;
    struct heap paused;
};

/* All unlocked. */
void *worker_run(void *argument);
void worker_wake(struct worker *worker);
/* Passes a task from its owner to its worker. */
void worker_post(struct task *task);
/* Takes it back, unless the worker has begun. */
bool worker_take_back(struct task *task);

bool task_step(struct task *task); /* for its owner */
/* Leaves a task with no owner, unless it has work after all. It must be on no list. Only its
 * worker can see to a `poll_due`, and so passes somewhere to put it. */
bool task_park(struct task *task, int64_t *poll_due);
/* Whether more is likely to come before a sleeping thread could be woken for it. */
bool task_keeps_polling(struct task *task, int64_t step_began, int64_t now);
/* Sets `state`. Returns true if that has made this thread the owner. */
static inline bool task_signal(struct task *task, enum task_state state)
{
    return !(atomic_fetch_or(&task->state, state | TASK_OWNED) & TASK_OWNED);
}

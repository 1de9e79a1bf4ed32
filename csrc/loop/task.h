/* A task is work on one descriptor that never blocks, such as a rail or a listener.
 *
 * One thread at a time owns a task and steps it, without the lock: its worker, or a caller who is
 * waiting anyway. Others queue work under the lock and wake it. Only its worker closes it.
 */
#pragma once

#include "base/clock.h"
#include "loop/domain.h"
#include "loop/loop.h"

enum task_state {
    TASK_OWNED = 1,    /* a thread has it, or it is on its way to one */
    TASK_WOKEN = 2,    /* there is work under the lock */
    TASK_READABLE = 4, /* epoll has seen its descriptor */
    TASK_CLOSING = 8,
    TASK_POKED = 16, /* since its last step began */
};

enum task_sleep {
    TASK_STAYS_AWAKE,
    TASK_SLEEPS,
    TASK_SLEEPS_BLOCKED, /* even if it is woken: it could not take more work now */
};

enum thread_kind { CONTROL_THREAD, WORKER_THREAD, SMALL_TRANSFER_THREAD };

struct task;

/* All unlocked, and called by the owner. */
struct task_ops {
    /* Does some of the work that is ready. Returns whether there was any. */
    bool (*step)(struct task *task);
    /* Nobody will step it for a while, so it should see to task_watch(). */
    enum task_sleep (*sleep)(struct task *task);
    /* Frees it, by way of task_finish(). After false it is called again at `poll_due`. */
    bool (*close)(struct task *task);
};

struct task {
    const struct task_ops *ops;
    struct domain *domain;
    atomic_uint state;
    atomic_bool is_placed;       /* on its worker for good, so that callers may borrow it */
    atomic_bool expects_nothing; /* so it sleeps at once, and the next caller finds it free */
    unsigned home;               /* under the lock: the index of its worker, or of its next one */
    bool is_in_inbox;            /* under that worker's inbox lock */
    struct heap_node in_paused;  /* that worker's own */

    /* The owner's. */
    struct worker *worker;
    struct list node;
    bool is_moving;
    bool has_worked;   /* set by a step after which more is likely to come */
    bool needs_muting; /* its descriptor becomes readable even while it is polled */
    /* A reply comes sooner than a sleeping thread could be woken for it, as on shared memory. */
    bool replies_quickly;
    int64_t poll_until;
    int64_t poll_due; /* a step sets it to be stepped again by then, with no event; else 0 */
    int watched_fd;   /* or -1 */
    uint32_t watched_events;
};

/* Gives a zeroed task a worker or else the control thread, and wakes it. */
void task_start(struct task *task, const struct task_ops *ops, struct domain *domain,
                bool on_worker);
/* For its owner: moves it after this step to the thread that suits it. `siblings` counts, for each
 * worker, the tasks that it should not share a thread with. `numa_node` may be -1. */
void task_place(struct task *task, enum thread_kind kind, int numa_node, const unsigned *siblings);
void task_wake(struct task *task);
void task_close(struct task *task);
/* Unlocked, from any thread that keeps the task from closing: has it stepped once more. */
void task_poke(struct task *task);

static inline bool task_is(const struct task *task, enum task_state state)
{
    return task->state & state;
}

/* For its owner. Returns whether it was set. */
static inline bool task_clear(struct task *task, enum task_state state)
{
    return task_is(task, state) && atomic_fetch_and(&task->state, ~(unsigned)state) & state;
}

static inline void task_poll_by(struct task *task, int64_t due)
{
    task->poll_due = task->poll_due ? MIN(task->poll_due, due) : due;
}

/* Unlocked, for its owner. task_watch() sets errno on failure. */
bool task_watch(struct task *task, int fd, uint32_t events);
void task_unwatch(struct task *task);
void task_finish(struct task *task);

/* A caller who steps a task saves two wake-ups. These make it the owner, if no thread has begun:
 * of the first task that was woken since the lock was taken, or of a given one. `only_quick`
 * passes over those without `replies_quickly`. */
struct task *task_borrow_woken(struct domain *domain, bool only_quick);
bool task_borrow(struct task *task);
/* Unlocked. Steps a borrowed task while `*status` is PENDING, until it falls idle or the deadline
 * passes, and then gives it back. */
void task_progress(struct task *task, const atomic_uint *status, int64_t deadline);

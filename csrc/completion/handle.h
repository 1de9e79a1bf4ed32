/* What transfers and arrivals share: a status that is set once, and ways to wait for it. */
#pragma once

#include "base/ready_fd.h"
#include "base/use_count.h"
#include "loop/timer.h"

/* An engine's watched handles that have completed. */
struct completion_queue {
    pthread_mutex_t lock; /* a leaf. It also guards each handle's watchers */
    struct list handles;
    struct ready_fd ready;
    bool is_closed;
};

struct pyxfer_transfer {
    struct domain *domain; /* held */
    struct completion_queue *queue;
    atomic_uint status; /* PENDING until it is complete; a futex */
    atomic_uint references;
    atomic_bool has_sleeper, has_watcher;
    bool is_arrival;
    struct use_count users; /* closed once it is completing, which is when `error` is decided */
    int64_t submitted, deadline, completed;
    struct timer timer; /* cancelled when it completes */

    /* Under the queue's lock. */
    bool is_watched;
    uint64_t tag;
    struct list in_queue;
    struct list waiters; /* of handles_wait_any() */

    struct error error;
};

/* Unlocked. The handle is zeroed, and is the first member of a block from malloc(). `timeout` is 0
 * for the setting of that name. */
void handle_init(struct pyxfer_transfer *handle, struct domain *domain,
                 struct completion_queue *queue, double timeout);
void handle_release(struct pyxfer_transfer *handle);

static inline bool handle_is_completing(const struct pyxfer_transfer *handle)
{
    return use_count_is_closed(&handle->users);
}

/* Decides the outcome, which NULL makes a success. Returns false if it was decided before. */
bool handle_decide(struct pyxfer_transfer *handle, const struct error *why);
/* Publishes the outcome, and drops the engine's reference. */
void handle_complete(struct pyxfer_transfer *handle);

/* The rest is unlocked. The waits give PENDING at the deadline. handle_sleep() never polls. */
pyxfer_status handle_wait(struct pyxfer_transfer *handle, int64_t deadline);
pyxfer_status handle_sleep(struct pyxfer_transfer *handle, int64_t deadline);
pyxfer_status handles_wait_any(struct pyxfer_transfer *const *handles, size_t count,
                               int64_t deadline, size_t *index, struct error *error);

pyxfer_status handle_watch(struct pyxfer_transfer *handle, uint64_t tag, struct error *error);
void handle_unwatch(struct pyxfer_transfer *handle);

void completions_init(struct completion_queue *queue);
void completions_close(struct completion_queue *queue); /* once every handle is complete */
pyxfer_status completions_take(struct completion_queue *queue, uint64_t *tag, struct error *error);
pyxfer_status completions_fd(struct completion_queue *queue, int *fd, struct error *error);

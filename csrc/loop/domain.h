/* A lock, with the timers and the tasks that run under it. Each peer is one domain, and the
 * target is another. No thread holds two domains, and none is held over a copy or a wait.
 *
 * Above this layer, a function is called with its domain locked unless it says "unlocked".
 */
#pragma once

#include "base/heap.h"
#include "base/list.h"

#include <pthread.h>
#include <stdatomic.h>

struct domain {
    pthread_mutex_t mutex;
    struct loop *loop;
    atomic_uint references;
    void (*destroy)(struct domain *domain);

    /* Wake-ups wait for the unlock, lest the woken thread preempt the lock's holder. */
    struct list woken_tasks;
    atomic_uint *woken_futexes[8];
    size_t woken_futex_count;

    atomic_uint broadcasts; /* the futex of domain_wait() */
    bool has_waiters;

    struct heap timers;
    int64_t timers_due;       /* as the loop was last told */
    struct heap_node in_loop; /* under the loop's lock */
};

/* Unlocked. It starts with one reference, and the last one calls `destroy` unless that is NULL. */
void domain_init(struct domain *domain, struct loop *loop, void (*destroy)(struct domain *));
/* Locked or not, but whoever holds the lock must keep a reference. */
void domain_release(struct domain *domain);
/* For lists that hold no reference: false if the domain is being destroyed. */
bool domain_try_hold(struct domain *domain);

static inline void domain_hold(struct domain *domain)
{
    domain->references++;
}

static inline void domain_lock(struct domain *domain)
{
    pthread_mutex_lock(&domain->mutex);
}

void domain_unlock(struct domain *domain);
void domain_wake_futex(struct domain *domain, atomic_uint *word);

/* Lets go of the lock until the next domain_broadcast(), or the deadline. May return early. */
void domain_wait(struct domain *domain, int64_t deadline);
void domain_broadcast(struct domain *domain);

/* An in-use count with a closed bit, for memory that can be revoked. Whatever touches the memory
 * holds a count meanwhile, so once it is closed and at zero (quiesced), nothing touches it again.
 */
#pragma once

#include "base/futex.h"

#include <stdbool.h>

#define USE_COUNT_CLOSED 0x80000000U

/* Zero it to start. */
struct use_count {
    atomic_uint state; /* USE_COUNT_CLOSED, plus the users */
    /* Called by the last user of a closed count. If NULL, use_count_wait() is woken instead. */
    void (*quiesced)(struct use_count *count);
};

static inline bool use_count_acquire(struct use_count *count)
{
    unsigned state = count->state;
    while (!(state & USE_COUNT_CLOSED))
        if (atomic_compare_exchange_weak(&count->state, &state, state + 1))
            return true;
    return false;
}

/* For a user who holds the lock that `quiesced` takes. If this is true, do what that would. */
static inline bool use_count_release_locked(struct use_count *count)
{
    return --count->state == USE_COUNT_CLOSED;
}

static inline void use_count_release(struct use_count *count)
{
    void (*quiesced)(struct use_count *) = count->quiesced;
    if (!use_count_release_locked(count))
        return;
    if (quiesced)
        quiesced(count);
    else
        futex_wake(&count->state);
}

static inline void use_counts_release(struct use_count *const *counts, size_t count)
{
    for (size_t i = 0; i < count; i++)
        use_count_release(counts[i]);
}

/* All or none. */
static inline bool use_counts_acquire(struct use_count *const *counts, size_t count)
{
    size_t held = 0;
    while (held < count && use_count_acquire(counts[held]))
        held++;
    if (held < count)
        use_counts_release(counts, held);
    return held == count;
}

static inline void use_count_close(struct use_count *count)
{
    count->state |= USE_COUNT_CLOSED;
}

static inline bool use_count_is_closed(const struct use_count *count)
{
    return count->state & USE_COUNT_CLOSED;
}

static inline bool use_count_is_quiesced(const struct use_count *count)
{
    return count->state == USE_COUNT_CLOSED;
}

/* Waits until a closed count has quiesced. */
static inline void use_count_wait(struct use_count *count)
{
    for (unsigned state; (state = count->state) != USE_COUNT_CLOSED;)
        futex_wait(&count->state, state, NEVER);
}

/* Polling politely. Yielding costs more than a poll, so it is rare while the thread has its core
 * to itself. But if the last yield ran another thread, that may be the one we are waiting for. */
#pragma once

#include "base/clock.h"

#include <sched.h>
#include <stdbool.h>

#define SPIN_SPELL (30 * MICROSECOND)
#define SPIN_SWITCH_TIME (2 * MICROSECOND)

/* Zero it to start. */
struct spin {
    int64_t idle_since; /* 0 while there is progress */
    bool is_crowded;
};

/* Call it after each poll. Returns whether it has yielded. */
static inline bool spin_pause(struct spin *spin, bool progress, int64_t now)
{
    if (progress || !spin->idle_since)
        spin->idle_since = progress ? 0 : now;
    if (progress || (!spin->is_crowded && now - spin->idle_since < SPIN_SPELL))
        return false;
    sched_yield();
    spin->idle_since = clock_now();
    spin->is_crowded = spin->idle_since - now > SPIN_SWITCH_TIME;
    return true;
}

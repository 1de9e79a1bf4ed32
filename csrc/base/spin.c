#include "base/spin.h"

#include "base/util.h"

#include <sched.h>

/* Yielding costs more than a poll, so it is rare while the thread has its core to itself. */
#define YIELD_INTERVAL (30 * MICROSECOND)
#define SWITCH_TIME (2 * MICROSECOND)
/* A yield that takes this long gave the core to a thread that never sleeps. Against such a one a
 * thread that polls waits whole time slices, and a thread that sleeps is woken at once. */
#define TIME_SLICE (500 * MICROSECOND)
#define LONGEST_REST SECOND

struct spin *spin_of_thread(void)
{
    static _Thread_local struct spin spin;
    return &spin;
}

/* Briefly at first, in case it was a passing task. Finding out again costs a time slice. */
static void rest(struct spin *spin, int64_t began, int64_t now)
{
    bool recurs = began - spin->rest_until < MAX(spin->rest_length, 20 * MILLISECOND);
    spin->rest_length = MIN(recurs ? 4 * spin->rest_length : 2 * (now - began), LONGEST_REST);
    spin->rest_until = now + spin->rest_length;
}

bool spin_pause(struct spin *spin, bool progress, int64_t now)
{
    if (progress || !spin->idle_since)
        spin->idle_since = progress ? 0 : now;
    if (progress || !spin_is_allowed(spin, now) ||
        (!spin->shares_core && now - spin->idle_since < YIELD_INTERVAL))
        return false;
    sched_yield();
    spin->idle_since = clock_now();
    spin->shares_core = spin->idle_since - now > SWITCH_TIME;
    if (spin->idle_since - now > TIME_SLICE)
        rest(spin, now, spin->idle_since);
    return true;
}

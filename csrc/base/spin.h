/* Polling, for as long as that costs nobody else their core. Each thread learns this for itself. */
#pragma once

#include "base/clock.h"

#include <stdbool.h>

/* Zero it to start. */
struct spin {
    int64_t idle_since; /* 0 while there is progress */
    bool shares_core;   /* the last yield ran another thread, perhaps the one that we wait for */
    int64_t rest_until, rest_length;
};

struct spin *spin_of_thread(void);

static inline bool spin_is_allowed(const struct spin *spin, int64_t now)
{
    return now >= spin->rest_until;
}

/* Call it after each poll. Returns whether it has yielded. */
bool spin_pause(struct spin *spin, bool progress, int64_t now);

/* An engine's budget for probes that need a queue pair. Without it a thousand peers would queue
 * minutes of work for a NIC's firmware, and every probe would look dead. It needs no lock. */
#pragma once

#include "base/clock.h"

#include <stdatomic.h>

#define MAX_PROBES 64
/* Those of peers that have had trouble leave the rest to the first tries of others. */
#define MAX_DOUBTFUL_PROBES 32

struct probe_budget {
    atomic_uint probes, waiting_sessions;
};

static inline bool probe_budget_take(struct probe_budget *budget, bool is_doubtful)
{
    for (unsigned probes = budget->probes;
         probes < (is_doubtful ? MAX_DOUBTFUL_PROBES : MAX_PROBES);)
        if (atomic_compare_exchange_weak(&budget->probes, &probes, probes + 1))
            return true;
    return false;
}

/* When a session that got none asks again. Together they ask at a steady rate, however many. */
static inline int64_t probe_budget_pause(const struct probe_budget *budget)
{
    return (4 + (int64_t)budget->waiting_sessions) * MILLISECOND / 2;
}

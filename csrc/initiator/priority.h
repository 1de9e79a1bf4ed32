/* Which priorities have work in flight, to any peer. Peers share this host's links, so a lower
 * priority holds back for a higher one across the engine.
 *
 * A link's rate is shared in proportion to the bytes in flight. So holding back means keeping few
 * in flight, which starves nobody, and wastes little of a link that is not shared after all.
 */
#pragma once

#include "base/clock.h"

#include <stdatomic.h>
#include <stdbool.h>

enum priority { PRIORITY_HIGH, PRIORITY_NORMAL, PRIORITY_LOW, PRIORITIES };

/* Zero it to start. It needs no lock. */
struct priorities {
    _Atomic int64_t busy_until[PRIORITIES];
    atomic_uint busy_rails[PRIORITIES]; /* those with large slices in flight */
};

/* Work of this priority is moving, and its next answer is due in about `latency`. So a peer that
 * has stopped answering holds nothing back. */
void priority_note_progress(struct priorities *priorities, enum priority priority, int64_t latency,
                            int64_t now);
/* By how much a rail's window is to be divided for this priority: 1 unless it must hold back. */
unsigned priority_divisor(const struct priorities *priorities, enum priority priority, int64_t now);
/* A window holds what its rail can send in this time, which is as long as a more urgent transfer
 * then waits. */
int64_t priority_queue_time(const struct priorities *priorities, enum priority priority,
                            int64_t now);

/* Whether a device's large direct I/O goes through a huge page. Ordinary memory reaches a device as
 * one segment for each scattered page. Some, virtual disks above all, pay more for those than a
 * copy costs, and others nothing. So the two ways are timed now and then, on the user's own calls.
 */
#pragma once

#include "base/util.h"

#define LEAST_DETOUR_BYTES (64 * KIB) /* of one call */
#define MAX_DETOURS 64

/* For one device and direction. */
struct detour {
    uint64_t device;
    bool writes;
    unsigned trials;
    double best_straight, best_staged; /* rates in these trials */
    uint64_t bytes;                    /* since they ended */
    unsigned users;                    /* the caller counts them: one on trial must be alone */
};

/* Zero it to start. */
struct detours {
    struct detour all[MAX_DETOURS];
    unsigned count;
};

/* NULL if there are too many devices, and then the way is straight. */
struct detour *detour_find(struct detours *detours, uint64_t device, bool writes);
bool detour_is_on_trial(const struct detour *detour);
bool detour_is_taken(const struct detour *detour);
/* After calls that have succeeded. */
void detour_note_trial(struct detour *detour, bool was_staged, uint64_t bytes, int64_t time);
void detour_note_use(struct detour *detour, uint64_t bytes);

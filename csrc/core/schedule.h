/* Cutting transfers into slices, and dealing each to the rail that has the least to do. */
#pragma once

#include "core/transfer.h"

struct slice {
    struct list node;
    struct transfer *transfer; /* held while the slice is out with a rail */
    struct extent extent;
    size_t pieces;
    int64_t dealt;
    uint64_t expires; /* see schedule_begin() */
    uint64_t rail_id;
    unsigned attempts;
    bool needs_flush;
};

void schedule_add(struct transfer *transfer);
/* Takes back all that no rail has begun, of a transfer that has failed. */
void schedule_remove(struct transfer *transfer);
/* Deals whatever there is room for. */
void schedule(struct session *session);

/* The rail is about to send it. A write is stamped with the earliest moment at which we might give
 * it up, after which the target drops it: so it cannot land late, when a frozen target thaws. */
void schedule_begin(struct rail *rail, struct slice *slice);
/* The target has answered. `failure` is NULL if the bytes have arrived. */
void schedule_complete(struct rail *rail, struct slice *slice, const struct error *failure);
/* Takes the slice off the rail, and deals it again unless its transfer is ending. */
void schedule_drop(struct rail *rail, struct slice *slice);

/* Takes the slices of a rail whose pipe is closed. Those that it had begun stay in quarantine,
 * since their delayed packets could land after a retry, until the target has fenced the rail. */
void schedule_recall(struct rail *rail);
/* Gives a slice from the quarantine back to its transfer. */
void schedule_return(struct session *session, struct slice *slice);

/* The same, but fails the transfer if the slice has been on too many rails. */
void schedule_retry(struct session *session, struct slice *slice, const struct error *failure);

/* Fails the rails whose NICs still have slices of this transfer. */
void schedule_reset_posted(const struct transfer *transfer);

/* Cutting transfers into slices, giving each to a rail, and taking the answers. */
#pragma once

#include "initiator/outgoing_rail.h"

struct outgoing_session;
struct transfer;

struct slice {
    struct list node;
    struct transfer *transfer; /* held while the slice is out with a rail */
    struct extent extent;
    size_t pieces;
    int64_t assigned;
    unsigned ticks;     /* of its session at that time */
    uint64_t in_flight; /* on its rail at that time, itself included */
    uint64_t expires;   /* see schedule_next() */
    uint64_t rail_id;
    unsigned attempts, times_overtaken;
    bool is_held_back; /* for a higher priority */
    bool has_file;     /* at either end */
    bool is_in_file;   /* on our side */
    bool is_own;       /* see rail/file.h */
    bool is_on_device, needs_flush, needs_local_flush;
    uint64_t remaps; /* device_remap_count() before a NIC was given it */
    /* For its rail's owner. It is off the wire while its frame waits for our GPU or disk, or its
     * answer has come and they are still at work. */
    bool is_off_wire, is_copying;
};

/* A route's transfers that wait for room. */
struct route_queues {
    struct list small[PRIORITIES], bulk[PRIORITIES];
};

static inline void route_queues_init(struct route_queues *queues)
{
    for (enum priority priority = 0; priority < PRIORITIES; priority++) {
        list_init(&queues->small[priority]);
        list_init(&queues->bulk[priority]);
    }
}

/* A session's share. */
struct scheduler {
    unsigned failed_writes; /* that still have slices in flight */
    struct list held;       /* transfers that wait for those */
    struct list unfenced; /* failover.c: slices of failed rails that the target has yet to close */
    uint64_t turns;
    int64_t last_progress; /* when a slice of a transfer with PYXFER_LENIENT last succeeded */
    int64_t quickest[MAX_TRANSPORTS]; /* of its slices; 0 before the first */
    int64_t slowest;                  /* of its last few on a network */
};

void scheduler_init(struct scheduler *scheduler);

void schedule_add(struct transfer *transfer);
/* Takes back all that no rail has begun, of a transfer that has failed. */
void schedule_remove(struct transfer *transfer);
/* Chooses the routes again, and assigns what that allows. Call it when a path changes its state. */
void schedule_reroute(struct outgoing_session *session);

/* Gives the slice that the rail is to send now, or NULL. A write is stamped with the earliest
 * moment at which we might give it up, after which the target drops it: so it cannot be written
 * late, when a frozen target thaws. */
struct slice *schedule_next(struct outgoing_rail *rail);
/* The target has answered. `failure` is NULL if the bytes have arrived. */
void schedule_complete(struct outgoing_rail *rail, struct slice *slice,
                       const struct error *failure);
/* Takes the slice off the rail, and assigns it again unless its transfer is completing. */
void schedule_drop(struct outgoing_rail *rail, struct slice *slice);

/* The two halves of that, which assign nothing. */
void schedule_unassign(struct outgoing_rail *rail, struct slice *slice);
void schedule_return(struct outgoing_session *session, struct slice *slice);

void schedule_count_retry(struct outgoing_rail *rail, const struct slice *slice);
/* Fails the rails whose NICs still have slices of this transfer. */
void schedule_reset_posted(const struct transfer *transfer);

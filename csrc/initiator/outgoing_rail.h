/* A rail at the initiator. */
#pragma once

#include "batch/batch.h"
#include "initiator/priority.h"
#include "initiator/window.h"
#include "session/session.h"

/* schedule.c: the slices that a rail has been given. */
struct rail_load {
    struct list queued, streamed, posted; /* not begun, in the stream, and with the NIC */
    unsigned slice_count, bulk_count;
    unsigned own_count, file_count; /* see rail/file.h; and the others with a file at either end */
    uint64_t bytes;
    uint64_t bulk_bytes[PRIORITIES], small_bytes[PRIORITIES];
    uint64_t own_bytes[PRIORITIES]; /* they take none of the link, and count only here */
    struct window window;           /* from its first use */
    uint64_t last_turn;
};

/* request.c: one direction of its data. */
struct rail_direction {
    struct slice *slice; /* whose payload this is */
    struct expansion expansion;
};

struct outgoing_rail {
    struct rail rail;
    struct session_rail member;
    size_t path;    /* its index in the session's set */
    bool is_fenced; /* the target has closed its end */
    struct rail_load load;

    /* The owner's. */
    struct slice *posting; /* partly with the NIC */
    int reaped;            /* of the posted slices: how many the NIC has finished */
    int confirming;        /* and how many of those wait for this ticket */
    uint64_t ticket;
    bool is_queue_full;
    int64_t heartbeat_due;
    struct rail_direction sending, receiving;
};

static inline struct outgoing_rail *outgoing_rail_of(struct rail *rail)
{
    return CONTAINER_OF(rail, struct outgoing_rail, rail);
}

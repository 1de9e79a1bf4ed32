/* The target's state. It is one domain, as an arrival spans sessions. That lock is taken for
 * messages, and never for slices. */
#pragma once

#include "batch/batch.h"
#include "completion/outcomes.h"
#include "session/disconnects.h"
#include "session/session.h"
#include "target/ended.h"
#include "target/target.h"

/* arrival.c */
struct arrivals {
    struct list open;             /* those that are not completing */
    struct list fenced;           /* those that wait only for their users to leave */
    struct list fencing_sessions; /* those that have revoked requests to send */
    struct map by_request;
    struct map early; /* requests to send that came before their arrivals, grouped by request */
    struct ended_table ended_texts;
    /* A number may be used again, so it is kept only for a sender who was cut off in mid-request,
     * and only until that has heard of it or the number is expected again. */
    struct ended_table cut_off;
    pthread_rwlock_t grants_lock; /* a leaf. Writers hold the domain too */
    struct map by_grant;

    /* arrival_report.c */
    struct outcomes outcomes;
    int64_t next_warning;
};

struct target {
    struct domain domain;
    struct context *context;
    struct list sessions;
    struct arrivals arrivals;

    /* listener.c */
    struct listener *listeners;
    struct list unauthenticated; /* rails that have no session yet, the oldest first */
    struct timer handshake_timer;
    struct disconnects disconnects;
};

struct incoming_session {
    struct session base;
    struct target *target;
    struct region_cursor announced; /* regions.c: the last; in the end at address UINT64_MAX */
    uint64_t notifier;              /* messages.c: the transfer that has sent these parts */
    struct writer notification;
    bool misses_regions; /* as they overlap, which has been logged */

    /* revocation.c: we number them, and the initiator confirms that it has let go. */
    uint64_t revoked, confirmed;
    uint64_t remapped; /* the last that was for a region whose pages have changed */
    struct timer confirm_timer;
    bool is_overdue; /* it has missed that timer, so nobody waits for it any more */

    /* arrival.c: its requests to send. */
    struct list open_rts, revoked_rts, in_fencing;
    struct map rts_by_id;
    size_t rts_count;
    struct writer destination; /* while its messages come */
};

/* serve.c: what a slice's payload holds on to, and how it has gone. */
struct served_slice {
    struct expansion expansion;
    struct region *regions[MAX_SLICE_GROUPS];
    size_t region_count;
    struct pyxfer_transfer *arrival;
    uint64_t bytes;
    struct error outcome;
};

struct incoming_rail {
    struct rail rail;
    struct session_rail member;
    struct target *target;
    int64_t accepted;
    atomic_bool has_said_hello;
    uint64_t last_revocation; /* before it was made */
    struct traffic traffic;   /* see nic_count() */

    /* The owner's. */
    bool owes_welcome;
    struct error flush;    /* how the GPUs were flushed for the message at hand */
    uint64_t flush_ticket; /* while they are */
    struct writer replies; /* ACK frames, and READ frames still to be served */
    size_t replies_done, reply_count;
    struct served_slice write, read;
};

static inline struct incoming_session *incoming_of(struct session *session)
{
    return CONTAINER_OF(session, struct incoming_session, base);
}

static inline struct incoming_rail *incoming_rail_of(struct rail *rail)
{
    return CONTAINER_OF(rail, struct incoming_rail, rail);
}

#define EACH_INCOMING(session, target)                                                             \
    LIST_EACH (session, &(target)->sessions, struct incoming_session, base.node)

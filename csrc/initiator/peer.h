/* A peer is the application's handle on another engine. It has one session at a time, and is the
 * domain of all that the initiator does for it. */
#pragma once

#include "initiator/initiator.h"
#include "initiator/parts.h"
#include "initiator/path.h"
#include "initiator/schedule.h"
#include "session/disconnects.h"
#include "session/report.h"

struct initiator {
    struct context *context;
    pthread_mutex_t lock; /* a leaf, for the next three */
    struct list peers;    /* holds no references, and has closed ones too */
    struct location gpu;  /* of the last shareable region, if any */
    char last_fallback[512];
    struct part_table parts;
    struct priorities priorities;
    struct probe_budget probes;
    _Atomic uint64_t transfers, errors, bytes_written, bytes_read;
    struct outcomes errors_by_status;
};

struct pyxfer_peer {
    struct domain domain;
    struct initiator *initiator;
    struct context *context;
    struct list node;
    bool is_closed;

    struct endpoint endpoint;
    char address[MAX_ADDRESS_TEXT];
    char required_name[NAME_SIZE];    /* empty if any will do */
    uint64_t required_generation;     /* 0 if any will do */
    struct secret secret;             /* with no key, the engine's holds */
    struct identity identity;         /* as of the last session */
    struct outgoing_session *session; /* NULL while there is none */
    struct list sessions;             /* ended ones too, until they are freed */
    struct disconnects disconnects;   /* since its session began to open */

    struct list transfers; /* those that are not completing, the oldest first */
    struct list draining;  /* and those that are, as their memory is still in use */
    size_t unfinished;     /* on both lists */
    size_t uncounted;      /* of those, the ones that `max_pending` does not hold */
    size_t detached;       /* and the ones that nobody waits for */
    bool is_losing_notifications;
    struct transfer_counters counters;

    /* route.c: what carries host memory, and why. CONTROL_TRANSPORT stands for nothing. */
    unsigned transport, logged_transport;
    char reason[512];
};

struct outgoing_session {
    struct session base;
    struct pyxfer_peer *peer;
    bool has_opened;
    struct lookup *lookup;
    struct timer lookup_timer;
    struct timer rest_timer; /* see peer_rest() */

    struct region_table regions; /* our copy of the target's */
    struct location gpu;         /* of its last shareable region, if any */
    struct path_set paths;
    struct list routes;
    struct scheduler scheduler;

    /* transfer.c */
    struct map awaiting_answers; /* transfers by id */
    struct list notifiers;       /* transfers, see notifiers.h */
    struct map grant_holders;    /* transfers, grouped by grant */
    size_t draining;             /* its share of the peer's list */
    uint64_t revoked, confirmed; /* the target numbers its revocations, and we confirm them */
};

static inline struct outgoing_session *outgoing_of(struct session *session)
{
    return CONTAINER_OF(session, struct outgoing_session, base);
}

/* NULL unless it has one that is open. */
static inline struct outgoing_session *peer_open_session(const struct pyxfer_peer *peer)
{
    return peer->session && peer->session->base.state == SESSION_OPEN ? peer->session : NULL;
}

pyxfer_status peer_check_open(const struct pyxfer_peer *peer, struct error *error);
/* Waits for the transfers that nobody else waits for, while the application leaves. */
void peer_await_detached(struct pyxfer_peer *peer, int64_t began);
/* Starts a session, unless there is one. If that fails, the peer's transfers fail. */
void peer_connect(struct pyxfer_peer *peer);

/* Unlocked. Visits each peer, held and locked. Do not leave the loop early. */
#define EACH_PEER(peer, initiator)                                                                 \
    for (struct pyxfer_peer *peer = NULL; (peer = initiator_next_peer(initiator, peer));)
struct pyxfer_peer *initiator_next_peer(struct initiator *initiator, struct pyxfer_peer *previous);

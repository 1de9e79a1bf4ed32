/* A peer is the application's handle on another engine. A session is one life of the connection
 * to it: its rails, its ordered messages and its region table. A session runs one way, from an
 * initiator to a target, and whatever was under way on it ends with it. */
#pragma once

#include "control/channel.h"
#include "core/engine.h"

/* What the outgoing transfers to one peer have come to. */
struct tally {
    uint64_t transfers, errors, retries, bytes_written, bytes_read;
    struct histogram latency;
};

struct identity {
    uint64_t generation;
    uint16_t wire_version;
    uint8_t token[WIRE_TOKEN_SIZE]; /* of the session; further rails join by it */
    char name[NAME_SIZE];
};

struct pyxfer_peer {
    struct pyxfer_engine *engine;
    struct list node;
    struct endpoint endpoint;
    char address[MAX_ADDRESS_TEXT];
    char required_name[NAME_SIZE]; /* empty if any will do */
    struct session *session;       /* NULL while there is none */
    struct identity identity;      /* as of the last session */
    struct list transfers;         /* those that are not ending, the oldest first */
    size_t unfinished;             /* those too that are */
    bool closed;
    unsigned slot;    /* of the transport that was last chosen, or CONTROL_SLOT */
    char reason[512]; /* for that choice */
    struct tally tally;
    struct map chains;         /* transfers, grouped by request */
    struct map grant_holders;  /* and by grant */
    struct list broken_chains; /* the oldest first */
    struct map broken_by_request;
    int64_t all_broken_until; /* when there was no memory to say which */
    unsigned announced_slot;  /* the last that was logged */
};

enum session_state { SESSION_OPENING, SESSION_OPEN, SESSION_ENDED };

struct session {
    struct pyxfer_engine *engine;
    struct list node;
    bool outgoing;
    enum session_state state;
    struct identity identity;
    char address[MAX_ADDRESS_TEXT];
    struct list rails;    /* dead ones too, until they are torn down */
    struct rail *carrier; /* of the messages */
    struct channel channel;
    unsigned silence; /* in ticks */

    /* Withdrawals are numbered by the target, and the initiator confirms that it has let go. */
    uint64_t withdrawn, confirmed;

    /* At the initiator. */
    struct pyxfer_peer *peer; /* NULL once it has ended */
    struct lookup *lookup;
    struct resolved resolved;
    struct region_table regions;
    struct plan *plans[MAX_TRANSPORTS];
    char absences[MAX_TRANSPORTS][160]; /* why there is no plan */
    struct link *links;                 /* the first is for the control connection */
    size_t link_count;
    struct list routes;
    int64_t reroute_due;
    uint64_t slices_dealt;
    int64_t quickest[MAX_TRANSPORTS]; /* of its slices; 0 before the first */
    struct list held;                 /* transfers that wait for the orphans */
    struct map awaiting;              /* transfers by id, for the target's answers */
    struct list quarantine; /* slices of failed rails, until the target has fenced those */
    unsigned draining;      /* transfers on the engine's list of that name */
    unsigned orphans;       /* failed writes whose slices may still land */

    /* At the target. */
    struct list claims, withdrawn_claims, fencing_node;
    struct map claims_by_id;
    size_t claim_count;
    int64_t confirm_due;
    bool overdue;                /* it missed confirm_due, so nobody waits for it any more */
    struct session *predecessor; /* must be gone before this one says anything */
};

/* Unlocked. peer_close() returns once the peer's transfers are final. */
pyxfer_status peer_open(struct pyxfer_engine *engine, const char *address, const char *name,
                        struct pyxfer_peer **peer, struct error *error);
pyxfer_status peer_move(struct pyxfer_peer *peer, const char *address, struct error *error);
void peer_close(struct pyxfer_peer *peer);
void peer_free(struct pyxfer_peer *peer);

pyxfer_status peer_check_open(const struct pyxfer_peer *peer, struct error *error);
/* Starts a session, unless there is one. If that fails, the peer's transfers fail. */
void peer_connect(struct pyxfer_peer *peer);
/* Returns once all sessions with engines of that name are gone. */
pyxfer_status peers_disconnect(struct pyxfer_engine *engine, const char *name, struct error *error);

/* NULL if there is no memory. */
struct session *session_new(struct pyxfer_engine *engine, bool outgoing);
/* Takes the next step of opening: from the name lookup to the first dial. */
void session_poll_lookup(struct session *session);
/* Fails all that is under way. The session is freed later, by session_reap(). */
void session_end(struct session *session, const struct error *why);
/* Ends a session that took too long to open, and starts again for the transfers that wait. */
void session_start_over(struct session *session);
/* Frees the session if it has ended and has no rails left. */
void session_reap(struct session *session);

/* Write a message's members to the result of the first, then call the second. */
static inline struct writer *session_begin(struct session *session, enum message_kind kind)
{
    return channel_begin(&session->channel, kind);
}

void session_send(struct session *session);
/* For the many messages that hold one number. */
void session_send_number(struct session *session, enum message_kind kind, uint64_t number);
/* Tells the initiator that nothing from that rail can land any more. */
void session_send_fenced(struct session *session, uint64_t rail_id, const struct error *why);
/* LIMIT if the peer has opened more rails than any plan has paths. */
pyxfer_status session_check_room(const struct session *session, struct error *error);
/* Sees that a live rail carries the messages. */
void session_choose_carrier(struct session *session);

/* Unlocked. Does the part of a MESSAGE frame that may block: a commit's flush of the GPUs. */
void session_prepare(struct session *session, struct bytes body, struct error *outcome);
/* Acts on the rest, given that outcome. A failure means that the session cannot go on. */
pyxfer_status session_receive(struct session *session, struct bytes body,
                              const struct error *prepared, struct error *error);

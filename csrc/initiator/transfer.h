/* Outgoing transfers: from submission, through checks and grants, to the commit. */
#pragma once

#include "initiator/peer.h"

struct transfer {
    struct pyxfer_transfer handle;
    struct pyxfer_peer *peer;
    struct outgoing_session *session; /* once one is open, and until it is complete */
    struct list node;                 /* on one of the peer's two lists */
    uint64_t id;                      /* 0 until a message needs one */
    struct batch batch;
    bool writes;
    uint32_t flags;
    enum priority priority;
    struct request_id request;
    struct part *part;   /* NULL without a request, and once it is completing */
    struct member grant; /* its key is 0 for none */

    bool is_checked, has_synced, is_draining;
    bool awaits_sync, awaits_grant, awaits_device, awaits_commit, awaits_pieces;
    bool owes_destination;
    bool is_tracked; /* the receiver has asked for that, so it knows which bytes it lacks */
    bool is_refused; /* the receiver has turned it down, and needs no abort */
    bool needs_commit;
    _Atomic uint64_t page_check; /* a ticket, once a NIC is given local memory that is pinned */
    uint8_t commit_flags;

    /* schedule.c */
    bool is_scheduled, is_failed_write;
    struct list in_queue; /* of a route, or held by the session */
    struct list unsent;   /* slices */
    uint64_t bytes_left;  /* not acknowledged yet */
    unsigned slices_out;
    uint32_t retries, transports_used;
    int64_t started;

    struct list in_notifiers;
    size_t notification_length, notified; /* bytes that have gone ahead of the commit */
    uint8_t notification[];               /* then the request's text */
};

static inline struct transfer *transfer_of(struct pyxfer_transfer *handle)
{
    return CONTAINER_OF(handle, struct transfer, handle);
}

static inline bool transfer_is_uncounted(const struct transfer *transfer)
{
    return transfer->flags & (PYXFER_ABORT | PYXFER_UNCOUNTED);
}

/* Checks the peer's side of the batch against a table. */
pyxfer_status transfer_check_remote(struct transfer *transfer, region_finder *find, void *context,
                                    struct error *error);

/* Begins a message about the transfer, which the target may answer. */
struct writer *transfer_begin_question(struct transfer *transfer, enum message_kind kind);

struct part_scope request_scope(const struct pyxfer_peer *peer, struct request_id request);

/* Adds a new transfer to its peer. Returns false if there is no memory. */
bool transfer_start(struct transfer *transfer);
/* Takes whatever step the transfer is ready for. These two end no other transfer. */
void transfer_advance(struct transfer *transfer);
/* It completes as soon as its memory is left alone. `why` is NULL for success. */
void transfer_end(struct transfer *transfer, const struct error *why);
/* Has its timer end it, for callers who are walking a list of transfers. */
void transfer_fail_later(struct transfer *transfer, const struct error *why);
/* Releases one of its users, for a caller who holds the lock. */
void transfer_release_memory(struct transfer *transfer);

/* Acts on the target's answer to a SYNC, a REQUEST_TO_SEND or a COMMIT. */
void transfer_receive_answer(struct outgoing_session *session, enum message_kind kind,
                             struct reader *in);

void transfers_end_all(struct pyxfer_peer *peer, const struct error *why);
/* Cancels the others of an abort's request. */
void transfers_end_aborted(struct transfer *abort);
/* Ends those that use a region on that side which is gone. */
void transfers_end_unregistered(struct pyxfer_peer *peer, enum side side);
void transfers_end_granted(struct outgoing_session *session, uint64_t grant,
                           const struct error *why);
/* Tells the target that we have let go of all that it has revoked, if we have. */
void transfers_confirm_revocations(struct outgoing_session *session);

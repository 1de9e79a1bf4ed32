/* Outgoing transfers: from submission, through checks and grants, to the commit. */
#pragma once

#include "core/batch.h"
#include "core/handle.h"
#include "core/rail.h"

struct transfer {
    struct pyxfer_transfer handle;
    struct pyxfer_peer *peer; /* until it is final */
    struct session *session;  /* once one is open, and until it is final */
    struct list node;         /* on the peer's list, or the engine's of those draining */
    uint64_t id;
    struct batch batch;
    bool writes;
    uint32_t flags;
    uint64_t request;
    struct member chain; /* with the peer's others for the request, until it is ending */
    struct member grant; /* its key is 0 for none */

    bool is_checked, has_synced, is_claimed, is_scheduled, is_known;
    bool awaits_sync, awaits_grant, awaits_device, awaits_commit;
    bool needs_commit;
    uint8_t commit_flags;

    struct list queue_node; /* with a route, or held by the session */
    struct list unsent;     /* slices */
    uint64_t bytes_left;    /* not acknowledged yet */
    unsigned slices_out;
    bool is_orphan;
    uint32_t retries, slots_used;
    int64_t started;

    size_t notification_length;
    uint8_t notification[];
};

static inline struct transfer *transfer_of(struct pyxfer_transfer *handle)
{
    return CONTAINER_OF(handle, struct transfer, handle);
}

/* Unlocked. Takes over the batch, whatever the result. */
pyxfer_status transfer_submit(struct pyxfer_peer *peer, bool writes, struct batch *batch,
                              const pyxfer_transfer_options *options,
                              struct pyxfer_transfer **handle, struct error *error);
/* Unlocked. Lends the calling thread to the transfer's rail, if that is idle. */
pyxfer_status transfer_wait(struct transfer *transfer, double timeout);

/* Checks the peer's side of the batch against a table. */
pyxfer_status transfer_check_remote(struct transfer *transfer,
                                    struct region *(*find)(void *, uint64_t, uint64_t),
                                    void *context, struct error *error);

/* Takes whatever step the transfer is ready for. These two end no other transfer. */
void transfer_advance(struct transfer *transfer);
/* It becomes final as soon as its memory is left alone. `why` is NULL for success. */
void transfer_end(struct transfer *transfer, const struct error *why);
/* Has the timer end it, for callers who are walking a list of transfers. */
void transfer_doom(struct transfer *transfer, const struct error *why);

/* Its deadline has come, or it was doomed, or it has been draining for too long. */
void transfer_alarm(struct transfer *transfer);

/* Acts on the target's answer to a SYNC, a CLAIM or a COMMIT. */
void transfer_answer(struct session *session, enum message_kind kind, struct reader *in);

void peer_advance_transfers(struct pyxfer_peer *peer);
void peer_end_transfers(struct pyxfer_peer *peer, const struct error *why);
/* Ends those that use a withdrawn region on that side. */
void peer_end_withdrawn(struct pyxfer_peer *peer, enum side side);
void peer_end_granted(struct pyxfer_peer *peer, uint64_t grant, const struct error *why);

void transfers_settle(struct pyxfer_engine *engine);
/* Tells the target that we have let go of all that it has withdrawn, if we have. */
void transfers_confirm(struct session *session);

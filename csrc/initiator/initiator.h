/* The initiator takes a transfer from its submission to its end. This is all that the layers above
 * see of it. Everything here locks for itself. */
#pragma once

#include "batch/batch.h"
#include "context/context.h"

#include <pyxfer_private.h>

struct initiator;

struct initiator *initiator_new(struct context *context); /* NULL if there is no memory */
void initiator_free(struct initiator *initiator);

/* The steps of closing, once the context is closed. Each has been done on return. */
void initiator_await_detached(struct initiator *initiator);
void initiator_end_transfers(struct initiator *initiator, const struct error *why);
void initiator_await_acknowledgement(struct initiator *initiator, int64_t deadline);
void initiator_end_sessions(struct initiator *initiator, const struct error *why);

/* A local region has been registered there. */
void initiator_note_location(struct initiator *initiator, const struct location *location);
/* Ends the transfers that use a local region that was unregistered, and waits for them. */
void initiator_release_regions(struct initiator *initiator);
/* Fences all that was submitted so far to engines of that name. Returns whether there were any. */
bool initiator_disconnect(struct initiator *initiator, const char *name, const struct error *why);

/* Fills in the members that count transfers. */
void initiator_count(const struct initiator *initiator, pyxfer_counters *counters);
/* Adds an object for each peer to an array. */
void initiator_report(struct initiator *initiator, struct json *json);
/* Adds to an object how transfers have ended, and what the unfinished ones wait for. */
void initiator_report_transfers(struct initiator *initiator, struct json *json);
uint64_t initiator_failures(const struct initiator *initiator); /* see outcomes_failures() */

/* Peers. peer_close() and peer_rest() return once the transfers that they end are complete. */
struct peer_terms {
    const char *name;    /* empty if any will do */
    uint64_t generation; /* 0 if any will do */
    const char *secret;  /* NULL for the engine's */
};
pyxfer_status peer_open(struct initiator *initiator, const char *address, struct peer_terms terms,
                        struct pyxfer_peer **opened, struct error *error);
pyxfer_status peer_set_address(struct pyxfer_peer *peer, const char *address, struct error *error);
void peer_close(struct pyxfer_peer *peer);
void peer_rest(struct pyxfer_peer *peer); /* see pyxfer_peer_rest() */
void peer_release(struct pyxfer_peer *peer);
struct context *peer_context(const struct pyxfer_peer *peer);
void peer_describe(struct pyxfer_peer *peer, pyxfer_peer_info *info);
/* Gives a held region: by name or, if that is NULL, the first after a cursor. */
pyxfer_status peer_find_region(struct pyxfer_peer *peer, const char *name,
                               struct region_cursor after, struct region **region,
                               struct error *error);

/* Transfers. transfer_submit() takes over the batch, whatever the result. */
pyxfer_status transfer_submit(struct pyxfer_peer *peer, bool writes, struct batch *batch,
                              const pyxfer_transfer_options *options,
                              struct pyxfer_transfer **handle, struct error *error);
/* Notes that a submission has failed. `batch` is NULL if its pieces are unknown. */
void transfer_refused(struct pyxfer_peer *peer, const struct batch *batch,
                      const pyxfer_transfer_options *options);
void transfer_fill_gaps(struct pyxfer_peer *peer, const struct batch *batch,
                        const pyxfer_transfer_options *options);
/* For PYXFER_PIECES_LATER. It takes over the batch, whatever the result. */
pyxfer_status transfer_supply(struct pyxfer_transfer *handle, struct batch *batch, bool is_last,
                              struct error *error);
/* Progresses the transfer's rail on the calling thread, if that is idle. */
pyxfer_status transfer_wait(struct pyxfer_transfer *handle, double timeout);
void transfer_cancel(struct pyxfer_transfer *handle, const struct error *why);
/* Fills in what only transfers have. `end` is when it completed, or now. */
void transfer_describe(struct pyxfer_transfer *handle, int64_t end, pyxfer_transfer_info *info);
bool transfer_may_have_notified(struct pyxfer_transfer *handle);

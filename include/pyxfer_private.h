/* What only the Python package uses. It ships with its own copy of the library, so this header is
 * not installed, and any release may change it. */
#pragma once

#include <pyxfer.h>

/* More bits for a transfer's `flags`. */
#define PYXFER_PROBE 67108864         /* its failure is an answer, and no counter has it */
#define PYXFER_DETACHED 134217728     /* it gets no handle, and nobody hears how it ends */
#define PYXFER_LENIENT 268435456      /* the two limits below hold, in place of the usual ones */
#define PYXFER_PIECES_LATER 536870912 /* see pyxfer_supply() */
#define PYXFER_UNCOUNTED 1073741824   /* not held to `max_pending`, nor counted in `errors` */

/* With PYXFER_LENIENT, the deadline also moves on while any such transfer to that peer does. */
#define PYXFER_LENIENT_MAX_NOTIFICATION 1073741824
#define PYXFER_LENIENT_MAX_PENDING 1048576

/* A transfer with PYXFER_PIECES_LATER has its deadline, its place in its request and its GPU
 * ordering from its submission, whose pieces only tell which local memory it will use. It moves
 * nothing until this gives the real ones. `is_last` takes back its PYXFER_MORE. What is wrong with
 * the pieces becomes the transfer's status. */
pyxfer_status pyxfer_supply(pyxfer_transfer *transfer, const pyxfer_grid *grid, int is_last);

/* These start to end a transfer or an arrival with this failure, or as revoked, and do not wait. */
pyxfer_status pyxfer_fail(pyxfer_transfer *transfer, pyxfer_status status, const char *why);
pyxfer_status pyxfer_start_revoke(pyxfer_transfer *arrival);

/* Makes up for the refused calls of the options' request as a transfer of `list` would. */
pyxfer_status pyxfer_fill_gaps(pyxfer_peer *peer, const pyxfer_list *list,
                               const pyxfer_transfer_options *options);

/* Where this process reaches the engine, whatever address peers are told. */
const char *pyxfer_engine_local_address(const pyxfer_engine *engine);

/* ------------------------------------------------------------------ for the stand-in for NIXL */

/* For a pyxfer_file's `flags`: `fd` is not duplicated, and stays open until it is unregistered. */
#define PYXFER_BORROW_FD 1073741824

/* Call this before any peer connects. The engine then takes the notifications of PYXFER_LENIENT,
 * and drops the oldest unread ones in place of refusing new ones. */
pyxfer_status pyxfer_accept_all_notifications(pyxfer_engine *engine);

/* As pyxfer_connect(), to one life of an engine. Unless `secret` is NULL, it replaces our own. */
pyxfer_status pyxfer_connect_exactly(pyxfer_engine *engine, const char *address,
                                     uint64_t generation, const char *secret, pyxfer_peer **peer);

/* Cancels the handle's transfers, except detached ones. Unless another is submitted, its
 * connections are dropped two seconds later, or once those have ended. Closing waits up to five for
 * them. */
pyxfer_status pyxfer_peer_rest(pyxfer_peer *peer);

/* Of a transfer that has failed: whether it had asked for its notification to be delivered. */
int pyxfer_may_have_notified(pyxfer_transfer *transfer);

/* The regions of an engine, here or elsewhere, as they once were. `kind` and `device` are labels
 * that a descriptor must match. Entries are sorted by these two and the address. */
typedef struct pyxfer_snapshot_entry {
    uint64_t kind, device, address, length;
    pyxfer_region key;
} pyxfer_snapshot_entry;

typedef struct pyxfer_snapshot {
    size_t count;
    const pyxfer_snapshot_entry *entries;
    uint32_t *furthest; /* for each entry, the one up to there that reaches furthest */
    pyxfer_region newest_key;
} pyxfer_snapshot;

/* Fills in the last two members. Errors: LIMIT. */
pyxfer_status pyxfer_index_snapshot(pyxfer_snapshot *snapshot);

/* Each row is an address, a length and a device. With five columns, a stride and a count follow. */
typedef struct pyxfer_descriptors {
    uint64_t kind;
    int are_offsets; /* in files, where no other region can stand in for one that is gone */
    size_t count, columns;
    const uint64_t *rows;
} pyxfer_descriptors;

/* The pieces from index `first` up to the next run's. If they are empty, they have no region. */
typedef struct pyxfer_run {
    uint64_t first, address, length, stride;
    pyxfer_region key;
    uint64_t offset, entry; /* of `address` in the region, and of that in the snapshot */
} pyxfer_run;

typedef struct pyxfer_prepared {
    uint64_t pieces;
    pyxfer_region newest_key; /* of the snapshot; 0 with `are_offsets` */
    size_t run_count;
    pyxfer_run *runs;
} pyxfer_prepared;

typedef struct pyxfer_picked pyxfer_picked;

/* Free the result with pyxfer_free(). Errors: NOT_FOUND (a piece lies in no one region). */
pyxfer_status pyxfer_prepare(const pyxfer_descriptors *descriptors, const pyxfer_snapshot *snapshot,
                             pyxfer_prepared **prepared);

/* Pairs pieces of two lists, which the result does not need afterwards. NULL indexes count from 0.
 * A piece moves through its snapshot's region or, once that is gone, through another that holds it
 * and is no newer than the snapshot. Errors: LIMIT. */
pyxfer_status pyxfer_pick(const pyxfer_prepared *local, const uint64_t *local_indexes,
                          const pyxfer_prepared *remote, const uint64_t *remote_indexes,
                          size_t count, pyxfer_picked **picked);
pyxfer_status pyxfer_submit_picked(pyxfer_peer *peer, pyxfer_direction direction,
                                   pyxfer_picked *picked, const pyxfer_transfer_options *options,
                                   pyxfer_transfer **transfer);
/* How many pieces remain once those that are neighbours on both sides are merged. */
uint64_t pyxfer_picked_count_merged(const pyxfer_picked *picked);
void pyxfer_picked_free(pyxfer_picked *picked);

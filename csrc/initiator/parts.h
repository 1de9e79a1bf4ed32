/* The transfers that one engine sends to one receiver under one request id are the request's
 * parts, of which all but the last promise more.
 *
 * If a part fails before the receiver expects the request, the receiver keeps no trace of it, and
 * the rest would make an arrival with bytes missing. So the sender fails the rest itself. The parts
 * may use different peer handles, so the table is the whole engine's, and locks for itself.
 *
 * A part that was refused at its submission may be repeated. Until later parts have named all its
 * remote bytes it is a gap, which fails the last part.
 */
#pragma once

#include "batch/batch.h"
#include "context/context.h"
#include "control/request_id.h"

struct part_table {
    pthread_mutex_t lock; /* a leaf */
    struct map by_request, gaps;
    struct list failed; /* and the gaps; the oldest first */
    struct list old;    /* those of them with a text id, once their time is up */
    size_t old_count;
    atomic_size_t gap_count;
};

/* What a handle knows of the engine that it leads to. Each is 0 or empty while it is unknown. */
struct receiver {
    uint64_t generation;
    const char *address, *name;
    bool requires_name; /* the handle follows the name, wherever that moves */
};

enum part_order {
    PART_MAY_COMMIT,
    PART_MUST_WAIT, /* for an earlier one on another handle, of which the receiver may not know */
    PART_MUST_FAIL,
    PART_IS_REVOKED, /* as an earlier one was */
};

struct part;
struct transfer;

void parts_init(struct part_table *table);
void parts_free(struct part_table *table);

/* `peer` only tells handles apart. NULL if there is no memory. */
struct part *part_add(struct part_table *table, struct request_id request, bool promises_more,
                      struct transfer *transfer, const void *peer);
/* Looks at the parts before it. A failure is given once. */
enum part_order part_check(struct part_table *table, struct part *part,
                           const struct receiver *receiver);
/* A part with a `failure` that concerns those after it is remembered for `remember_for`, or until
 * the next part sees it; longer with a text id, which no new request can have. If that one is
 * waiting on the same handle, this gives its transfer, to check now. */
struct transfer *part_remove(struct part_table *table, struct part *part, pyxfer_status failure,
                             int64_t remember_for);

/* The parts of one request to one receiver. */
struct part_scope {
    struct request_id request;
    struct receiver receiver;
    const void *peer;
    int64_t remember_for;
};

/* `batch` is NULL if the pieces are unknown: nothing fills such a gap. */
void gaps_add(struct part_table *table, const struct part_scope *scope, const struct batch *batch);
void gaps_fill(struct part_table *table, const struct part_scope *scope, const struct batch *batch);
/* Forgets them, and returns whether there were any. */
bool gaps_take(struct part_table *table, const struct part_scope *scope);
/* Forgets the parts that have failed, and the gaps. */
void parts_forgive(struct part_table *table, const struct part_scope *scope);

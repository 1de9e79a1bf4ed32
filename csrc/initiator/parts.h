/* The transfers that one engine sends to one receiver under one request id are the request's
 * parts, of which all but the last promise more.
 *
 * If a part fails before the receiver expects the request, the receiver keeps no trace of it, and
 * the rest would make an arrival with bytes missing. So the sender fails the rest itself. The parts
 * may use different peer handles, so the table is the whole engine's, and locks for itself.
 */
#pragma once

#include "base/map.h"
#include "context/context.h"

struct part_table {
    pthread_mutex_t lock; /* a leaf */
    struct map by_request;
    struct list failed; /* the oldest first */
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
};

struct part;
struct transfer;

void parts_init(struct part_table *table);
void parts_free(struct part_table *table);

/* `peer` only tells handles apart. NULL if there is no memory. */
struct part *part_add(struct part_table *table, uint64_t request, bool promises_more,
                      struct transfer *transfer, const void *peer);
/* Looks at the parts before it. PART_MUST_FAIL is given once. */
enum part_order part_check(struct part_table *table, struct part *part,
                           const struct receiver *receiver);
/* A part that failed and promised more is remembered for `remember_for`, or until the next part
 * sees it. If that one is waiting on the same handle, this gives its transfer, to check now. */
struct transfer *part_remove(struct part_table *table, struct part *part, bool has_failed,
                             int64_t remember_for);

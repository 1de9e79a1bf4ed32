/* Which of a route's rails takes a transfer's next slice, and how large that is. */
#pragma once

#include "initiator/route.h"
#include "initiator/transfer.h"

/* A transfer this small does not wait behind large ones. */
#define SMALL_BYTES (64 * KIB)

static inline bool transfer_is_small(const struct transfer *transfer)
{
    return transfer->batch.bytes <= SMALL_BYTES && transfer->priority != PRIORITY_LOW;
}

static inline bool route_has_file(const struct route *route)
{
    return location_is_file(&route->local) || location_is_file(&route->remote);
}

struct stripe {
    struct outgoing_rail *rail; /* NULL if the transfer has to wait for room */
    uint64_t most_bytes;
    size_t most_pieces;
    bool is_held_back; /* for a higher priority */
    bool is_own;       /* see rail/file.h */
};

struct stripe stripe_choose(const struct route *route, const struct transfer *transfer,
                            int64_t now);

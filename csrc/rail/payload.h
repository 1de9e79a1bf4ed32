/* Host memory in mid-frame. It can be revoked at any moment: padding then takes the place of the
 * rest, so that the stream stays whole. */
#pragma once

#include "base/use_count.h"
#include "control/descriptors.h"
#include "memory/expiry.h"
#include "transport/transport.h"

struct payload {
    uint64_t left; /* still to cross the connection */
    struct spans spans;
    uint64_t expires; /* 0 for never */
    bool is_revoked;
    /* Those of the transfer, the grant and the regions. Each copy holds them all. */
    size_t use_count_count;
    struct use_count *use_counts[MAX_SLICE_GROUPS + 1];
};

struct rail;

/* Unlocked, for the rail's owner. Moves some of the payload, and returns the bytes or -1. */
ssize_t payload_move(struct rail *rail, struct payload *payload, bool sending);
ssize_t payload_move_padding(struct connection *connection, uint64_t left, bool sending);

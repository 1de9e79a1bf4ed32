/* Connects the two ends of a connection that has no listener, such as a pair of queue pairs, by
 * passing each end's address to the other in a message. */
#pragma once

#include "session/session.h"

struct connect_info {
    uint64_t rail_id;
    unsigned transport;
    struct bytes blob;
};

/* Reads and checks the members of a message. */
pyxfer_status connect_info_read(const struct session *session, struct reader *in,
                                struct connect_info *info, struct error *error);
/* Leaves the peer's blob for the rail's owner. */
pyxfer_status connect_info_deliver(struct session_rail *member, struct bytes blob,
                                   struct error *error);

/* Both are unlocked, for the owner. The first gives that blob, for writer_free(). The second takes
 * the next step of the exchange, and returns 1 for progress, 0 for none, or -1. */
struct writer connect_info_take(struct session_rail *member);
int connect_info_exchange(struct session_rail *member);

/* Firmware that serves a thousand peers at once may take this long over one of them. */
#define LONGEST_SET_UP (30 * SECOND)

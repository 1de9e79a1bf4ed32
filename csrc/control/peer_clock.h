/* What a peer's clock shows, from the stamps that it sends.
 *
 * A stamp is older than its arrival, so this never runs ahead of that clock. A time converted by it
 * therefore comes at the peer no later than it does here.
 */
#pragma once

#include "base/codec.h"

/* Zero it to start. */
struct peer_clock {
    int64_t offset, noted;
};

void put_stamp(struct writer *out);
void peer_clock_read_stamp(struct peer_clock *clock, struct reader *in);
int64_t peer_clock_convert(const struct peer_clock *clock, int64_t time);
/* Reads a time from before the first stamp, which the peer took after `asked`. The result is by our
 * clock, and never too early. */
int64_t peer_clock_read_past(const struct peer_clock *clock, struct reader *in, int64_t asked);

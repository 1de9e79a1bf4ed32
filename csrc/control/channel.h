/* A session's messages, delivered once and in order over whichever rail is alive.
 *
 * Each is numbered by its position in the stream of all MESSAGE frames, and kept until the peer's
 * heartbeat acknowledges it. When the rail that carries them fails, another starts again from the
 * first one that is not acknowledged, and the peer drops those that it has had.
 */
#pragma once

#include "control/peer_clock.h"
#include "control/wire.h"

/* Zero it to start. Positions count from the start of the session. */
struct channel {
    struct writer log;
    uint64_t log_position, acknowledged, sent;
    size_t open_frame;
    uint64_t received, reported; /* the peer's messages: had, and last acknowledged */
    struct peer_clock clock;
};

/* Write the message's members to the result. If memory runs out, log.failed stays set. */
struct writer *channel_begin(struct channel *channel, enum message_kind kind);
void channel_end(struct channel *channel);

/* Appends some whole frames that are not sent yet. Returns true if more remain. */
bool channel_drain(struct channel *channel, struct writer *out);
void channel_rewind(struct channel *channel);

/* One-sided bytes on a rail since its last heartbeat, which the target cannot see for itself. */
struct one_sided_bytes {
    uint64_t written, read;
};

#define HEARTBEAT_BYTES 32 /* of its body, without padding */

void channel_write_heartbeat(struct channel *channel, unsigned flags,
                             struct one_sided_bytes unreported, size_t padding, struct writer *out);
pyxfer_status channel_read_heartbeat(struct channel *channel, struct bytes body,
                                     struct one_sided_bytes *unreported, struct error *error);

/* Leaves `message` at the kind. Gives PENDING for one that was delivered before. */
pyxfer_status channel_accept(struct channel *channel, struct reader *message, struct error *error);

static inline size_t channel_backlog(const struct channel *channel)
{
    return channel->log_position + channel->log.length - channel->acknowledged;
}

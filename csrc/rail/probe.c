/* A handshake's packets are small, and pass a link that drops large ones, as under a wrong MTU. So
 * a connection that follows a failed one first carries full-size packets both ways: a padded
 * heartbeat, whose answer is padded alike. A released peer's answer is not. */
#include "control/channel.h"
#include "rail/rail.h"

#define PROBE_BYTES (20 * KIB) /* two jumbo frames */

static void send_ping(struct rail *rail, size_t padding)
{
    channel_write_heartbeat(&(struct channel){0}, FRAME_WANTS_ANSWER, (struct one_sided_bytes){0},
                            padding, &rail->out.frames);
    rail->expected = FRAME_HEARTBEAT;
}

bool probe_start(struct rail *rail)
{
    /* A connection that is set up through messages has tried its full size by itself. */
    const struct connection_ops *ops = rail->connection->ops;
    if (rail->needs_probe && ops->sample && !ops->write_info)
        send_ping(rail, PROBE_BYTES);
    return rail->expected;
}

bool probe_has_passed(struct rail *rail)
{
    /* A target also sends heartbeats unasked: right behind its welcome, and as soon as any of our
     * bytes arrive. */
    if (rail->out.frames_sent < rail->out.frames.length) {
        rail->expected = FRAME_HEARTBEAT;
        return false;
    }
    struct connection_sample sample = {0};
    rail->connection->ops->sample(rail->connection, &sample);
    if (sample.is_waiting)
        send_ping(rail, 0);
    return !sample.is_waiting;
}

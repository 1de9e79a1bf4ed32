/* Writing a rail's frames and payloads to its connection. */
#include "rail/rail.h"

/* Returns 1 if there may be something new to send. */
static int refill(struct rail *rail)
{
    struct rail_output *out = &rail->out;
    out->frames.length = out->frames_sent = 0;
    if (rail->connection->ops->find_buffers)
        buffered_write_frames(rail);
    int progress = rail->is_up ? rail->ops->next_output(rail) : 0;
    return progress < 0
               ? -1
               : (progress || out->frames.length || out->frames.failed) && !rail_has_failed(rail);
}

static ssize_t send_frames(struct rail *rail)
{
    struct rail_output *out = &rail->out;
    struct iovec span = {out->frames.data + out->frames_sent,
                         out->frames.length - out->frames_sent};
    struct spans spans = spans_of(&span);
    ssize_t sent = rail->connection->ops->send(rail->connection, &spans);
    out->frames_sent += (size_t)MAX(sent, 0);
    out->position += (size_t)MAX(sent, 0);
    return sent;
}

static ssize_t send_payload(struct rail *rail)
{
    struct rail_output *out = &rail->out;
    ssize_t sent = payload_move(rail, &out->payload, true);
    if (sent <= 0)
        return sent;
    out->position += (size_t)sent;
    if (!out->payload.left) {
        out->frames.length = out->frames_sent = 0;
        if (rail->ops->payload_done(rail, true))
            return -1;
    }
    /* The peer cannot answer a ping that waits behind a long read, but it does make room. */
    if (!rail->is_initiator)
        atomic_store_explicit(&rail->has_received, true, memory_order_relaxed);
    return sent;
}

int rail_send(struct rail *rail)
{
    struct rail_output *out = &rail->out;
    size_t total = 0;
    bool progress = false;
    out->is_blocked = false;
    if (rail->connection->ops->find_buffers && buffered_advance(rail))
        return -1;
    if (rail->deferred.out.payload_count)
        gpu_pack(rail);
    while (!out->is_blocked) {
        ssize_t sent = 0;
        if (out->frames.failed) {
            error_no_memory(&rail->connection->error);
            return -1;
        }
        bool is_in_mid_frame = deferred_is_in_mid_frame(rail);
        if (out->frames_sent < out->frames.length)
            sent = send_frames(rail);
        else if (total < STEP_BYTES && out->payload.left)
            sent = send_payload(rail);
        else if (total >= STEP_BYTES ||
                 ((is_in_mid_frame || (sent = refill(rail)) == 0) &&
                  (!rail->deferred.out.payload_count || (sent = deferred_send(rail)) == 0)))
            break;
        if (sent < 0)
            return -1;
        out->is_blocked = !sent;
        progress |= sent > 0;
        total += (size_t)sent;
    }
    if (progress)
        atomic_store_explicit(&rail->has_sent, true, memory_order_relaxed);
    if (progress || out->is_unflushed) {
        int flushed = rail->connection->ops->flush(rail->connection);
        if (flushed < 0)
            return -1;
        out->is_unflushed = !flushed;
    }
    /* A refusal gets this one try: nobody waits for an unauthenticated connection. */
    return rail->is_refusing ? -1 : progress;
}

void rail_end_payload_frame(struct rail *rail, size_t start)
{
    static const char padding[CACHE_LINE];
    struct rail_output *out = &rail->out;
    uint64_t end = out->position + out->frames.length - out->frames_sent;
    put_raw(&out->frames, padding, -end % CACHE_LINE);
    frame_end(&out->frames, start);
}

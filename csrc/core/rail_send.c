/* What a rail sends next: messages and heartbeats first, then slices. */
#include "core/schedule.h"

/* Takes what others have queued under the lock. */
static pyxfer_status take_work(struct rail *rail)
{
    struct session *session = rail->session;
    struct slice *slice = NULL;
    engine_lock(rail->engine);
    bool more = false;
    if (session->channel.log.failed) {
        struct error why;
        error_set(&why, PYXFER_NO_MEMORY, "out of memory for messages");
        session_end(session, &why);
    } else if (session->carrier == rail && !session->predecessor) {
        size_t before = rail->out.length;
        more = channel_drain(&session->channel, &rail->out);
        rail->worked |= rail->out.length > before;
    }
    if (rail->owes_heartbeat) {
        channel_write_heartbeat(&session->channel, rail->wants_answer ? FRAME_WANTS_ANSWER : 0,
                                rail->unseen, &rail->out);
        rail->unseen = (struct unseen){0};
    }
    rail->owes_heartbeat = rail->wants_answer = false;
    if (!rail->posting && !rail->dead && (slice = LIST_FRONT(&rail->queued, struct slice, node))) {
        schedule_begin(rail, slice);
        more |= !list_empty(&rail->queued);
    }
    rail->kicked = more;
    engine_unlock(rail->engine);
    return slice ? request_start(rail, slice) : PYXFER_OK;
}

/* Returns 1 if there is something new to send. */
static int refill(struct rail *rail)
{
    rail->out.length = rail->out_sent = 0;
    if (!rail->is_up)
        return 0;
    bool was_posting = rail->posting;
    if (was_posting && request_post(rail))
        return -1;
    bool takes = rail->kicked || (was_posting && !rail->posting);
    if ((takes && take_work(rail)) || (rail->reply_count && serve_next_reply(rail)))
        return -1;
    return (takes || rail->out.length || rail->out.failed) && !rail->dead;
}

static ssize_t send_frames(struct rail *rail)
{
    struct iovec span = {rail->out.data + rail->out_sent, rail->out.length - rail->out_sent};
    struct spans spans = spans_of(&span);
    ssize_t sent = rail->pipe->ops->send(rail->pipe, &spans);
    rail->out_sent += (size_t)MAX(sent, 0);
    rail->stream_position += (size_t)MAX(sent, 0);
    return sent;
}

static ssize_t send_payload(struct rail *rail)
{
    struct flow *flow = &rail->outgoing;
    ssize_t sent = payload_move(rail, &flow->payload, true);
    rail->stream_position += (size_t)MAX(sent, 0);
    if (sent > 0 && !flow->payload.left) {
        flow->slice = NULL;
        rail->out.length = rail->out_sent = 0;
        if (!rail->dialled && serve_finish(rail, flow))
            return -1;
    }
    /* The peer cannot answer a ping that waits behind a long read, but it does make room. */
    if (sent > 0 && !rail->dialled)
        atomic_store_explicit(&rail->heard, true, memory_order_relaxed);
    return sent;
}

int rail_send(struct rail *rail)
{
    size_t total = 0;
    bool progress = false;
    rail->blocked = false;
    while (!rail->blocked) {
        ssize_t sent = 0;
        if (rail->out.failed) {
            error_no_memory(&rail->pipe->error);
            return -1;
        }
        if (rail->out_sent < rail->out.length)
            sent = send_frames(rail);
        else if (total < STEP_BYTES && rail->outgoing.payload.left)
            sent = send_payload(rail);
        else if (total >= STEP_BYTES || (sent = refill(rail)) == 0)
            break;
        if (sent < 0)
            return -1;
        rail->blocked = !sent;
        progress |= sent > 0;
        total += (size_t)sent;
    }
    if (progress)
        atomic_store_explicit(&rail->spoke, true, memory_order_relaxed);
    if (progress || rail->unflushed) {
        int flushed = rail->pipe->ops->flush(rail->pipe);
        if (flushed < 0)
            return -1;
        rail->unflushed = !flushed;
    }
    /* A refusal gets this one try: nobody waits for a stranger. */
    return rail->refusing ? -1 : progress;
}

bool rail_has_output(const struct rail *rail)
{
    return rail->out_sent < rail->out.length || rail->outgoing.payload.left || rail->reply_count;
}

void rail_end_payload_frame(struct rail *rail, size_t start)
{
    static const char padding[CACHE_LINE];
    uint64_t end = rail->stream_position + rail->out.length - rail->out_sent;
    put_raw(&rail->out, padding, -end % CACHE_LINE);
    frame_end(&rail->out, start);
}

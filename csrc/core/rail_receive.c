/* Reading frames from a rail, and passing each to whoever deals with it. */
#include "core/rail.h"
#include "core/timer.h"

#include <string.h>

#define STEP_FRAMES 64
/* Acknowledge messages after this many bytes, rather than at the next heartbeat. */
#define UNREPORTED_BYTES (256 * KIB)
#define MAX_WELCOME (MAX_TRANSPORTS * MAX_BLOB + WIRE_MAX_GREETING)

_Static_assert(sizeof(struct frame_header) == WIRE_PREAMBLE_SIZE, "both are read into one place");

static void expect_header(struct rail *rail)
{
    rail->reading = READING_HEADER;
    rail->wanted = (struct iovec){&rail->header, sizeof rail->header};
}

static pyxfer_status receive_control(struct rail *rail, struct bytes body)
{
    struct session *session = rail->session;
    struct channel *channel = &session->channel;
    struct error *error = &rail->pipe->error;
    pyxfer_status status = PYXFER_OK;
    struct error prepared = {0};
    struct unseen unseen = {0};
    if (rail->header.type == FRAME_MESSAGE)
        session_prepare(session, body, &prepared);
    engine_lock(rail->engine);
    if (session->state == SESSION_OPEN)
        status = rail->header.type == FRAME_MESSAGE
                     ? session_receive(session, body, &prepared, error)
                     : channel_read_heartbeat(channel, body, &unseen, error);
    rail_count(rail,
               &(struct traffic){.bytes_received = unseen.written, .bytes_sent = unseen.read});
    if (status)
        session_end(session, error);
    if (rail->engine->closed)
        engine_announce(rail->engine); /* it lingers for this */
    if (rail->header.flags & FRAME_WANTS_ANSWER ||
        channel->received - channel->reported > UNREPORTED_BYTES)
        timer_send_heartbeat(rail);
    engine_unlock(rail->engine);
    return status;
}

static pyxfer_status receive_frame(struct rail *rail)
{
    struct bytes body = writer_bytes(&rail->body);
    unsigned type = rail->header.type;
    if (!rail->is_up)
        return greeting_receive(rail, body);
    rail->worked |= type != FRAME_HEARTBEAT;
    if (type == FRAME_HEARTBEAT || type == FRAME_MESSAGE)
        return receive_control(rail, body);
    bool serves = !rail->dialled && rail_transport(rail);
    if (serves && type == FRAME_WRITE)
        return serve_write(rail, body);
    if (serves && type == FRAME_READ)
        return serve_queue_read(rail, body);
    if (rail->dialled && type == FRAME_DATA)
        return request_receive_data(rail);
    if (rail->dialled && type == FRAME_ACK)
        return request_receive_ack(rail, body);
    return wire_violation(&rail->pipe->error, "a frame that has no place here");
}

static pyxfer_status expect_body(struct rail *rail)
{
    size_t length = rail->header.body_length;
    if (length > (rail->is_up ? WIRE_MAX_BODY : rail->dialled ? MAX_WELCOME : WIRE_MAX_GREETING))
        return wire_violation(&rail->pipe->error, "a frame that is too long");
    rail->body.length = 0;
    rail->wanted = (struct iovec){writer_extend(&rail->body, length), length};
    rail->reading = READING_BODY;
    return rail->body.failed ? error_no_memory(&rail->pipe->error) : PYXFER_OK;
}

/* Goes on from bytes that have just come. */
static pyxfer_status advance(struct rail *rail)
{
    if (rail->reading == READING_PREAMBLE) {
        if (memcmp(&rail->header, WIRE_PREAMBLE, WIRE_PREAMBLE_SIZE - rail->wanted.iov_len) != 0)
            return error_set(&rail->pipe->error, PYXFER_REFUSED,
                             "the other end does not speak pyxfer's protocol; both ends must run "
                             "pyxfer, and neither Mooncake");
        if (!rail->wanted.iov_len)
            expect_header(rail);
        return PYXFER_OK;
    }
    if (rail->reading == READING_HEADER && !rail->wanted.iov_len && expect_body(rail))
        return rail->pipe->error.status;
    if (rail->wanted.iov_len)
        return PYXFER_OK;
    expect_header(rail);
    pyxfer_status status = receive_frame(rail);
    if (rail->incoming.payload.left)
        rail->reading = READING_PAYLOAD;
    return status;
}

static ssize_t receive_frame_bytes(struct rail *rail)
{
    struct iovec span = rail->wanted;
    struct spans spans = spans_of(&span);
    ssize_t received = rail->pipe->ops->receive(rail->pipe, &spans);
    if (received <= 0)
        return received;
    rail->wanted.iov_base = (char *)rail->wanted.iov_base + received;
    rail->wanted.iov_len -= (size_t)received;
    if (!advance(rail))
        return received;
    if (rail->is_up || rail->dialled)
        return -1;
    greeting_refuse(rail);
    return received;
}

static ssize_t receive_payload(struct rail *rail)
{
    struct flow *flow = &rail->incoming;
    ssize_t received = payload_move(rail, &flow->payload, false);
    if (received > 0 && !flow->payload.left) {
        rail->reading = READING_HEADER;
        if (!rail->dialled && serve_finish(rail, flow))
            return -1;
    }
    return received;
}

int rail_receive(struct rail *rail)
{
    size_t total = 0;
    for (unsigned calls = 0; total < STEP_BYTES && calls < 3 * STEP_FRAMES; calls++) {
        if (rail->dead || rail->refusing)
            break;
        ssize_t received =
            rail->reading == READING_PAYLOAD ? receive_payload(rail) : receive_frame_bytes(rail);
        if (received < 0)
            return -1;
        if (!received)
            break;
        total += (size_t)received;
    }
    if (total)
        atomic_store_explicit(&rail->heard, true, memory_order_relaxed);
    return total > 0;
}

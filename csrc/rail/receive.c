/* Reading frames from a rail's connection, and passing each to the handshake or to the role. */
#include "rail/rail.h"

#include <string.h>

#define STEP_FRAMES 64
#define MAX_WELCOME (MAX_TRANSPORTS * MAX_BLOB + WIRE_MAX_HANDSHAKE_BODY)

_Static_assert(sizeof(struct frame_header) == WIRE_PREAMBLE_SIZE, "both are read into one place");

static void expect_header(struct rail_input *in)
{
    in->reading = READING_HEADER;
    in->wanted = (struct iovec){&in->header, sizeof in->header};
}

static pyxfer_status expect_body(struct rail *rail)
{
    struct rail_input *in = &rail->in;
    size_t length = in->header.body_length;
    if (length > (rail->is_up          ? WIRE_MAX_BODY
                  : rail->is_initiator ? MAX_WELCOME
                                       : WIRE_MAX_HANDSHAKE_BODY))
        return wire_violation(&rail->connection->error, "a frame that is too long");
    in->body.length = 0;
    in->wanted = (struct iovec){writer_extend(&in->body, length), length};
    in->reading = READING_BODY;
    return in->body.failed ? error_no_memory(&rail->connection->error) : PYXFER_OK;
}

static pyxfer_status pass_frame(struct rail *rail)
{
    struct rail_input *in = &rail->in;
    in->reading = READING_HEADER;
    if (in->header.type >= FRAME_WANT_BUFFER && in->header.type <= FRAME_RETURN_BUFFER &&
        rail->connection->ops->find_buffers)
        return buffered_receive_frame(rail, in->header.type, writer_bytes(&in->body));
    pyxfer_status status = rail->ops->frame(rail, in->header, writer_bytes(&in->body));
    if (in->payload.left)
        in->reading = READING_PAYLOAD;
    if (status != PYXFER_PENDING)
        return status;
    in->reading = READING_NOTHING;
    in->is_held = true;
    return PYXFER_OK;
}

/* Goes on from bytes that have just come. */
static pyxfer_status parse(struct rail *rail)
{
    struct rail_input *in = &rail->in;
    if (in->reading == READING_FOREIGN)
        return rail_receive_foreign(rail);
    if (in->reading == READING_PREAMBLE) {
        if (memcmp(&in->header, WIRE_PREAMBLE, WIRE_PREAMBLE_SIZE - in->wanted.iov_len) != 0)
            return rail_receive_foreign(rail);
        if (!in->wanted.iov_len)
            expect_header(in);
        return PYXFER_OK;
    }
    if (in->reading == READING_HEADER && !in->wanted.iov_len && expect_body(rail))
        return rail->connection->error.status;
    if (in->wanted.iov_len)
        return PYXFER_OK;
    expect_header(in);
    if (!rail->is_up)
        return rail_receive_handshake(rail, writer_bytes(&in->body));
    rail->task.has_worked |= in->header.type != FRAME_HEARTBEAT;
    return pass_frame(rail);
}

static ssize_t receive_frame_bytes(struct rail *rail)
{
    struct iovec *wanted = &rail->in.wanted, span = *wanted;
    struct spans spans = spans_of(&span);
    ssize_t received = rail->connection->ops->receive(rail->connection, &spans);
    if (received <= 0)
        return received;
    wanted->iov_base = (char *)wanted->iov_base + received;
    wanted->iov_len -= (size_t)received;
    if (!parse(rail))
        return received;
    if (rail->is_up || rail->is_initiator)
        return -1;
    rail_refuse(rail);
    return received;
}

static ssize_t receive_payload(struct rail *rail)
{
    ssize_t received = payload_move(rail, &rail->in.payload, false);
    if (received > 0 && !rail->in.payload.left) {
        rail->in.reading = READING_HEADER;
        if (rail->ops->payload_done(rail, false))
            return -1;
    }
    return received;
}

static ssize_t receive_some(struct rail *rail)
{
    switch (rail->in.reading) {
    case READING_NOTHING:
        return pass_frame(rail) ? -1 : !rail->in.is_held;
    case READING_PAYLOAD:
        return receive_payload(rail);
    case READING_DEFERRED:
        return deferred_receive(rail);
    default:
        return receive_frame_bytes(rail);
    }
}

int rail_receive(struct rail *rail)
{
    size_t total = 0;
    rail->in.is_held = false;
    for (unsigned calls = 0; total < STEP_BYTES && calls < 3 * STEP_FRAMES; calls++) {
        if (rail_has_failed(rail) || rail->is_refusing || rail->in.is_held)
            break;
        ssize_t received = receive_some(rail);
        if (received < 0)
            return -1;
        if (!received)
            break;
        total += (size_t)received;
    }
    /* A silence of our own making is not the peer's. */
    rail->deferred.is_waiting |= rail->in.is_held;
    if (total || rail->in.is_held)
        atomic_store_explicit(&rail->has_received, true, memory_order_relaxed);
    if (total >= KIB)
        atomic_store_explicit(&rail->has_received_data, true, memory_order_relaxed);
    return total > 0;
}

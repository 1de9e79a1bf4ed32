/* A rail until it is up: the steps of its handshake, the switch to TLS, and refusals. */
#include "rail/rail.h"

#include <string.h>

static pyxfer_status start_encrypting(struct rail *rail)
{
    struct connection *connection = rail->connection;
    struct rail_output *out = &rail->out;
    uint8_t key[PROOF_SIZE];
    if (out->frames.failed)
        return error_no_memory(&connection->error);
    if (handshake_derive_key(&rail->handshake, key, &connection->error))
        return connection->error.status;
    struct bytes unsent = {out->frames.data + out->frames_sent,
                           out->frames.length - out->frames_sent};
    int result = connection->ops->encrypt(connection, rail->is_initiator,
                                          (struct bytes){key, sizeof key}, unsent);
    explicit_bzero(key, sizeof key);
    out->frames_sent += unsent.length;
    out->position += unsent.length;
    return result < 0 ? connection->error.status : PYXFER_OK;
}

/* The two frames that are always in the clear. */
static pyxfer_status negotiate(struct rail *rail, struct bytes body, struct error *error)
{
    struct handshake *handshake = &rail->handshake;
    if (rail->is_initiator ? handshake_read_challenge(handshake, body, error)
                           : handshake_answer_hello(handshake, body, &rail->out.frames, error))
        return error->status;
    return handshake->features & FEATURE_ENCRYPTION ? start_encrypting(rail) : PYXFER_OK;
}

pyxfer_status rail_receive_handshake(struct rail *rail, struct bytes body)
{
    struct error *error = &rail->connection->error;
    enum frame_type type = rail->in.header.type;
    if (type == FRAME_REFUSE && rail->is_initiator) {
        struct reader in = reader_of(body);
        return get_outcome(&in, error) ? error->status : wire_violation(error, "an empty refusal");
    }
    if (!rail->expected || (type == FRAME_JOIN ? FRAME_OPEN : type) != rail->expected)
        return wire_violation(error, "a frame that has no place in a handshake");
    rail->expected = type == FRAME_HELLO ? FRAME_OPEN : type == FRAME_CHALLENGE ? FRAME_WELCOME : 0;
    if (type == FRAME_HELLO)
        return negotiate(rail, body, error);
    if (type == FRAME_CHALLENGE
            ? negotiate(rail, body, error)
            : type != FRAME_HEARTBEAT && handshake_unseal(&rail->handshake, type, &body, error))
        return error->status;
    if (type == FRAME_WELCOME ? probe_start(rail)
                              : type == FRAME_HEARTBEAT && !probe_has_passed(rail))
        return PYXFER_OK;

    struct reader in = reader_of(body);
    domain_lock(rail->task.domain);
    pyxfer_status status =
        rail_has_failed(rail) ? PYXFER_OK : rail->ops->handshake(rail, type, &in, error);
    domain_unlock(rail->task.domain);
    return status;
}

pyxfer_status rail_receive_foreign(struct rail *rail)
{
    struct rail_input *in = &rail->in;
    struct error *error = &rail->connection->error;
    if (rail->is_initiator)
        return error_set(error, PYXFER_REFUSED,
                         "the other end does not speak pyxfer's protocol; both ends must run "
                         "pyxfer, and neither Mooncake nor NIXL");
    if (in->reading == READING_PREAMBLE) {
        size_t had = WIRE_PREAMBLE_SIZE - in->wanted.iov_len;
        memcpy(in->foreign, &in->header, had);
        in->wanted = (struct iovec){in->foreign + had, sizeof in->foreign - had};
        in->reading = READING_FOREIGN;
    }
    static const struct {
        enum refusal reason;
        const char *is;
    } callers[] = {
        [FOREIGN_MOONCAKE] = {REFUSAL_MOONCAKE, "runs Mooncake, and is no pyxfer engine"},
        [FOREIGN_NIXL] = {REFUSAL_NIXL, "runs NIXL, and is no pyxfer engine"},
        [FOREIGN_UCX] = {REFUSAL_NIXL, "speaks UCX, as NIXL does, and is no pyxfer engine"},
        [FOREIGN_OTHER] = {REFUSAL_OTHER_PROTOCOL, "does not speak pyxfer's protocol"},
    };
    enum foreign_caller caller =
        foreign_identify((struct bytes){in->foreign, sizeof in->foreign - in->wanted.iov_len});
    if (caller == FOREIGN_UNDECIDED)
        return PYXFER_OK;
    rail->handshake.refusal = callers[caller].reason;
    return error_set(error, PYXFER_REFUSED, "the caller %s; both ends must run pyxfer",
                     callers[caller].is);
}

static enum refusal reason_of(pyxfer_status status, enum refusal otherwise)
{
    switch (status) {
    case PYXFER_UNAUTHENTICATED:
        return REFUSAL_WRONG_SECRET;
    case PYXFER_TIMED_OUT:
        return REFUSAL_TIMED_OUT;
    case PYXFER_BUSY:
    case PYXFER_LIMIT:
    case PYXFER_NO_MEMORY:
        return REFUSAL_OVERLOADED;
    default:
        return otherwise;
    }
}

static void count_refusal(struct rail *rail, enum refusal reason, const struct error *why)
{
    refusals_add(&rail->context->refusals, reason, &rail->context->log,
                 rail->connection->remote_name, why->message);
    rail->is_refusing = true;
}

void rail_refuse(struct rail *rail)
{
    const struct error *why = &rail->connection->error;
    count_refusal(rail, reason_of(why->status, rail->handshake.refusal), why);
    size_t start = frame_begin(&rail->out.frames, FRAME_REFUSE, 0);
    put_outcome(&rail->out.frames, why);
    frame_end(&rail->out.frames, start);
}

void rail_count_if_dropped(struct rail *rail)
{
    if (rail->is_initiator || rail->is_up || rail->is_refusing || !rail->connection)
        return;
    /* A caller that hangs up, as a health probe does, has not been refused. */
    enum refusal reason = reason_of(rail->failure.status, REFUSAL_REASONS);
    if (reason != REFUSAL_REASONS)
        count_refusal(rail, reason, &rail->failure);
}

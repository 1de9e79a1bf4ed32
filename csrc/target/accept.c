#include "target/accept.h"

#include "base/process.h"
#include "base/text.h"
#include "session/connect_info.h"
#include "target/arrival.h"
#include "target/messages.h"
#include "target/regions.h"
#include "target/revocation.h"
#include "target/serve.h"

#include <stdlib.h>

static void session_ended(struct session *base, const struct error *why)
{
    rts_fail_all(incoming_of(base), why);
}

/* What an initiator gave up on must not be written after what it sends now. So its new session says
 * nothing, and thus shows no region, until those that have ended are gone. */
static bool must_wait(const struct incoming_session *session)
{
    EACH_INCOMING (older, session->target) {
        if (older == session)
            break;
        if (older->base.state == SESSION_ENDED &&
            older->base.identity.generation == session->base.identity.generation)
            return true;
    }
    return false;
}

static void session_destroy(struct session *base)
{
    struct incoming_session *session = incoming_of(base);
    arrivals_complete_fenced(session->target);
    timer_cancel(base->domain, &session->confirm_timer);
    EACH_INCOMING (other, session->target)
        if (other->base.holds_messages && !must_wait(other))
            session_release_messages(&other->base);
    writer_free(&session->destination);
    writer_free(&session->notification);
    free(session);
}

static struct incoming_session *find_session(const struct target *target, const uint8_t *token)
{
    EACH_INCOMING (session, target)
        if (secret_equal(session->base.identity.token, token, WIRE_TOKEN_SIZE))
            return session;
    return NULL;
}

static struct incoming_session *start_session(struct target *target)
{
    static const struct session_ops ops = {
        .message = target_receive_message, .ended = session_ended, .destroy = session_destroy};
    struct incoming_session *session = calloc(1, sizeof *session);
    if (!session)
        return NULL;
    session->target = target;
    list_init(&session->open_rts);
    list_init(&session->revoked_rts);
    list_init(&session->in_fencing);
    session_start(&session->base, &ops, target->context, &target->domain, &target->sessions);
    session->base.state = SESSION_OPEN;
    revocations_start(session);
    return session;
}

static void refuse_as_ended(struct rail *rail, const char *message, struct error *error)
{
    rail->handshake.refusal = REFUSAL_SESSION_ENDED;
    error_set(error, PYXFER_PEER_LOST, "%s", message);
}

/* `last` is the session that the initiator had before, if we still know it. */
static struct incoming_session *open_session(struct incoming_rail *rail, struct reader *in,
                                             struct incoming_session *last, struct error *error)
{
    struct identity identity;
    char address[MAX_ADDRESS_TEXT];
    get_identity(in, &rail->rail, &identity);
    get_text(in, address, sizeof address);
    struct incoming_session *session = NULL;
    if (in->failed || rail->rail.transport != CONTROL_TRANSPORT)
        wire_violation(error, "a malformed request for a session");
    else if (disconnects_find(&rail->target->disconnects, identity.name) >= rail->accepted)
        refuse_as_ended(&rail->rail, "the peer has disconnected this engine", error);
    else if (!random_fill(identity.token, WIRE_TOKEN_SIZE, error) &&
             !(session = start_session(rail->target)))
        error_no_memory(error);
    if (!session)
        return NULL;
    session->base.identity = identity;
    text_copy(session->base.address, sizeof session->base.address, address);
    if (last)
        session_end(&last->base, &(struct error){PYXFER_PEER_LOST, "it has connected again"});
    session->base.holds_messages = must_wait(session);
    return session;
}

static struct incoming_session *join_session(struct incoming_rail *incoming, uint64_t id,
                                             struct reader *in, struct incoming_session *session,
                                             struct error *error)
{
    struct rail *rail = &incoming->rail;
    struct session *known = incoming->member.session;
    unsigned transport = get_transport(in);
    rail->lane = get_u8(in);
    bool fits =
        transport == rail->transport ||
        (rail->transport == CONTROL_TRANSPORT && transport < MAX_TRANSPORTS &&
         rail->context->transports[transport] && transport_table[transport]->shares_listener);
    if (!session || session->base.state != SESSION_OPEN)
        refuse_as_ended(rail, "the peer has ended the session", error);
    else if (in->failed || !fits || (known && known != &session->base) ||
             session_find_rail(&session->base, id) != (known ? &incoming->member : NULL))
        wire_violation(error, "a malformed request to join");
    else if (!session_check_room(&session->base, error)) {
        rail->transport = transport;
        return session;
    }
    return NULL;
}

static void put_offers(struct writer *out, const struct context *context)
{
    uint8_t count = 0;
    for (unsigned index = 0; index < MAX_TRANSPORTS; index++)
        count += context->transports[index] != NULL;
    put_u8(out, count);
    for (unsigned index = 0; index < MAX_TRANSPORTS; index++)
        if (context->transports[index]) {
            struct writer offer = {0};
            transport_table[index]->offer(context->transports[index], &offer);
            put_text(out, transport_name(index));
            put_bytes(out, writer_bytes(&offer));
            out->failed |= offer.failed;
            writer_free(&offer);
        }
}

static pyxfer_status welcome(struct incoming_rail *incoming, bool opens, struct error *error)
{
    struct rail *rail = &incoming->rail;
    struct writer *out = &rail->out.frames;
    size_t start = frame_begin(out, FRAME_WELCOME, 0);
    if (opens) {
        const struct identity *peer = &incoming->member.session->identity;
        put_raw(out, peer->token, WIRE_TOKEN_SIZE);
        put_identity(out, rail->context);
        put_stamp(out);
        put_offers(out, rail->context);
        int64_t disconnected = disconnects_find(&incoming->target->disconnects, peer->name);
        if (disconnected)
            put_u64(out, (uint64_t)disconnected);
    }
    if (!handshake_seal(&rail->handshake, FRAME_WELCOME, out, start, error) &&
        !session_rail_up(&incoming->member, error))
        return PYXFER_OK;
    out->length = MIN(out->length, start);
    return error->status;
}

/* The welcome waits until all regions are announced, so that every answer follows them. */
static pyxfer_status announce_or_welcome(struct incoming_rail *incoming, struct error *error)
{
    incoming->owes_welcome = !regions_announce_some(incoming_of(incoming->member.session));
    if (!incoming->owes_welcome)
        return welcome(incoming, true, error);
    task_wake(&incoming->rail.task);
    return PYXFER_OK;
}

static pyxfer_status handshake(struct rail *rail, enum frame_type type, struct reader *in,
                               struct error *error)
{
    struct incoming_rail *incoming = incoming_rail_of(rail);
    uint64_t id = get_u64(in);
    uint8_t token[WIRE_TOKEN_SIZE];
    get_raw(in, token, sizeof token);
    struct incoming_session *named = find_session(incoming->target, token);
    struct incoming_session *session = type == FRAME_OPEN
                                           ? open_session(incoming, in, named, error)
                                           : join_session(incoming, id, in, named, error);
    if (!session)
        return error->status;
    list_remove(&incoming->member.node);
    session_add_rail(&session->base, &incoming->member, id);
    return type == FRAME_OPEN ? announce_or_welcome(incoming, error)
                              : welcome(incoming, false, error);
}

static pyxfer_status open_connection(struct rail *rail, struct error *error)
{
    struct transport *transport = rail->context->transports[rail->transport];
    struct writer blob = connect_info_take(&incoming_rail_of(rail)->member);
    pyxfer_status status =
        transport->ops->answer(transport, writer_bytes(&blob), &rail->connection, error);
    writer_free(&blob);
    return status;
}

static int set_up(struct rail *rail)
{
    struct incoming_rail *incoming = incoming_rail_of(rail);
    incoming->has_said_hello = rail->expected != FRAME_HELLO;
    if (!incoming->owes_welcome)
        return connect_info_exchange(&incoming->member);
    domain_lock(rail->task.domain);
    bool failed = !rail_has_failed(rail) && announce_or_welcome(incoming, &rail->connection->error);
    domain_unlock(rail->task.domain);
    return failed ? -1 : 1;
}

static void failed(struct rail *rail)
{
    struct session_rail *member = &incoming_rail_of(rail)->member;
    session_rail_failed(member);
    /* The rail that was to open it has failed before its welcome. */
    if (member->session && !member->session->message_rail)
        session_end(member->session, &rail->failure);
}

static void closed(struct rail *rail)
{
    struct incoming_rail *incoming = incoming_rail_of(rail);
    struct session *session = incoming->member.session;
    session_rail_closed(&incoming->member);
    serve_free(incoming);
    if (session && session->state == SESSION_OPEN)
        revocation_send_fenced(session, incoming->member.id, &rail->failure);
    arrivals_complete_fenced(incoming->target);
    domain_broadcast(rail->task.domain);
    free(incoming);
}

struct incoming_rail *incoming_rail_start(struct target *target, unsigned transport,
                                          struct connection *connection)
{
    static const struct rail_ops ops = {
        .open = open_connection,
        .set_up = set_up,
        .handshake = handshake,
        .frame = serve_receive_frame,
        .next_output = serve_next_output,
        .payload_done = serve_payload_done,
        .deferred_done = serve_deferred_done,
        .failed = failed,
        .closed = closed,
    };
    struct incoming_rail *incoming = calloc(1, sizeof *incoming);
    if (!incoming)
        return NULL;
    incoming->rail.transport = transport;
    incoming->rail.connection = connection;
    incoming->member.rail = &incoming->rail;
    incoming->target = target;
    incoming->accepted = clock_now();
    rail_start(&incoming->rail, &ops, target->context, &target->domain);
    return incoming;
}

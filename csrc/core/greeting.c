/* A rail's handshake, which opens a session or joins one. It is also the rail's probe. */
#include "base/process.h"
#include "base/text.h"
#include "core/registry.h"
#include "core/route.h"
#include "core/transfer.h"

#include <stdlib.h>
#include <string.h>

pyxfer_status greeting_start(struct rail *rail)
{
    put_raw(&rail->out, WIRE_PREAMBLE, WIRE_PREAMBLE_SIZE);
    rail->expected = rail->dialled ? FRAME_CHALLENGE : FRAME_HELLO;
    return rail->dialled ? handshake_write_hello(&rail->handshake, &rail->out, &rail->pipe->error)
                         : PYXFER_OK;
}

void greeting_refuse(struct rail *rail)
{
    const struct error *why = &rail->pipe->error;
    /* Health probes come all day, but a real peer that is turned away is worth hearing of. */
    log_write(&rail->engine->log, rail->reading == READING_PREAMBLE ? LOG_DEBUG : LOG_INFO,
              "refused a connection from %s: %s", rail->pipe->remote_name, why->message);
    size_t start = frame_begin(&rail->out, FRAME_REFUSE, 0);
    put_outcome(&rail->out, why);
    frame_end(&rail->out, start);
    rail->refusing = true;
}

static struct nic *find_nic(struct pyxfer_engine *engine, unsigned slot, const char *name)
{
    LIST_EACH (nic, &engine->nics, struct nic, node)
        if (nic->slot == slot && !strcmp(nic->name, name))
            return nic;
    struct nic *nic = calloc(1, sizeof *nic);
    if (nic) {
        nic->slot = slot;
        text_copy(nic->name, sizeof nic->name, name);
        list_append(&engine->nics, &nic->node);
    }
    return nic;
}

static void come_up(struct rail *rail)
{
    const struct pipe *pipe = rail->pipe;
    text_copy(rail->local_name, sizeof rail->local_name, pipe->local_name);
    text_copy(rail->remote_name, sizeof rail->remote_name, pipe->remote_name);
    text_copy(rail->detail, sizeof rail->detail, pipe->detail);
    rail->nic = rail_transport(rail) ? find_nic(rail->engine, rail->slot, pipe->local_name) : NULL;
    rail->is_up = true;
    rail->silence = rail->session->silence = 0;
    handshake_free(&rail->handshake);
    session_choose_carrier(rail->session);
}

static void put_engine(struct writer *out, const struct pyxfer_engine *engine)
{
    put_u64(out, engine->generation);
    put_text(out, engine->name);
}

static void get_engine(struct reader *in, const struct rail *rail, struct identity *identity)
{
    identity->generation = get_u64(in);
    get_text(in, identity->name, sizeof identity->name);
    identity->wire_version = rail->handshake.version;
}

/* ------------------------------------------------------------------------------ the dialler */

static pyxfer_status ask_to_enter(struct rail *rail, struct error *error)
{
    const struct session *session = rail->session;
    struct writer *out = &rail->out;
    enum frame_type type = session->state == SESSION_OPENING ? FRAME_OPEN : FRAME_JOIN;
    size_t start = frame_begin(out, type, 0);
    put_u64(out, rail->id);
    if (type == FRAME_OPEN) {
        put_raw(out, session->peer->identity.token, WIRE_TOKEN_SIZE);
        put_engine(out, rail->engine);
        put_text(out, rail->engine->address);
    } else {
        put_raw(out, session->identity.token, WIRE_TOKEN_SIZE);
        put_text(out, slot_name(rail->slot));
        put_u8(out, (uint8_t)rail->lane);
    }
    rail->expected = FRAME_WELCOME;
    return handshake_seal(&rail->handshake, type, out, start, error);
}

static pyxfer_status open_outgoing(struct rail *rail, struct reader *in, struct error *error)
{
    struct session *session = rail->session;
    struct pyxfer_peer *peer = session->peer;
    struct identity identity;
    get_raw(in, identity.token, WIRE_TOKEN_SIZE);
    get_engine(in, rail, &identity);
    peer_clock_read_stamp(&session->channel.clock, in);
    struct bytes offers[MAX_TRANSPORTS] = {0};
    for (unsigned count = get_u8(in); count; count--) {
        unsigned slot = get_slot(in);
        struct bytes offer = get_bytes(in);
        if (slot < MAX_TRANSPORTS)
            offers[slot] = offer;
    }
    if (in->failed)
        return wire_violation(error, "a malformed welcome");
    if (*peer->required_name && strcmp(identity.name, peer->required_name) != 0)
        return error_set(error, PYXFER_REFUSED, "the engine there is called '%.200s', not '%.200s'",
                         identity.name, peer->required_name);
    if (links_plan(session, offers, error))
        return error->status;
    peer->identity = session->identity = identity;
    session->state = SESSION_OPEN;
    return PYXFER_OK;
}

static pyxfer_status enter(struct rail *rail, struct reader *in, struct error *error)
{
    struct session *session = rail->session;
    bool opens = session->state == SESSION_OPENING;
    if (opens && open_outgoing(rail, in, error))
        return error->status;
    come_up(rail);
    link_gain_rail(rail);
    if (opens) {
        route_prepare(session);
        peer_advance_transfers(session->peer);
    }
    return PYXFER_OK;
}

/* ----------------------------------------------------------------------------- the acceptor */

static struct session *find_session(const struct pyxfer_engine *engine, const uint8_t *token)
{
    LIST_EACH (session, &engine->sessions, struct session, node)
        if (!session->outgoing && secret_equal(session->identity.token, token, WIRE_TOKEN_SIZE))
            return session;
    return NULL;
}

static void put_offers(struct writer *out, const struct pyxfer_engine *engine)
{
    uint8_t count = 0;
    for (unsigned slot = 0; slot < MAX_TRANSPORTS; slot++)
        count += engine->transports[slot] != NULL;
    put_u8(out, count);
    for (unsigned slot = 0; slot < MAX_TRANSPORTS; slot++)
        if (engine->transports[slot]) {
            struct writer offer = {0};
            transport_table[slot]->offer(engine->transports[slot], &offer);
            put_text(out, slot_name(slot));
            put_bytes(out, writer_bytes(&offer));
            out->failed |= offer.failed;
            writer_free(&offer);
        }
}

static struct session *open_incoming(struct rail *rail, struct reader *in, struct session *last,
                                     struct error *error)
{
    struct identity identity;
    char address[MAX_ADDRESS_TEXT];
    get_engine(in, rail, &identity);
    get_text(in, address, sizeof address);
    if (in->failed || rail->slot != CONTROL_SLOT) {
        wire_violation(error, "a malformed request for a session");
        return NULL;
    }
    if (random_fill(identity.token, WIRE_TOKEN_SIZE, error))
        return NULL;
    struct session *session = session_new(rail->engine, false);
    if (!session) {
        error_no_memory(error);
        return NULL;
    }
    session->state = SESSION_OPEN;
    session->identity = identity;
    text_copy(session->address, sizeof session->address, address);
    /* What the initiator gave up on must not land after what it sends now. */
    session->predecessor = last;
    if (last) {
        struct error why;
        error_set(&why, PYXFER_PEER_LOST, "it has connected again");
        session_end(last, &why);
    }
    registry_announce_all(session);
    return session;
}

static struct session *join(struct rail *rail, uint64_t id, struct reader *in,
                            struct session *session, struct error *error)
{
    unsigned slot = get_slot(in);
    rail->lane = get_u8(in);
    bool fits = slot == rail->slot ||
                (rail->slot == CONTROL_SLOT && slot < MAX_TRANSPORTS &&
                 rail->engine->transports[slot] && transport_table[slot]->shares_listener);
    if (!session || session->state != SESSION_OPEN)
        error_set(error, PYXFER_PEER_LOST, "the peer has ended the session");
    else if (in->failed || !fits || (rail->session && rail->session != session) ||
             rail_find(session, id) != (rail->session ? rail : NULL))
        wire_violation(error, "a malformed request to join");
    else if (!session_check_room(session, error)) {
        rail->slot = slot;
        return session;
    }
    return NULL;
}

static pyxfer_status admit(struct rail *rail, struct reader *in, struct error *error)
{
    struct pyxfer_engine *engine = rail->engine;
    uint64_t id = get_u64(in);
    uint8_t token[WIRE_TOKEN_SIZE];
    get_raw(in, token, sizeof token);
    bool opens = rail->header.type == FRAME_OPEN;
    struct session *named = find_session(engine, token);
    struct session *session =
        opens ? open_incoming(rail, in, named, error) : join(rail, id, in, named, error);
    if (!session)
        return error->status;
    engine->stranger_count -= !rail->session;
    rail->session = session;
    rail->id = id;
    list_move(&session->rails, &rail->node);

    size_t start = frame_begin(&rail->out, FRAME_WELCOME, 0);
    if (opens) {
        put_raw(&rail->out, session->identity.token, WIRE_TOKEN_SIZE);
        put_engine(&rail->out, engine);
        put_stamp(&rail->out);
        put_offers(&rail->out, engine);
    }
    pyxfer_status status =
        handshake_seal(&rail->handshake, FRAME_WELCOME, &rail->out, start, error);
    come_up(rail);
    return status;
}

pyxfer_status greeting_receive(struct rail *rail, struct bytes body)
{
    struct error *error = &rail->pipe->error;
    struct handshake *handshake = &rail->handshake;
    enum frame_type type = rail->header.type;
    if (type == FRAME_REFUSE && rail->dialled) {
        struct reader in = reader_of(body);
        return get_outcome(&in, error) ? error->status : wire_violation(error, "an empty refusal");
    }
    if ((type == FRAME_JOIN ? FRAME_OPEN : type) != rail->expected)
        return wire_violation(error, "a frame that has no place in a handshake");
    if (type == FRAME_HELLO) {
        rail->expected = FRAME_OPEN;
        return handshake_answer_hello(handshake, body, &rail->out, error);
    }
    if (type == FRAME_CHALLENGE ? handshake_read_challenge(handshake, body, error)
                                : handshake_unseal(handshake, type, &body, error))
        return error->status;

    struct reader in = reader_of(body);
    pyxfer_status status = PYXFER_OK;
    engine_lock(rail->engine);
    if (!rail->dead)
        status = type == FRAME_CHALLENGE ? ask_to_enter(rail, error)
                 : type == FRAME_WELCOME ? enter(rail, &in, error)
                                         : admit(rail, &in, error);
    engine_unlock(rail->engine);
    return status;
}

#include "initiator/connect.h"

#include "initiator/failover.h"
#include "initiator/request.h"
#include "initiator/route.h"
#include "initiator/transfer.h"
#include "session/connect_info.h"

#include <stdlib.h>
#include <string.h>

static struct outgoing_session *session_of(struct rail *rail)
{
    return outgoing_of(outgoing_rail_of(rail)->member.session);
}

static pyxfer_status open_connection(struct rail *rail, struct error *error)
{
    const struct pyxfer_peer *peer = session_of(rail)->peer;
    if (peer->secret.key)
        rail->handshake.secret = &peer->secret;
    return path_open_connection(&session_of(rail)->paths, outgoing_rail_of(rail), error);
}

static int set_up(struct rail *rail)
{
    struct outgoing_rail *outgoing = outgoing_rail_of(rail);
    int64_t before = outgoing->member.probe_from;
    int progress = connect_info_exchange(&outgoing->member);
    if (outgoing->member.probe_from != before) {
        struct path_set *paths = &session_of(rail)->paths;
        domain_lock(rail->task.domain);
        path_time_probe(paths, &paths->candidates[outgoing->path], outgoing->member.probe_from);
        domain_unlock(rail->task.domain);
    }
    return progress;
}

static pyxfer_status open_or_join(struct rail *rail, struct error *error)
{
    const struct outgoing_session *session = session_of(rail);
    struct writer *out = &rail->out.frames;
    enum frame_type type = session->has_opened ? FRAME_JOIN : FRAME_OPEN;
    size_t start = frame_begin(out, type, 0);
    put_u64(out, outgoing_rail_of(rail)->member.id);
    put_raw(out, session->peer->identity.token, WIRE_TOKEN_SIZE);
    if (type == FRAME_OPEN) {
        put_identity(out, rail->context);
        put_text(out, rail->context->address);
    } else {
        put_text(out, transport_name(rail->transport));
        put_u8(out, (uint8_t)rail->lane);
    }
    return handshake_seal(&rail->handshake, type, out, start, error);
}

/* `disconnected` is when the target last disconnected this engine, by our clock, or 0. */
static pyxfer_status read_welcome(struct rail *rail, struct reader *in, int64_t *disconnected,
                                  struct error *error)
{
    struct outgoing_session *session = session_of(rail);
    struct pyxfer_peer *peer = session->peer;
    struct identity identity;
    get_raw(in, identity.token, WIRE_TOKEN_SIZE);
    get_identity(in, rail, &identity);
    peer_clock_read_stamp(&session->base.channel.clock, in);
    struct bytes offers[MAX_TRANSPORTS] = {0};
    for (unsigned count = get_u8(in); count; count--) {
        unsigned transport = get_transport(in);
        struct bytes offer = get_bytes(in);
        if (transport < MAX_TRANSPORTS)
            offers[transport] = offer;
    }
    if (in->rest.length)
        *disconnected = peer_clock_read_past(&session->base.channel.clock, in,
                                             session->paths.candidates->since);
    if (in->failed)
        return wire_violation(error, "a malformed welcome");
    if (*peer->required_name && strcmp(identity.name, peer->required_name) != 0)
        return error_set(error, PYXFER_REFUSED, "the engine there is called '%.200s', not '%.200s'",
                         identity.name, peer->required_name);
    if (peer->required_generation && identity.generation != peer->required_generation)
        return error_set(error, PYXFER_REFUSED, "another engine, '%.200s', has started there since",
                         identity.name);
    if (paths_plan(&session->paths, offers, identity.features, error))
        return error->status;
    peer->identity = session->base.identity = identity;
    return PYXFER_OK;
}

static bool transfer_is_ping(const struct transfer *transfer)
{
    return !transfer->batch.bytes && !transfer->commit_flags;
}

/* Only now do we know whether either end has disconnected the other in the meantime. */
static void start_transfers(struct pyxfer_peer *peer, int64_t by_peer)
{
    static const struct error ours = {PYXFER_CANCELLED, "this engine disconnected it"};
    static const struct error theirs = {PYXFER_PEER_LOST, "the peer has disconnected this engine"};
    int64_t by_us = disconnects_find(&peer->disconnects, peer->identity.name);
    disconnects_clear(&peer->disconnects);
    LIST_EACH (transfer, &peer->transfers, struct transfer, node)
        if (transfer->handle.submitted <= by_us)
            transfer_end(transfer, &ours);
        else if (transfer->handle.submitted <= by_peer && !transfer_is_ping(transfer))
            transfer_end(transfer, &theirs);
        else
            transfer_advance(transfer);
}

static pyxfer_status handshake(struct rail *rail, enum frame_type type, struct reader *in,
                               struct error *error)
{
    if (type == FRAME_CHALLENGE)
        return open_or_join(rail, error);
    struct outgoing_session *session = session_of(rail);
    struct outgoing_rail *outgoing = outgoing_rail_of(rail);
    bool opens = !session->has_opened;
    int64_t disconnected = 0;
    if ((opens && read_welcome(rail, in, &disconnected, error)) ||
        session_rail_up(&outgoing->member, error))
        return error->status;
    session->has_opened = true;
    session->base.state = SESSION_OPEN;
    path_came_up(&session->paths, &session->paths.candidates[outgoing->path]);
    schedule_reroute(session);
    if (opens) {
        route_prepare(session);
        start_transfers(session->peer, disconnected);
    }
    return PYXFER_OK;
}

static void failed(struct rail *rail)
{
    session_rail_failed(&outgoing_rail_of(rail)->member);
}

static void closed(struct rail *rail)
{
    struct outgoing_rail *outgoing = outgoing_rail_of(rail);
    session_rail_closed(&outgoing->member);
    failover_rail_closed(session_of(rail), outgoing);
    expansion_free(&outgoing->sending.expansion);
    expansion_free(&outgoing->receiving.expansion);
    free(outgoing);
}

const struct rail_ops outgoing_rail_ops = {
    .open = open_connection,
    .set_up = set_up,
    .handshake = handshake,
    .frame = request_receive_frame,
    .next_output = request_next_output,
    .payload_done = request_payload_done,
    .deferred_begins = request_deferred_begins,
    .deferred_done = request_deferred_done,
    .reap = request_reap,
    .failed = failed,
    .closed = closed,
};

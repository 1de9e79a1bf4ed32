/* What each of a session's messages does when it arrives. */
#include "core/arrival.h"
#include "core/notification.h"
#include "core/registry.h"
#include "core/route.h"
#include "core/transfer.h"
#include "core/withdrawal.h"

static pyxfer_status pass_introduction(struct rail *rail, struct bytes blob, struct error *error)
{
    rail->introduction.length = 0;
    put_raw(&rail->introduction, blob.data, blob.length);
    rail_kick(rail);
    return rail->introduction.failed ? error_no_memory(error) : PYXFER_OK;
}

static pyxfer_status receive_introduction(struct session *session, struct reader *in,
                                          struct error *error)
{
    struct pyxfer_engine *engine = session->engine;
    uint64_t id = get_u64(in);
    unsigned slot = get_slot(in);
    struct bytes blob = get_bytes(in);
    struct rail *rail = rail_find(session, id);
    if (in->failed || blob.length > MAX_BLOB || slot >= MAX_TRANSPORTS ||
        !engine->transports[slot] || !transport_table[slot]->answer || (rail && !session->outgoing))
        return wire_violation(error, "a malformed introduction");
    if (session->outgoing)
        return rail ? pass_introduction(rail, blob, error) : PYXFER_OK;
    if (session_check_room(session, error))
        return error->status;
    rail = rail_new(engine, session, slot, NULL);
    if (!rail)
        return error_no_memory(error);
    rail->id = id;
    rail->born = engine->last_serial;
    return pass_introduction(rail, blob, error);
}

static void receive_commit(struct session *session, struct reader *in, const struct error *flush)
{
    struct pyxfer_engine *engine = session->engine;
    uint64_t id = get_u64(in);
    unsigned flags = get_u8(in);
    struct bytes notification = get_bytes(in);
    in->failed |= notification.length > PYXFER_MAX_NOTIFICATION;
    if (in->failed)
        return;
    struct error error = *flush;
    bool failed = error.status || (flags & COMMIT_CLAIMED && claim_check(session, id, &error)) ||
                  (flags & COMMIT_NOTIFIES &&
                   notification_deliver(engine, session->identity.name, notification, &error));
    struct writer *out = session_begin(session, MESSAGE_COMMITTED);
    put_u64(out, id);
    put_outcome(out, failed ? &error : NULL);
    session_send(session);
    if (!failed && flags & COMMIT_CLAIMED)
        claim_commit(session, id);
}

/* The rail's teardown answers, as only then can nothing more land. */
static void receive_fence(struct session *session, uint64_t id)
{
    struct error why;
    error_set(&why, PYXFER_PEER_LOST, "the initiator gave the rail up");
    struct rail *rail = rail_find(session, id);
    if (rail)
        rail_fail(rail, &why);
    else
        session_send_fenced(session, id, &why);
}

static pyxfer_status receive_at_target(struct session *session, enum message_kind kind,
                                       struct reader *in, struct error *error)
{
    uint64_t number = get_u64(in);
    switch (kind) {
    case MESSAGE_SYNC:
        session_send_number(session, MESSAGE_SYNCED, number);
        return PYXFER_OK;
    case MESSAGE_CLAIM: {
        uint64_t request = get_u64(in);
        bool more = get_u8(in);
        return in->failed ? PYXFER_OK : claim_open(session, number, request, more, error);
    }
    case MESSAGE_ABORT:
        get_outcome(in, error);
        claim_abort(session, number, error);
        return PYXFER_OK;
    case MESSAGE_FENCE:
        receive_fence(session, number);
        return PYXFER_OK;
    case MESSAGE_WITHDRAWN:
        withdrawal_confirm(session, number);
        return PYXFER_OK;
    default:
        return wire_violation(error, "a message that a target does not take");
    }
}

static void receive_withdrawal(struct session *session, enum message_kind kind, struct reader *in)
{
    session->withdrawn = get_u64(in);
    uint64_t key = get_u64(in);
    struct error why;
    get_outcome(in, &why);
    why.status = PYXFER_REVOKED;
    if (kind == MESSAGE_WITHDRAW_REGION)
        registry_forget(session, key);
    else
        peer_end_granted(session->peer, key, &why);
    transfers_confirm(session);
}

static pyxfer_status receive_at_initiator(struct session *session, enum message_kind kind,
                                          struct reader *in, struct error *error)
{
    switch (kind) {
    case MESSAGE_REGION:
        return registry_learn(session, in, error);
    case MESSAGE_SYNCED:
    case MESSAGE_GRANTED:
    case MESSAGE_COMMITTED:
        transfer_answer(session, kind, in);
        return PYXFER_OK;
    case MESSAGE_FENCED: {
        uint64_t id = get_u64(in);
        get_outcome(in, error);
        link_fenced(session, id, error);
        return PYXFER_OK;
    }
    case MESSAGE_WITHDRAW_REGION:
    case MESSAGE_WITHDRAW_GRANT:
        receive_withdrawal(session, kind, in);
        return PYXFER_OK;
    default:
        return wire_violation(error, "a message that an initiator does not take");
    }
}

void session_prepare(struct session *session, struct bytes body, struct error *outcome)
{
    struct reader in = reader_of(body);
    get_u64(&in); /* its position: flushing for a repeat does no harm */
    bool commits = get_u8(&in) == MESSAGE_COMMIT;
    get_u64(&in);
    if (commits && get_u8(&in) & COMMIT_FLUSHES)
        device_flush_remote_writes(session->engine->devices, outcome);
}

pyxfer_status session_receive(struct session *session, struct bytes body,
                              const struct error *prepared, struct error *error)
{
    struct reader in = reader_of(body);
    pyxfer_status status = channel_accept(&session->channel, &in, error);
    if (status)
        return status == PYXFER_PENDING ? PYXFER_OK : status;
    enum message_kind kind = get_u8(&in);
    if (kind == MESSAGE_COMMIT && !session->outgoing)
        receive_commit(session, &in, prepared);
    else
        status = kind == MESSAGE_INTRODUCE ? receive_introduction(session, &in, error)
                 : session->outgoing       ? receive_at_initiator(session, kind, &in, error)
                                           : receive_at_target(session, kind, &in, error);
    return !status && in.failed ? wire_violation(error, "a malformed message") : status;
}

#include "target/messages.h"

#include "session/connect_info.h"
#include "target/accept.h"
#include "target/arrival.h"
#include "target/revocation.h"

#include <pyxfer_private.h>

static pyxfer_status receive_connect_info(struct incoming_session *session, struct reader *in,
                                          struct error *error)
{
    struct connect_info info;
    if (connect_info_read(&session->base, in, &info, error) ||
        session_check_room(&session->base, error))
        return error->status;
    if (session_find_rail(&session->base, info.rail_id))
        return wire_violation(error, "a rail that is connected twice");
    struct incoming_rail *rail = incoming_rail_start(session->target, info.transport, NULL);
    if (!rail)
        return error_no_memory(error);
    rail->last_revocation = session->base.context->last_serial;
    session_add_rail(&session->base, &rail->member, info.rail_id);
    return connect_info_deliver(&rail->member, info.blob, error);
}

/* Parts come from one transfer at a time. One that has ended halfway has left its own behind. */
static void follow_notifier(struct incoming_session *session, uint64_t id)
{
    if (session->notifier != id)
        writer_free(&session->notification);
    session->notifier = id;
}

static void receive_notification_part(struct incoming_session *session, uint64_t id,
                                      struct reader *in)
{
    follow_notifier(session, id);
    struct bytes part = get_bytes(in);
    in->failed |= !session->base.context->notifications.accepts_all ||
                  session->notification.length + part.length > PYXFER_LENIENT_MAX_NOTIFICATION;
    if (!in->failed)
        put_raw(&session->notification, part.data, part.length);
}

static pyxfer_status deliver(struct incoming_session *session, uint64_t id, struct bytes last,
                             struct error *error)
{
    struct context *context = session->base.context;
    follow_notifier(session, id);
    if (session->notification.failed)
        return error_no_memory(error);
    return notifications_add(&context->notifications, session->base.identity.name,
                             writer_bytes(&session->notification), last, error);
}

static void receive_commit(struct incoming_session *session, uint64_t id, struct reader *in,
                           const struct error *flush)
{
    unsigned flags = get_u8(in);
    struct bytes notification = get_bytes(in);
    bool tells_bytes = flags & COMMIT_HAS_REQUEST && session_has(&session->base, FEATURE_REQUESTS);
    uint64_t bytes = tells_bytes ? get_u64(in) : 0;
    in->failed |= notification.length > PYXFER_MAX_NOTIFICATION;
    if (in->failed)
        return;
    struct error error = *flush;
    /* A commit does not name its regions. Once the initiator has confirmed, it has ended those
     * transfers that used the old pages. */
    if (flags & COMMIT_FLUSHES && session->confirmed < session->remapped)
        error_set(&error, PYXFER_STALE, "the peer's GPU memory was remapped in mid-transfer");
    bool failed = error.status || (flags & COMMIT_HAS_REQUEST && rts_check(session, id, &error)) ||
                  (flags & COMMIT_NOTIFIES && deliver(session, id, notification, &error));
    if (session->notifier == id)
        writer_free(&session->notification);
    struct writer *out = session_begin(&session->base, MESSAGE_COMMITTED);
    put_u64(out, id);
    put_outcome(out, failed ? &error : NULL);
    session_send(&session->base);
    if (!failed && flags & COMMIT_HAS_REQUEST)
        rts_commit(session, id, bytes, flags & COMMIT_IS_LAST);
}

static pyxfer_status receive_rts(struct incoming_session *session, uint64_t id, struct reader *in,
                                 struct error *error)
{
    uint64_t number = get_u64(in);
    bool more = get_u8(in);
    char text[REQUEST_TEXT_SIZE];
    *text = '\0';
    if (session_has(&session->base, FEATURE_REQUESTS))
        get_text(in, text, sizeof text);
    return in->failed ? PYXFER_OK
                      : rts_open(session, id, request_id(number, *text ? text : NULL), more, error);
}

/* Closing the rail answers, as only then can nothing more be written. */
static void receive_fence(struct session *session, uint64_t id)
{
    static const struct error why = {PYXFER_PEER_LOST, "the initiator gave the rail up"};
    struct session_rail *member = session_find_rail(session, id);
    if (member)
        rail_fail(member->rail, &why);
    else
        revocation_send_fenced(session, id, &why);
}

pyxfer_status target_receive_message(struct session_rail *via, enum message_kind kind,
                                     struct reader *in, struct error *error)
{
    struct incoming_session *session = incoming_of(via->session);
    if (kind == MESSAGE_CONNECT_INFO)
        return receive_connect_info(session, in, error);
    uint64_t number = get_u64(in);
    switch (kind) {
    case MESSAGE_SYNC:
        session_send_number(&session->base, MESSAGE_SYNCED, number);
        return PYXFER_OK;
    case MESSAGE_REQUEST_TO_SEND:
        return receive_rts(session, number, in, error);
    case MESSAGE_DESTINATION: {
        unsigned flags = get_u8(in);
        struct bytes chunk = get_bytes(in);
        return in->failed ? PYXFER_OK : rts_describe(session, number, flags, chunk, error);
    }
    case MESSAGE_NOTIFICATION_PART:
        receive_notification_part(session, number, in);
        return PYXFER_OK;
    case MESSAGE_COMMIT:
        receive_commit(session, number, in, &incoming_rail_of(via->rail)->flush);
        return PYXFER_OK;
    case MESSAGE_ABORT:
        get_outcome(in, error);
        rts_abort(session, number, error);
        return PYXFER_OK;
    case MESSAGE_FENCE:
        receive_fence(&session->base, number);
        return PYXFER_OK;
    case MESSAGE_REVOKE_CONFIRMED:
        revocation_confirm(session, number);
        arrivals_complete_fenced(session->target);
        return PYXFER_OK;
    default:
        return wire_violation(error, "a message that a target does not take");
    }
}

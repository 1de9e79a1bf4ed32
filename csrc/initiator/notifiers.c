#include "initiator/notifiers.h"

#define MOST_BACKLOG (8 * MIB)

static struct transfer *first_notifier(struct outgoing_session *session)
{
    return LIST_FRONT(&session->notifiers, struct transfer, in_notifiers);
}

static void advance_by(struct transfer *transfer, int64_t due)
{
    timer_set_by(transfer->handle.domain, &transfer->handle.timer, due);
}

void notifier_leave(struct transfer *transfer)
{
    if (list_empty(&transfer->in_notifiers))
        return;
    list_remove(&transfer->in_notifiers);
    struct transfer *next = first_notifier(transfer->session);
    if (next)
        advance_by(next, clock_now());
}

bool notifier_send_parts(struct transfer *transfer)
{
    struct outgoing_session *session = transfer->session;
    if (!(transfer->flags & PYXFER_LENIENT && transfer->commit_flags & COMMIT_NOTIFIES))
        return true;
    if (list_empty(&transfer->in_notifiers))
        list_append(&session->notifiers, &transfer->in_notifiers);
    if (first_notifier(session) != transfer)
        return false;
    while (channel_backlog(&session->base.channel) < MOST_BACKLOG) {
        if (transfer->notification_length - transfer->notified <= PYXFER_MAX_NOTIFICATION) {
            notifier_leave(transfer);
            return true;
        }
        put_bytes(
            transfer_begin_question(transfer, MESSAGE_NOTIFICATION_PART),
            (struct bytes){transfer->notification + transfer->notified, PYXFER_MAX_NOTIFICATION});
        session_send(&session->base);
        transfer->notified += PYXFER_MAX_NOTIFICATION;
    }
    advance_by(transfer, clock_now() + POLL_INTERVAL);
    return false;
}

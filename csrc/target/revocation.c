#include "target/revocation.h"

#define CONFIRM_TIME (200 * MILLISECOND)

/* A rail made later is safe: the initiator reads of the revocation before it can use the rail. */
static bool can_still_write(struct rail *rail, uint64_t number)
{
    return rail_transport(rail) && rail_transport(rail)->one_sided &&
           incoming_rail_of(rail)->last_revocation < number;
}

static void confirmation_is_late(struct timer *timer)
{
    static const struct error why = {PYXFER_REVOKED, "reset, to fence memory that was revoked"};
    struct incoming_session *session = CONTAINER_OF(timer, struct incoming_session, confirm_timer);
    session->is_overdue = true;
    SESSION_EACH_RAIL (member, &session->base)
        if (can_still_write(member->rail, session->revoked))
            rail_fail(member->rail, &why);
    domain_broadcast(session->base.domain);
}

void revocations_start(struct incoming_session *session)
{
    session->revoked = session->confirmed = session->base.context->last_serial;
    session->confirm_timer.fire = confirmation_is_late;
}

uint64_t revocation_send(struct incoming_session *session, enum message_kind kind, uint64_t key,
                         const struct error *why)
{
    struct writer *out = session_begin(&session->base, kind);
    put_u64(out, session->revoked = ++session->base.context->last_serial);
    put_u64(out, key);
    put_outcome(out, why);
    session_send(&session->base);
    timer_set_by(session->base.domain, &session->confirm_timer,
                 clock_now() + (session->is_overdue ? 0 : CONFIRM_TIME));
    return session->revoked;
}

void revocation_confirm(struct incoming_session *session, uint64_t number)
{
    if (number <= session->confirmed || number > session->revoked)
        return;
    struct domain *domain = session->base.domain;
    session->confirmed = number;
    session->is_overdue = false;
    if (number == session->revoked)
        timer_cancel(domain, &session->confirm_timer);
    else
        timer_set(domain, &session->confirm_timer, clock_now() + CONFIRM_TIME);
    domain_broadcast(domain);
}

bool revocation_is_fenced(const struct incoming_session *session, uint64_t number)
{
    /* A confirmation says nothing of packets that a failed rail has left in the network. */
    SESSION_EACH_RAIL (member, &session->base)
        if (can_still_write(member->rail, number) &&
            (rail_has_failed(member->rail) || session->confirmed < number))
            return false;
    return true;
}

bool revocation_is_awaited(const struct incoming_session *session, uint64_t number)
{
    return session->base.state == SESSION_OPEN && !session->is_overdue &&
           session->confirmed < MIN(number, session->revoked);
}

void revocation_send_fenced(struct session *session, uint64_t rail_id, const struct error *why)
{
    struct writer *out = session_begin(session, MESSAGE_FENCED);
    put_u64(out, rail_id);
    put_outcome(out, why);
    session_send(session);
}

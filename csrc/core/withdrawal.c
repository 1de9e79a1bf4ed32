#include "core/withdrawal.h"

#include "core/rail.h"
#include "core/timer.h"

#define CONFIRM_TIME (200 * MILLISECOND)

/* A rail made later is safe: the initiator reads of the withdrawal before it can use the rail. */
static bool can_still_write(const struct rail *rail, uint64_t number)
{
    return rail_transport(rail) && rail_transport(rail)->one_sided && rail->born < number;
}

static void reset_rails(struct session *session)
{
    struct error why;
    error_set(&why, PYXFER_REVOKED, "reset, to fence memory that was withdrawn");
    LIST_EACH (rail, &session->rails, struct rail, node)
        if (can_still_write(rail, session->withdrawn))
            rail_fail(rail, &why);
}

uint64_t withdrawal_send(struct session *session, enum message_kind kind, uint64_t key,
                         const struct error *why)
{
    struct pyxfer_engine *engine = session->engine;
    struct writer *out = session_begin(session, kind);
    put_u64(out, session->withdrawn = ++engine->last_serial);
    put_u64(out, key);
    put_outcome(out, why);
    session_send(session);
    if (session->overdue || session->confirm_due == NEVER)
        timer_set(engine,
                  session->confirm_due = clock_now() + (session->overdue ? 0 : CONFIRM_TIME));
    return session->withdrawn;
}

void withdrawal_confirm(struct session *session, uint64_t number)
{
    if (number <= session->confirmed || number > session->withdrawn)
        return;
    session->confirmed = number;
    session->overdue = false;
    session->confirm_due = number == session->withdrawn ? NEVER : clock_now() + CONFIRM_TIME;
    timer_set(session->engine, session->confirm_due);
    engine_settle(session->engine);
}

void withdrawal_check_deadline(struct session *session, int64_t now)
{
    if (!timer_is_due(session->engine, session->confirm_due, now))
        return;
    session->confirm_due = NEVER;
    session->overdue = true;
    reset_rails(session);
    engine_announce(session->engine);
}

bool withdrawal_is_fenced(const struct session *session, uint64_t number)
{
    /* A confirmation says nothing of packets that a failed rail has left in the network. */
    LIST_EACH (rail, &session->rails, struct rail, node)
        if (can_still_write(rail, number) && (rail->dead || session->confirmed < number))
            return false;
    return true;
}

bool withdrawal_is_awaited(const struct session *session, uint64_t number)
{
    return session->state == SESSION_OPEN && !session->overdue &&
           session->confirmed < MIN(number, session->withdrawn);
}

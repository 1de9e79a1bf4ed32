#include "session/liveness.h"

#define FEWEST_TICKS_TO_LOSE 12
#define IDLE_PING_TICKS 16
/* A rail is blamed for its silence only while the peer has lately been heard on another. */
#define LATELY_TICKS 6
#define BLAME_TIME (2500 * MILLISECOND)

static int64_t tick_length(const struct session *session)
{
    return MAX(MIN(LONGEST_TICK, session->context->settings.peer_timeout / FEWEST_TICKS_TO_LOSE),
               MILLISECOND);
}

/* On multiples of its length, so that one wake-up serves all sessions. */
void liveness_start(struct session *session)
{
    int64_t tick = tick_length(session);
    timer_set(session->domain, &session->timer, ((clock_now() + tick / 2) / tick + 1) * tick);
}

int64_t liveness_earliest_loss(const struct session *session)
{
    return clock_now() + session->context->settings.peer_timeout -
           (session->silent_ticks + 2) * tick_length(session);
}

void liveness_send_heartbeat(struct session_rail *member)
{
    if (member->rail->is_up && !rail_has_failed(member->rail)) {
        member->owes_heartbeat = true;
        task_wake(&member->rail->task);
    }
}

void liveness_ping(struct session_rail *member)
{
    if (member->rail->is_up && !member->is_pinged) {
        member->is_pinged = member->wants_answer = true;
        liveness_send_heartbeat(member);
    }
}

static void judge_rail(struct session_rail *member, int64_t tick)
{
    struct session *session = member->session;
    struct rail *rail = member->rail;
    bool has_sent = atomic_exchange(&rail->has_sent, false);
    if (member->unreported.written || member->unreported.read)
        liveness_send_heartbeat(member);
    if (!member->silent_ticks) {
        /* The peer's ping may be stuck behind the very bytes that we are getting. */
        if (!has_sent && !session->is_initiator)
            liveness_send_heartbeat(member);
        return;
    }
    bool owes_answer = !rail->is_up || member->is_pinged || member->has_slices;
    if (owes_answer && session->silent_ticks < LATELY_TICKS)
        member->blamed_ticks++;
    if (member->blamed_ticks * tick > (rail->is_up ? BLAME_TIME : HANDSHAKE_TIME))
        rail_fail(rail, &(struct error){PYXFER_PEER_LOST,
                                        "no answer, though the peer answers on another rail"});
    /* The initiator asks first, so that an idle pair exchanges one ping and not two. */
    unsigned ping_ticks = member == session->message_rail ? PING_TICKS : IDLE_PING_TICKS;
    if (member->silent_ticks >= ping_ticks + 2 * !session->is_initiator ||
        session->silent_ticks >= PING_TICKS + 2U + !session->is_initiator)
        liveness_ping(member);
}

void liveness_tick(struct session *session)
{
    liveness_start(session);
    session->silent_ticks++;
    SESSION_EACH_RAIL (member, session) {
        member->silent_ticks++;
        if (atomic_exchange(&member->rail->has_received, false) && member->rail->is_up) {
            session->silent_ticks = member->silent_ticks = member->blamed_ticks = 0;
            member->is_pinged = false;
        }
    }
    int64_t tick = tick_length(session), limit = session->context->settings.peer_timeout;
    if (session->silent_ticks * tick > limit) {
        struct error why;
        error_set(&why, session->state == SESSION_OPENING ? PYXFER_TIMED_OUT : PYXFER_PEER_LOST,
                  "it has been silent for %.3g s", clock_seconds(limit));
        session_end(session, &why);
    }
    if (session->state != SESSION_OPEN)
        return;
    SESSION_EACH_RAIL (member, session)
        judge_rail(member, tick);
    if (session->message_rail && session->channel.reported != session->channel.received)
        liveness_send_heartbeat(session->message_rail);
    if (session->ops->tick)
        session->ops->tick(session);
}

#include "session/liveness.h"

#include "session/stall.h"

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

int64_t liveness_time_run(const struct session *session, unsigned ticks, int64_t elapsed)
{
    return MIN(elapsed, (session->ticks - ticks + 1) * tick_length(session));
}

int64_t liveness_write_expiry(struct session *session, int64_t deadline, int64_t delay, int64_t now)
{
    int64_t timeout = session->context->settings.peer_timeout;
    int64_t earliest_loss = now + timeout - (session->silent_ticks + 2) * tick_length(session);
    if (delay < timeout / 8)
        return MIN(deadline, MAX(earliest_loss, session->kept_until));
    int64_t expiry = MIN(deadline, earliest_loss + 2 * delay);
    session->kept_until = MAX(session->kept_until, expiry);
    return expiry;
}

static bool take_flag(atomic_bool *flag)
{
    return *flag && atomic_exchange(flag, false);
}

struct rail_activity liveness_take_activity(struct session_rail *member)
{
    struct rail *rail = member->rail;
    struct rail_activity activity = {.received = take_flag(&rail->has_received) && rail->is_up,
                                     .received_data = take_flag(&rail->has_received_data),
                                     .sent = take_flag(&rail->has_sent)};
    member->activity.received |= activity.received;
    member->activity.received_data |= activity.received_data;
    member->activity.sent |= activity.sent;
    member->is_pinged &= !activity.received;
    return activity;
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

/* Whether the peer has lately been heard on another rail. Data on the same link is poor evidence
 * against another lane, whose answer may be queued behind it. */
static bool has_witness(const struct session_rail *member)
{
    const struct rail *rail = member->rail;
    SESSION_EACH_RAIL (other, member->session)
        if (other != member && other->rail->is_up && other->silent_ticks < LATELY_TICKS &&
            (other->rail->network_path != rail->network_path ||
             other->rail->transport != rail->transport))
            return true;
    return false;
}

static int64_t longest_round_trip(const struct session_rail *member)
{
    int64_t longest = member->slice_time;
    SESSION_EACH_RAIL (other, member->session)
        if (other->rail->network_path == member->rail->network_path)
            longest = MAX(longest, other->rail->sample.round_trip);
    return longest;
}

/* This catches what stall.c cannot: one connection that is dead while its link works. */
static bool is_to_blame(struct session_rail *member)
{
    struct rail *rail = member->rail;
    if (!rail->is_up)
        return member->session->silent_ticks < LATELY_TICKS && clock_now() >= member->probe_from;
    /* Within a host, a connection is either closed or working, however slowly. */
    if (!rail->network_path || !(member->is_pinged || member->has_slices))
        return false;
    if (member->sampled_bytes != rail->sample.bytes)
        member->blamed_ticks = 0;
    member->sampled_bytes = rail->sample.bytes;
    SESSION_EACH_RAIL (other, member->session)
        if (other->rail->network_path == rail->network_path)
            rail_request_sample(other->rail);
    return has_witness(member);
}

static void judge_rail(struct session_rail *member, int64_t tick)
{
    struct session *session = member->session;
    struct rail *rail = member->rail;
    struct rail_activity activity = member->activity;
    member->activity = (struct rail_activity){0};
    if (member->unreported.written || member->unreported.read)
        liveness_send_heartbeat(member);
    if (activity.received_data || member->has_slices || (activity.sent && activity.received))
        stall_watch(session);
    if (!member->silent_ticks) {
        /* The peer's ping may be stuck behind the very bytes that we are getting. */
        if (!activity.sent && (activity.received_data || !session->is_initiator))
            liveness_send_heartbeat(member);
        return;
    }
    member->blamed_ticks += is_to_blame(member);
    if (member->blamed_ticks &&
        member->blamed_ticks * tick >
            (rail->is_up ? BLAME_TIME + 2 * longest_round_trip(member) : HANDSHAKE_TIME))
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
    session->ticks++;
    session->silent_ticks++;
    SESSION_EACH_RAIL (member, session) {
        member->silent_ticks++;
        liveness_take_activity(member);
        if (member->activity.received)
            session->silent_ticks = member->silent_ticks = member->blamed_ticks = 0;
    }
    int64_t tick = tick_length(session), limit = session->context->settings.peer_timeout;
    if (session->silent_ticks * tick > limit && clock_now() >= session->kept_until) {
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
    stall_tick(session);
    if (session->ops->tick)
        session->ops->tick(session);
}

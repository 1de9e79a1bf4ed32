#include "session/stall.h"

#include "session/liveness.h"

#define ROUND_TIME (4 * MILLISECOND)
/* Besides twice the link's own round trip. TCP at 1 Mbit/s acknowledges every 24 ms. */
#define STALL_TIME (28 * MILLISECOND)
/* Linux holds an acknowledgement back for 40 ms and a tick, if its application does not answer. */
#define DELAYED_STALL_TIME (54 * MILLISECOND)
/* In the first rounds of a stall, a heartbeat follows what was sent. After a lost packet it is
 * acknowledged at once, where TCP would wait 200 ms to repeat a lone one. */
#define PROBING_ROUNDS 3
/* So many rounds run before any link has answered, as only they may get it to. */
#define OPENING_ROUNDS 8
/* In this many rounds of a stall, another link must have answered. One could be the first sign of
 * life after the whole of the peer's host has paused. */
#define WITNESSED_ROUNDS 3
/* Less than this in a round is only heartbeats. */
#define DATA_BYTES KIB
/* A link that comes back this soon was only slow, which doubles the session's patience. */
#define FALSE_ALARM_TIME SECOND
#define MOST_FALSE_ALARMS 6
#define FORGET_TIME (30 * SECOND)

static bool is_watched(const struct session_rail *member)
{
    return member->rail->network_path && !rail_has_failed(member->rail);
}

static bool share_path(const struct session_rail *a, const struct session_rail *b)
{
    return a->rail->network_path == b->rail->network_path;
}

static void clear(struct rail_stall *stall)
{
    stall->since = stall->rounds = stall->witnessed_rounds = 0;
}

/* Returns whether an answer is still due on it. */
static bool observe(struct session_rail *member)
{
    struct rail_stall *stall = &member->stall;
    const struct connection_sample *sample = &member->rail->sample, *last = &stall->last_sample;
    struct rail_activity activity = liveness_take_activity(member);
    bool is_fresh = sample->time != last->time;
    bool has_moved = is_fresh && sample->acknowledgements != last->acknowledgements;
    /* From an old sample we cannot tell when it moved. */
    bool is_recent = sample->time - last->time < STALL_TIME;
    stall->has_answered = activity.received || (has_moved && is_recent);
    stall->has_moved_data = stall->has_answered && (member->has_slices || activity.received_data ||
                                                    sample->bytes - last->bytes >= DATA_BYTES);
    stall->is_unsure = activity.sent || (is_fresh ? sample->is_waiting : stall->is_unsure);
    if (activity.received || has_moved || (is_fresh && !sample->is_waiting))
        clear(stall);
    if (is_fresh && sample->is_waiting && !activity.received && !stall->since)
        stall->since = sample->time;
    stall->last_sample = *sample;
    bool is_due = member->has_slices || stall->is_unsure;
    if (is_due && !activity.received) {
        /* This gives the far kernel something to acknowledge. */
        if (member->has_slices || stall->since)
            liveness_ping(member);
        if (stall->since && stall->rounds++ < PROBING_ROUNDS)
            liveness_send_heartbeat(member);
        rail_request_sample(member->rail);
    }
    return is_due || activity.received;
}

/* Gives a rail that has answered on another link, if any. */
static struct session_rail *gather_evidence(struct session_rail *stalled)
{
    struct session_rail *witness = NULL;
    bool is_queued = false;
    SESSION_EACH_RAIL (other, stalled->session) {
        if (other == stalled || !is_watched(other))
            continue;
        if (share_path(other, stalled))
            is_queued |= other->stall.has_moved_data;
        else if (other->stall.has_answered)
            witness = other;
        liveness_ping(other);
        rail_request_sample(other->rail);
    }
    /* Its packets wait behind those of another lane. */
    if (is_queued)
        clear(&stalled->stall);
    else if (witness)
        stalled->stall.witnessed_rounds++;
    return is_queued ? NULL : witness;
}

static bool is_dead(const struct session_rail *member)
{
    const struct rail_stall *stall = &member->stall;
    /* A NIC tells of whole slices only. */
    int64_t round_trip = MAX(stall->last_sample.round_trip, member->slice_time);
    int64_t patience =
        (stall->last_sample.may_be_delayed ? DELAYED_STALL_TIME : STALL_TIME) + 2 * round_trip;
    return stall->since && stall->witnessed_rounds >= WITNESSED_ROUNDS &&
           stall->last_sample.time - stall->since > patience
                                                        << member->session->stalls.false_alarms;
}

/* Giving up the only rail of a transport would gain nothing over waiting for it. And on RDMA only
 * the initiator knows how long a slice takes. */
static bool can_be_replaced(const struct session_rail *dead)
{
    const struct transport_ops *transport = rail_transport(dead->rail);
    if (!transport || (transport->one_sided && !dead->session->is_initiator))
        return false;
    SESSION_EACH_RAIL (other, dead->session)
        if (is_watched(other) && other->rail->transport == dead->rail->transport &&
            !share_path(other, dead) && !other->stall.since)
            return true;
    return false;
}

static void give_up(struct session_rail *dead, struct session_rail *witness)
{
    static const struct error why = {PYXFER_PEER_LOST,
                                     "nothing is acknowledged on it, though on another link it is"};
    struct session *session = dead->session;
    if (session->message_rail && share_path(session->message_rail, dead))
        session_move_messages(session, witness);
    if (!can_be_replaced(dead))
        return;
    session->stalls.last_path = dead->rail->network_path;
    session->stalls.last_time = clock_now();
    /* The control connection too, or a released peer would go on sending its messages there. */
    SESSION_EACH_RAIL (member, session)
        if (share_path(member, dead) && (member->stall.since || member->stall.is_unsure))
            rail_fail(member->rail, &why);
}

/* On multiples of its length, so that one wake-up serves all sessions. */
static void next_round(struct session *session)
{
    timer_set(session->domain, &session->stalls.timer,
              ((clock_now() + ROUND_TIME / 2) / ROUND_TIME + 1) * ROUND_TIME);
}

static void run_round(struct timer *timer)
{
    struct session *session = CONTAINER_OF(timer, struct session, stalls.timer);
    bool goes_on = false, is_heard = session->silent_ticks <= PING_TICKS;
    SESSION_EACH_RAIL (member, session) {
        goes_on |= is_watched(member) && observe(member);
        is_heard |= member->activity.received;
    }
    SESSION_EACH_RAIL (member, session) {
        struct session_rail *witness =
            is_watched(member) && member->stall.since ? gather_evidence(member) : NULL;
        if (witness && is_dead(member))
            give_up(member, witness);
    }
    /* If all is silent, it is the peer, which is for the ticks to judge. */
    if (goes_on && session->state == SESSION_OPEN &&
        (is_heard || ++session->stalls.unheard_rounds < OPENING_ROUNDS))
        next_round(session);
}

void stall_watch(struct session *session)
{
    struct session_stalls *stalls = &session->stalls;
    if (stalls->has_other_links && !timer_is_set(&stalls->timer) &&
        session->state == SESSION_OPEN) {
        stalls->timer.fire = run_round;
        stalls->unheard_rounds = 0;
        next_round(session);
    }
}

void stall_note_rail_up(struct session_rail *member)
{
    struct session_stalls *stalls = &member->session->stalls;
    if (!is_watched(member))
        return;
    SESSION_EACH_RAIL (other, member->session)
        stalls->has_other_links |= is_watched(other) && !share_path(other, member);
    if (member->rail->network_path == stalls->last_path &&
        clock_now() - stalls->last_time < FALSE_ALARM_TIME) {
        stalls->false_alarms = MIN(stalls->false_alarms + 1, MOST_FALSE_ALARMS);
        stalls->last_path = 0;
    }
}

/* On the control connection they wait behind no data. */
static void return_messages(struct session *session)
{
    SESSION_EACH_RAIL (member, session)
        if (!rail_transport(member->rail) && is_watched(member) && !member->silent_ticks &&
            !member->is_pinged && !member->stall.since && !member->stall.last_sample.is_waiting)
            session_move_messages(session, member);
}

void stall_tick(struct session *session)
{
    struct session_stalls *stalls = &session->stalls;
    if (session->is_initiator)
        return_messages(session);
    if (stalls->false_alarms && clock_now() - stalls->last_time > FORGET_TIME) {
        stalls->false_alarms--;
        stalls->last_time += FORGET_TIME;
    }
}

#include "core/timer.h"

#include "core/arrival.h"
#include "core/listener.h"
#include "core/route.h"
#include "core/transfer.h"
#include "core/withdrawal.h"

#include <sys/timerfd.h>

#define LONGEST_TICK (250 * MILLISECOND)
#define FEWEST_TICKS_TO_LOSE 12
#define IDLE_PING_TICKS 16
/* A rail is blamed for its silence only while the peer has lately been heard on another. */
#define LATELY_TICKS 6
#define BLAME_TIME (2500 * MILLISECOND)

static int64_t tick_length(const struct pyxfer_engine *engine)
{
    return MAX(MIN(LONGEST_TICK, engine->settings.peer_timeout / FEWEST_TICKS_TO_LOSE),
               MILLISECOND);
}

void timer_set(struct pyxfer_engine *engine, int64_t due)
{
    if (due >= engine->timer_due)
        return;
    engine->timer_due = due;
    struct itimerspec once = {.it_value = clock_timespec(due)};
    timerfd_settime(engine->timer_fd, TFD_TIMER_ABSTIME, &once, NULL);
}

void timer_keep_ticking(struct pyxfer_engine *engine)
{
    if (engine->tick_due == NEVER)
        engine->tick_due = clock_now() + tick_length(engine);
    timer_set(engine, engine->tick_due);
}

int64_t timer_earliest_loss(const struct session *session)
{
    const struct pyxfer_engine *engine = session->engine;
    return clock_now() + engine->settings.peer_timeout -
           (session->silence + 1) * tick_length(engine);
}

void timer_send_heartbeat(struct rail *rail)
{
    if (rail->is_up && !rail->dead) {
        rail->owes_heartbeat = true;
        rail_kick(rail);
    }
}

void timer_ping(struct rail *rail)
{
    if (rail->is_up && !rail->is_pinged) {
        rail->is_pinged = rail->wants_answer = true;
        timer_send_heartbeat(rail);
    }
}

static void judge_silence(struct rail *rail, int64_t tick)
{
    struct session *session = rail->session;
    bool spoke = atomic_exchange(&rail->spoke, false);
    if (rail->unseen.written || rail->unseen.read)
        timer_send_heartbeat(rail);
    if (!rail->silence) {
        /* The peer's ping may be stuck behind the very bytes that we are getting. */
        if (!spoke && !session->outgoing)
            timer_send_heartbeat(rail);
        return;
    }
    bool is_expected = !rail->is_up || rail->is_pinged || rail->slice_count;
    if (is_expected && session->silence < LATELY_TICKS)
        rail->suspicion++;
    if (rail->suspicion * tick > (rail->is_up ? BLAME_TIME : HANDSHAKE_TIME)) {
        struct error why;
        error_set(&why, PYXFER_PEER_LOST, "no answer, though the peer answers on another rail");
        rail_fail(rail, &why);
    }
    /* The initiator asks first, so that an idle pair exchanges one ping and not two. */
    unsigned patience = rail == session->carrier ? PING_TICKS : IDLE_PING_TICKS;
    if (rail->silence >= patience + 2 * !session->outgoing ||
        session->silence >= PING_TICKS + 2U + !session->outgoing)
        timer_ping(rail);
}

static void tick_session(struct session *session, int64_t tick)
{
    session->silence++;
    LIST_EACH (rail, &session->rails, struct rail, node) {
        rail->silence++;
        if (atomic_exchange(&rail->heard, false) && rail->is_up) {
            session->silence = rail->silence = rail->suspicion = 0;
            rail->is_pinged = false;
        }
    }
    int64_t limit = session->engine->settings.peer_timeout;
    if (session->silence * tick > limit) {
        struct error why;
        error_set(&why, PYXFER_PEER_LOST, "it has been silent for %.3g s", clock_seconds(limit));
        if (session->state == SESSION_OPENING)
            session_start_over(session);
        else
            session_end(session, &why);
    }
    if (session->state != SESSION_OPEN)
        return;
    LIST_EACH (rail, &session->rails, struct rail, node)
        judge_silence(rail, tick);
    if (session->carrier && session->channel.reported != session->channel.received)
        timer_send_heartbeat(session->carrier);
    if (session->outgoing)
        links_tick(session);
}

static void tick_all(struct pyxfer_engine *engine)
{
    int64_t tick = tick_length(engine);
    LIST_EACH (session, &engine->sessions, struct session, node)
        if (session->state != SESSION_ENDED)
            tick_session(session, tick);
    LIST_EACH (rail, &engine->strangers, struct rail, node)
        if (++rail->silence * tick > HANDSHAKE_TIME + tick) {
            struct error why;
            error_set(&why, PYXFER_TIMED_OUT, "the handshake took too long");
            rail_fail(rail, &why);
        }
    listeners_resume(engine);
}

static void attend_session(struct session *session, int64_t now)
{
    if (session->state == SESSION_OPENING && session->lookup)
        session_poll_lookup(session);
    if (session->state == SESSION_OPEN && timer_is_due(session->engine, session->reroute_due, now))
        routes_update(session);
    withdrawal_check_deadline(session, now);
    LIST_EACH (rail, &session->rails, struct rail, node)
        if (rail->is_introducing)
            rail_kick(rail);
    session_reap(session);
}

static void sound_alarms(struct pyxfer_engine *engine, int64_t now)
{
    while (engine->alarms.least && timer_is_due(engine, engine->alarms.least->key, now)) {
        struct pyxfer_transfer *handle =
            CONTAINER_OF(engine->alarms.least, struct pyxfer_transfer, alarm);
        heap_remove(&engine->alarms, &handle->alarm);
        if (handle->is_arrival)
            arrival_alarm(handle);
        else
            transfer_alarm(transfer_of(handle));
    }
    arrivals_settle(engine);
}

void timer_run(struct pyxfer_engine *engine)
{
    int64_t now = clock_now();
    engine->timer_due = NEVER;
    if (engine->tick_due <= now) {
        engine->tick_due = NEVER;
        tick_all(engine);
    }
    if (!list_empty(&engine->sessions) || !list_empty(&engine->strangers) ||
        engine->tick_due != NEVER)
        timer_keep_ticking(engine);
    LIST_EACH (session, &engine->sessions, struct session, node)
        attend_session(session, now);
    sound_alarms(engine, now);
}

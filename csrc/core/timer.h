/* Deadlines, and noticing silence.
 *
 * Silence is counted in ticks that this process has run, not by the clock, so the time during
 * which it was stopped is never held against a peer. With nobody connected, nothing ticks.
 */
#pragma once

#include "base/clock.h"
#include "core/session.h"

/* For the few things that give no signal when they are done. */
#define POLL_INTERVAL MILLISECOND
#define HANDSHAKE_TIME (5 * SECOND)
/* A rail that has been silent this long is asked for a heartbeat. */
#define PING_TICKS 3

/* Has timer_run() called by then. */
void timer_set(struct pyxfer_engine *engine, int64_t due);
void timer_keep_ticking(struct pyxfer_engine *engine);

/* For timer_run()'s helpers: sets the timer for what is not due yet. */
static inline bool timer_is_due(struct pyxfer_engine *engine, int64_t due, int64_t now)
{
    if (due > now)
        timer_set(engine, due);
    return due <= now;
}

void timer_run(struct pyxfer_engine *engine);

/* The soonest that the session could be ended for its silence. */
int64_t timer_earliest_loss(const struct session *session);

void timer_send_heartbeat(struct rail *rail);
/* Asks for a heartbeat in return, unless we are waiting for one already. */
void timer_ping(struct rail *rail);

/* Heartbeats, and noticing that a rail or a peer has fallen silent.
 *
 * Silence is counted in ticks that this process has run, not by the clock, so the time during
 * which it was stopped is never held against a peer. With nobody connected, nothing ticks.
 */
#pragma once

#include "session/session.h"

#define HANDSHAKE_TIME (5 * SECOND)
#define LONGEST_TICK (250 * MILLISECOND)
/* A rail that has been silent this long is asked for a heartbeat. */
#define PING_TICKS 3

void liveness_start(struct session *session);
void liveness_tick(struct session *session);

/* Of the time that has elapsed since the session's count was `ticks`, what this process has run. */
int64_t liveness_time_run(const struct session *session, unsigned ticks, int64_t elapsed);

/* The expiry of a write that is sent now, by our clock: no later than `deadline`, or than the
 * session could be ended for its silence. `delay` is how long slices now take. If that is much of
 * the peer timeout, they would expire on their way, so the session is kept for longer. */
int64_t liveness_write_expiry(struct session *session, int64_t deadline, int64_t delay,
                              int64_t now);

/* Also notes it for the next tick. */
struct rail_activity liveness_take_activity(struct session_rail *member);

void liveness_send_heartbeat(struct session_rail *member);
/* Asks for a heartbeat in return, unless we are waiting for one already. */
void liveness_ping(struct session_rail *member);

/* Finding a dead link within tens of milliseconds, where a session has more than one.
 *
 * A late answer proves nothing: the peer's thread may be waiting for a core, or the link may be
 * slow. So the evidence comes from below both. A link is dead if the peer's kernel or NIC
 * acknowledges nothing that is sent over it, while on another link it does.
 */
#pragma once

#include "session/session.h"

/* Call it when answers have become due. It watches until none is. */
void stall_watch(struct session *session);
void stall_note_rail_up(struct session_rail *member);
void stall_tick(struct session *session);

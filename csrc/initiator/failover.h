/* Moving the work of a rail that has failed.
 *
 * Its delayed packets could overwrite a retry. So the slices that it had begun are sent again
 * only after the target has fenced it, by closing its own end.
 */
#pragma once

#include "initiator/peer.h"

void failover_rail_closed(struct outgoing_session *session, struct outgoing_rail *rail);
/* The target has closed its end of that rail, asked or not. */
void failover_rail_fenced(struct outgoing_session *session, uint64_t rail_id,
                          const struct error *why);
/* Lets go of the slices that were never fenced, once the session has ended. */
void failover_free(struct outgoing_session *session);

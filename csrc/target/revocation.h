/* Telling initiators that a region or a grant is gone.
 *
 * Where the target copies, closing a use count is the fence, and this is only courtesy. A one-sided
 * rail holds no count here: the initiator is asked to drain it, and unless it confirms promptly,
 * our end of the rail is closed.
 */
#pragma once

#include "target/incoming.h"

void revocations_start(struct incoming_session *session);

/* Returns the revocation's number. */
uint64_t revocation_send(struct incoming_session *session, enum message_kind kind, uint64_t key,
                         const struct error *why);
void revocation_confirm(struct incoming_session *session, uint64_t number);

/* Whether no rail of the session can still write under what was revoked. */
bool revocation_is_fenced(const struct incoming_session *session, uint64_t number);
/* Whether the initiator has yet to confirm, and is not late. */
bool revocation_is_awaited(const struct incoming_session *session, uint64_t number);

/* Tells the initiator that nothing from that rail can be written any more. */
void revocation_send_fenced(struct session *session, uint64_t rail_id, const struct error *why);

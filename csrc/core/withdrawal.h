/* Telling initiators that a region or a grant is gone.
 *
 * Where the target copies, closing a gate is the fence, and this is only courtesy. A one-sided
 * rail passes no gate here: the initiator is asked to drain it, and unless it confirms promptly,
 * our end of the rail is closed.
 */
#pragma once

#include "core/session.h"

/* Returns the withdrawal's number. */
uint64_t withdrawal_send(struct session *session, enum message_kind kind, uint64_t key,
                         const struct error *why);
void withdrawal_confirm(struct session *session, uint64_t number);
void withdrawal_check_deadline(struct session *session, int64_t now);

/* Whether no rail of the session can still write under what was withdrawn. */
bool withdrawal_is_fenced(const struct session *session, uint64_t number);
/* Whether the initiator has yet to confirm, and is not late. */
bool withdrawal_is_awaited(const struct session *session, uint64_t number);

/* Notifications under PYXFER_LENIENT may be many and long, while a session's messages wait in
 * memory that is bounded. So their transfers queue, and commit in order as there is room. */
#pragma once

#include "initiator/transfer.h"

/* Sends as much of the notification as may go ahead of the commit. Returns whether the commit may
 * follow now, with the rest. If not, the transfer is advanced again later. */
bool notifier_send_parts(struct transfer *transfer);
/* For a transfer that has ended. */
void notifier_leave(struct transfer *transfer);

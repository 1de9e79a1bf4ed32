/* An arrival is a posted receive. Each of a sender's transfers for it begins with a request to send
 * (RTS), which is answered with the arrival's grant, and ends with a commit or an abort. An
 * arrival that knows its bytes first asks for the transfer's destination, and may refuse it. */
#pragma once

#include "target/incoming.h"

void arrivals_init(struct arrivals *arrivals);
void arrivals_free(struct arrivals *arrivals);
/* Completes those that have ended and are now fenced. Call it when that may have changed. */
void arrivals_complete_fenced(struct target *target);
void arrivals_end_all(struct target *target, const struct error *why);
/* Unlocked. The open arrival with this grant, held; or NULL. */
struct pyxfer_transfer *arrival_hold(struct target *target, uint64_t grant);

/* What a sender's messages do. `id` is its transfer's. A failure of the first two ends the
 * session. */
pyxfer_status rts_open(struct incoming_session *session, uint64_t id, struct request_id request,
                       bool more, struct error *error);
pyxfer_status rts_describe(struct incoming_session *session, uint64_t id, unsigned flags,
                           struct bytes chunk, struct error *error);
pyxfer_status rts_check(struct incoming_session *session, uint64_t id, struct error *error);
void rts_commit(struct incoming_session *session, uint64_t id, uint64_t bytes, bool is_last);
void rts_abort(struct incoming_session *session, uint64_t id, const struct error *why);
void rts_fail_all(struct incoming_session *session, const struct error *why);

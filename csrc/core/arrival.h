/* The receiver's side: grants, and the claims that senders' transfers make on them. */
#pragma once

#include "core/handle.h"
#include "core/session.h"

/* Unlocked. */
pyxfer_status arrival_expect(struct pyxfer_engine *engine, uint64_t request, uint32_t senders,
                             double timeout, struct pyxfer_transfer **handle, struct error *error);

/* It becomes final as soon as it is fenced. */
void arrival_revoke(struct pyxfer_transfer *handle);
/* Its deadline has come. Our caller settles. */
void arrival_alarm(struct pyxfer_transfer *handle);
/* The live arrival with this grant, held; or NULL. */
struct pyxfer_transfer *arrival_hold(struct pyxfer_engine *engine, uint64_t grant);

void arrivals_settle(struct pyxfer_engine *engine);
void arrivals_end_all(struct pyxfer_engine *engine, const struct error *why);

/* What a sender's messages do. A failure of claim_open() ends the session. */
pyxfer_status claim_open(struct session *session, uint64_t id, uint64_t request, bool more,
                         struct error *error);
pyxfer_status claim_check(struct session *session, uint64_t id, struct error *error);
void claim_commit(struct session *session, uint64_t id);
void claim_abort(struct session *session, uint64_t id, const struct error *why);
void claims_lose_sender(struct session *session, const struct error *why);

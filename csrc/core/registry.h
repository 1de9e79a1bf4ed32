/* Registering and unregistering memory, and keeping peers' copies of the table up to date. */
#pragma once

#include "core/session.h"

/* Unlocked. */
pyxfer_status registry_add(struct pyxfer_engine *engine, void *address, uint64_t length,
                           const char *name, uint32_t access, uint64_t *key, struct error *error);
pyxfer_status registry_remove(struct pyxfer_engine *engine, uint64_t key, struct error *error);
void registry_clear(struct pyxfer_engine *engine); /* once nothing runs any more */

/* At the target: tells a new session of every region that peers may use. */
void registry_announce_all(struct session *session);

/* At the initiator. */
pyxfer_status registry_learn(struct session *session, struct reader *in, struct error *error);
void registry_forget(struct session *session, uint64_t key);

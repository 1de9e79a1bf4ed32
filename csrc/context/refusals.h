/* The handshakes that this engine has refused: all are counted, and few are logged. */
#pragma once

#include "base/json.h"
#include "base/log.h"
#include "control/handshake.h"

#include <stdatomic.h>

/* Zero it to start. It needs no lock. */
struct refusals {
    _Atomic uint64_t counts[REFUSAL_REASONS];
    _Atomic int64_t quiet_until[REFUSAL_REASONS];
};

void refusals_add(struct refusals *refusals, enum refusal reason, struct log *log,
                  const char *caller, const char *message);
/* Writes the object "refused_handshakes", which has every reason. */
void refusals_report(const struct refusals *refusals, struct json *json);

/* What an operator sees of arrivals: how they have ended, and what the open ones wait for. */
#pragma once

#include "target/incoming.h"

/* Counts an arrival that has ended, and logs a failure unless one was logged just now. */
void arrivals_count(struct target *target, const struct error *outcome);

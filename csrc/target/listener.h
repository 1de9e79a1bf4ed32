/* Accepting connections, and seeing that those which never finish a handshake shut nobody out. */
#pragma once

#include "target/incoming.h"

/* Starts the handshake on a connection that was accepted. On false the connection is still the
 * caller's. */
bool handshake_accept(struct target *target, unsigned transport, struct connection *connection);
void handshakes_fail_all(struct target *target, const struct error *why);

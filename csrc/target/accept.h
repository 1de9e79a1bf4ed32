/* The target's role on a rail: it answers the handshake, which opens a session or joins one. */
#pragma once

#include "target/incoming.h"

/* NULL if there is no memory. Without a connection, it makes one from the peer's connect info. The
 * caller puts it on a list. */
struct incoming_rail *incoming_rail_start(struct target *target, unsigned transport,
                                          struct connection *connection);

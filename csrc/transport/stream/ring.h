/* A connection between two processes of one user on one host: two rings in a sealed memfd, and a
 * unix socket that hands the memfd over, wakes a sleeper, and tells of the peer's
 * death. */
#pragma once

#include "transport/stream/rendezvous.h"
#include "transport/transport.h"

/* Unless `descriptor` is -1, a copy of that socket goes along to the acceptor. */
pyxfer_status ring_connect(const char *name, int passed_fd, struct connection **connection,
                           struct error *error);
/* OK with no connection if the rendezvous gives no socket. */
pyxfer_status ring_accept(int listener, struct connection **connection, struct error *error);
/* The connector's descriptor, for socket_close(), or -1. It is there once a byte has been received.
 */
int ring_take_passed_fd(struct connection *connection);

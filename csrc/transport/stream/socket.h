/* A connection over a TCP connection. */
#pragma once

#include "base/interfaces.h"
#include "transport/transport.h"

/* Fills in the port if it was 0. Close the descriptor with socket_close(). */
pyxfer_status socket_listen(struct sockaddr_storage *address, int *fd, struct error *error);

/* `from` is NULL to let the routing table choose. */
pyxfer_status socket_connect(const struct sockaddr_storage *to, const struct interface *from,
                             struct connection **connection, struct error *error);

/* Both give OK with no connection, as NULL or -1, if nobody is waiting. */
pyxfer_status socket_accept(int listener, struct connection **connection, struct error *error);
pyxfer_status socket_accept_fd(int listener, int *fd, struct error *error);

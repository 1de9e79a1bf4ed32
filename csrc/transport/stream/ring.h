/* A pipe between two processes of one user on one host: two rings in a sealed memfd, and a unix
 * socket that hands the memfd over, rings the bell for a sleeper, and tells of the peer's death. */
#pragma once

#include "transport/stream/rendezvous.h"
#include "transport/transport.h"

/* Unless `parcel` is -1, a copy of that socket goes along to the acceptor. */
pyxfer_status ring_dial(const char *name, int parcel, struct pipe **pipe, struct error *error);
/* OK with no pipe if the rendezvous gives no socket. */
pyxfer_status ring_accept(int listener, struct pipe **pipe, struct error *error);
/* The dialler's parcel, for socket_close(), or -1. It is there once a byte has been received. */
int ring_take_parcel(struct pipe *pipe);
